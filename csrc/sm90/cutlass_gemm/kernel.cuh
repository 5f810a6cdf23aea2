// Assembles and launches CUTLASS's cooperative blockwise kernel. One producer warp loads a and w with TMA,
// another loads scales with cp.async, and two consumer warpgroups share each 128 x 128 tile.
#pragma once

#include <stdexcept>
#include <string>

// CUTLASS's headers are not self-contained: each block needs the ones above it.
#include <cute/tensor.hpp>
//
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
//
#include <cutlass/device_kernel.h>

#include "common/tensor_map_fix.h"
#include "sm90/cutlass_gemm/gemm.h"

namespace fp8blk::sm90 {

namespace stock {

using Code = cutlass::float_e4m3_t;
using Tile = cute::Shape<cute::_128, cute::_128, cute::_128>;
using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;  // so that any sm_count can be honoured
using RowMajor = cutlass::layout::RowMajor;

using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster,
    cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, RowMajor, 4, float, RowMajor, 4,
    cutlass::epilogue::TmaWarpSpecializedCooperative,
    cutlass::epilogue::fusion::Sm90EVT<cutlass::epilogue::fusion::Sm90AccFetch>>::CollectiveOp;
constexpr int kEpilogueBytes = sizeof(Epilogue::SharedStorage);

template <int kBlockRows>
struct Gemm {
  using Scales = cutlass::detail::Sm90BlockwiseScaleConfig<1, kBlockRows, 128, cute::GMMA::Major::MN,
                                                           cute::GMMA::Major::K>;

  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Code,
      cute::tuple<RowMajor, typename Scales::LayoutSFA>, 16, Code,
      cute::tuple<cutlass::layout::ColumnMajor, typename Scales::LayoutSFB>, 16, float, Tile, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<kEpilogueBytes>,
      cutlass::gemm::KernelTmaWarpSpecializedCooperativeFP8Blockwise>::CollectiveOp;

  using Kernel = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue,
                                                      cutlass::gemm::PersistentScheduler>;
};

template <class TmaCopy>
void fix_tensor_map(TmaCopy& copy, int64_t rows, int64_t row_stride, int64_t columns, size_t element_bytes) {
  fix_small_tensor_map(const_cast<CUtensorMap&>(*copy.get_tma_descriptor()),
                       ((rows - 1) * row_stride + columns) * element_bytes);
}

}  // namespace stock

template <int kBlockRows>
void launch_cutlass_kernel(const CutlassGemmParams& p, cudaStream_t stream) {
  using Gemm = stock::Gemm<kBlockRows>;
  using stock::Code;
  using Scales = typename Gemm::Scales;
  using Kernel = typename Gemm::Kernel;
  static_assert(Kernel::SharedStorageSize <= 227 * 1024, "more shared memory than an sm90 block can have");

  const auto check = [](cudaError_t error) {
    if (error == cudaSuccess) return;
    cudaGetLastError();  // or the next launch would report it again
    throw std::runtime_error(std::string("fp8blk: cannot launch the CUTLASS GEMM: ") +
                             cudaGetErrorString(error));
  };
  // This comes first because it also gives a new thread the context that encoding a descriptor needs.
  check(cudaFuncSetAttribute(cutlass::device_kernel<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             Kernel::SharedStorageSize));

  const auto problem = cute::make_shape(p.m, p.n, p.k, 1);
  const auto row_major = [](int64_t stride) { return cute::make_stride(stride, cute::_1{}, int64_t{0}); };
  // The shape of m rows with the strides of padded_m: the padding is stepped over and never read.
  const int padded_m = cute::round_up(p.m, 4);
  const auto a_scales_layout =
      cute::make_layout(Scales::tile_atom_to_shape_SFA(problem).shape(),
                        Scales::tile_atom_to_shape_SFA(cute::make_shape(padded_m, p.n, p.k, 1)).stride());

  typename Kernel::Arguments arguments{
      cutlass::gemm::GemmUniversalMode::kGemm,
      problem,
      {static_cast<const Code*>(p.a), row_major(p.lda), static_cast<const Code*>(p.w), row_major(p.ldw),
       p.a_scales, a_scales_layout, p.w_scales, Scales::tile_atom_to_shape_SFB(problem)},
      {{}, nullptr, row_major(p.ldo), p.out, row_major(p.ldo)}};
  arguments.hw_info.sm_count = p.sm_count;

  auto params = Kernel::to_underlying_arguments(arguments, /*workspace=*/nullptr);
  stock::fix_tensor_map(params.mainloop.tma_load_a, p.m, p.lda, p.k, sizeof(Code));
  stock::fix_tensor_map(params.mainloop.tma_load_b, p.n, p.ldw, p.k, sizeof(Code));
  stock::fix_tensor_map(params.epilogue.tma_store_d, p.m, p.ldo, p.n, sizeof(float));
  static_assert(!Gemm::Mainloop::IsTmaLoadSFB);
  if constexpr (Gemm::Mainloop::IsTmaLoadSFA) {
    stock::fix_tensor_map(params.mainloop.tma_load_sfa, cute::ceil_div(p.k, 128), padded_m, p.m,
                          sizeof(float));
  }

  void* kernel_arguments[] = {&params};
  check(cudaLaunchKernel(cutlass::device_kernel<Kernel>, Kernel::get_grid_shape(params),
                         Kernel::get_block_shape(), kernel_arguments, Kernel::SharedStorageSize, stream));
}

}  // namespace fp8blk::sm90
