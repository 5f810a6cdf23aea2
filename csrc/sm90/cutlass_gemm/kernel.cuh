// Assembles and launches CUTLASS's cooperative blockwise kernel. One producer warp loads what TMA can,
// another loads the other scales with cp.async, and two consumer warpgroups share each 128 x 128 tile.
#pragma once

// CUTLASS's headers are not self-contained: each block needs the ones above it.
#include <cute/tensor.hpp>
//
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "common/launch.cuh"
#include "common/tensor_map_fix.h"
#include "sm90/common/hardware.h"
#include "sm90/cutlass_gemm/epilogue.cuh"
#include "sm90/cutlass_gemm/gemm.h"

namespace fp8blk::sm90::stock {

using Code = cutlass::float_e4m3_t;

// Scales that are known to lie in columns come by TMA. CUTLASS reads any others one by one, wherever they
// lie.
template <int kBlockRows, bool kInColumns = false>
auto scale_layout(const View& scales, int rows, int k) {
  using namespace cute;
  const auto row_stride = conditional_return<kInColumns>(_1{}, scales.row_stride / 4);
  return make_layout(
      make_shape(make_shape(Int<kBlockRows>{}, fp8blk::ceil_div(rows, kBlockRows)),
                 make_shape(Int<kBlockK>{}, fp8blk::ceil_div(k, kBlockK)), 1),
      make_stride(make_stride(_0{}, row_stride), make_stride(_0{}, scales.column_stride / 4), int64_t{0}));
}

template <int kBlockRows, int kCtas>
struct Gemm {
  using Side = cute::Int<kTileSide>;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Code,
      cute::tuple<cutlass::layout::RowMajor, decltype(scale_layout<1, kCtas == 2>({}, 0, 0))>, 16, Code,
      cute::tuple<cutlass::layout::ColumnMajor, decltype(scale_layout<kBlockRows>({}, 0, 0))>, 16, float,
      cute::Shape<Side, Side, cute::Int<kBlockK>>, cute::Shape<cute::_1, cute::Int<kCtas>, cute::_1>,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(WarpStore::SharedStorage)>,
      cutlass::gemm::KernelTmaWarpSpecializedCooperativeFP8Blockwise>::CollectiveOp;
  static_assert(Mainloop::IsTmaLoadSFA == (kCtas == 2) && !Mainloop::IsTmaLoadSFB &&
                Mainloop::DispatchPolicy::Stages == 6);

  using Kernel = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue,
                                                      cutlass::gemm::PersistentScheduler>;
  static_assert(Kernel::SharedStorageSize <= kWholeSmBytes);
};

template <int kBlockRows, int kCtas>
__global__ void __cluster_dims__(1, kCtas, 1) __launch_bounds__(3 * 128, 1)
    gemm_kernel(const __grid_constant__ typename Gemm<kBlockRows, kCtas>::Kernel::Params params) {
  extern __shared__ __align__(1024) char shared[];
  let_next_kernel_start();
  wait_for_previous_kernel();
  typename Gemm<kBlockRows, kCtas>::Kernel{}(params, shared);
  cute::tma_store_wait<0>();  // shared memory must outlast the epilogue's stores
}

// CUTLASS's can_implement is not asked: it takes every operand to be packed, and so refuses ragged sizes that
// TMA handles.
template <int kBlockRows, int kCtas>
void launch_kernel(const GemmParams& params, int clusters, cudaStream_t stream) {
  using Kernel = typename Gemm<kBlockRows, kCtas>::Kernel;
  const GemmShape& shape = params.shape;
  // A single row has no stride of its own.
  const auto leading = [&](const View& codes) {
    return greatest<int64_t>(codes.row_stride, fp8blk::round_up(shape.k, 16));
  };
  const auto codes = [](const View& view) { return reinterpret_cast<const Code*>(view.data); };
  const auto strides = [&](const View& view) {
    return cute::make_stride(leading(view), cute::_1{}, int64_t{0});
  };
  const auto floats = [](const View& view) { return reinterpret_cast<const float*>(view.data); };

  typename Kernel::Arguments arguments{
      cutlass::gemm::GemmUniversalMode::kGemm,
      {shape.m, shape.n, shape.k, 1},
      {codes(params.a), strides(params.a), codes(params.w), strides(params.w), floats(params.a_scales),
       scale_layout<1, kCtas == 2>(params.a_scales, shape.m, shape.k), floats(params.w_scales),
       scale_layout<kBlockRows>(params.w_scales, shape.n, shape.k)},
      {params.out, params.bias}};
  arguments.hw_info.sm_count = clusters * kCtas;
  arguments.hw_info.max_active_clusters = clusters;

  auto kernel_params = Kernel::to_underlying_arguments(arguments, /*workspace=*/nullptr);
  const auto fix = [](auto& load, int64_t bytes) {
    fix_small_tensor_map(const_cast<CUtensorMap&>(*load.get_tma_descriptor()), bytes);
  };
  auto& loads = kernel_params.mainloop;
  fix(loads.tma_load_a, (shape.m - 1) * leading(params.a) + shape.k);
  fix(loads.tma_load_b, (shape.n - 1) * leading(params.w) + shape.k);
  if constexpr (kCtas == 2)
    fix(loads.tma_load_sfa, (shape.k_blocks() - 1) * params.a_scales.column_stride + 4 * int64_t{shape.m});
  launch(gemm_kernel<kBlockRows, kCtas>,
         {Kernel::get_grid_shape(kernel_params), Kernel::MaxThreadsPerBlock, Kernel::SharedStorageSize},
         stream, kernel_params);
}

}  // namespace fp8blk::sm90::stock
