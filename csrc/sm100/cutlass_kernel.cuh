// Each variant as one of CUTLASS's grouped kernels, which read every group's sizes and addresses from arrays
// in GPU memory. A dense product is one group. CUTLASS's other sm100 kernels would not honour num_sms.
//
// One warp finds the CTA's tiles, one loads codes with TMA, and one issues tcgen05.mma, which sums into
// tensor memory. In the blockwise kernels another loads scales with cp.async, and four warps add each K
// group's sums, times their scales, to registers. In the MXFP8 kernel TMA loads the scales too, and the
// tensor cores apply them. The same four warps then run epilogue.cuh.
#pragma once

// CUTLASS's headers are not self-contained: each block needs the ones above it.
#include <cute/tensor.hpp>
//
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "gemm/params.h"
#include "sm100/epilogue.cuh"
#include "sm100/variants.h"

// The blockwise kernels leave 48 registers to the two warpgroups that load and schedule, which then spill.
// There is room for more beside the summing warpgroup's 256: the three start with 168 each.
template <>
CUTLASS_DEVICE void cutlass::arch::warpgroup_reg_dealloc<48>() {
  warpgroup_reg_dealloc<96>();
}

namespace fp8blk::sm100 {

using Problem = cute::Shape<int, int, int>;  // a group's M, N and K

// A list of runs has room for many more than it usually holds. Its count spares the scheduler the rest.
struct Problems : cutlass::gemm::GroupProblemShape<Problem> {
  const int* count = nullptr;  // optional, in GPU memory

  FP8BLK_HOST_DEVICE int groups() const {
#ifdef __CUDA_ARCH__
    if (count != nullptr) return clamped(*count, 0, num_groups);
#endif
    return num_groups;
  }
};

// Sm100BlockwiseScaleConfig's layout with neither stride fixed at 1, so that scales are read where they lie.
template <int kRows, int kColumns>
using StridedScales =
    cute::Layout<typename cutlass::detail::Sm100BlockwiseScaleConfig<kRows, kRows, kColumns>::ShapeSFA,
                 cute::Stride<cute::Stride<cute::_0, int64_t>, cute::Stride<cute::_0, int64_t>, int32_t>>;

template <Variant kVariant>
struct CutlassKernel {
  static constexpr VariantSpec kSpec = spec_of(kVariant);
  static constexpr bool kSwapAB = kSpec.swap_ab, kExponents = kSpec.exponents;
  static constexpr int kSms = kSpec.sms, kKPerScale = kSpec.k_per_scale;
  static constexpr int kTileM = kSwapAB ? kSpec.weights : kSpec.tokens;
  static constexpr int kTileN = kSwapAB ? kSpec.tokens : kSpec.weights;
  static constexpr int kRowsPerScaleA = kSwapAB ? kSpec.weights_per_scale : 1;
  static constexpr int kRowsPerScaleB = kSwapAB ? 1 : kSpec.weights_per_scale;
  static_assert(kTileM == 128 * kSms, "the epilogue gives each thread a lane");
  static_assert(kTileN % 32 == 0, "a warp loads 32 rows' scales at once, whether or not the tile has them");

  using Code = cutlass::float_e4m3_t;
  using RowMajor = cutlass::layout::RowMajor;
  using ColumnMajor = cutlass::layout::ColumnMajor;

  template <class OpClass, class Operand, class LayoutA, class LayoutB, class Schedule>
  using Builder = cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm100, OpClass, Operand, LayoutA, 16, Operand, LayoutB, 16, float,
      cute::Shape<cute::Int<kTileM>, cute::Int<kTileN>, cute::Int<kBlockK>>,
      cute::Shape<cute::Int<kSms>, cute::_1, cute::_1>,
      // For the padding around the epilogue's storage.
      cutlass::gemm::collective::StageCountAutoCarveout<2048>, Schedule>;

  using Blockwise =
      Builder<cutlass::arch::OpClassTensorOp, Code,
              cute::tuple<RowMajor*, StridedScales<kRowsPerScaleA, kKPerScale>*>,
              cute::tuple<ColumnMajor*, StridedScales<kRowsPerScaleB, kKPerScale>*>,
              std::conditional_t<kSms == 1, cutlass::gemm::KernelPtrArrayTmaWarpSpecializedBlockwise1SmSm100,
                                 cutlass::gemm::KernelPtrArrayTmaWarpSpecializedBlockwise2SmSm100>>;
  using BlockScaled =
      Builder<cutlass::arch::OpClassBlockScaledTensorOp, cutlass::mx_float8_t<Code>, RowMajor*, ColumnMajor*,
              cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmMxf8f6f4Sm100>;

  using Mainloop = typename std::conditional_t<kExponents, BlockScaled, Blockwise>::CollectiveOp;
  using Kernel =
      cutlass::gemm::kernel::GemmUniversal<Problems, Mainloop, Epilogue<LaneStore<kTileN, kSwapAB>>>;
};

}  // namespace fp8blk::sm100
