// The two launches of an sm100 product: one fills the table of groups, and one runs CUTLASS's kernel on it.
#pragma once

#include "common/launch.cuh"
#include "common/tensor_map_fix.h"
#include "sm100/group_table.cuh"
#include "sm100/launch_variant.h"

namespace fp8blk::sm100 {

template <Variant kVariant>
using KernelOf = typename CutlassKernel<kVariant>::Kernel;

template <Variant kVariant>
__global__ void fill_group_table(const __grid_constant__ GroupTable<kVariant> table) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  table.fill(gridDim, blockIdx, threadIdx.x,
             [](const char* address, Element element) { return load_float(address, element); });
}

// In place of cutlass::device_kernel, because CUTLASS 4.2 reads the groups' sizes before its own wait.
template <Variant kVariant>
__global__ void __launch_bounds__(KernelOf<kVariant>::MaxThreadsPerBlock, 1)
    gemm_kernel(const __grid_constant__ typename KernelOf<kVariant>::Params params) {
  extern __shared__ __align__(1024) char shared[];
  wait_for_previous_kernel();
  KernelOf<kVariant>()(params, shared);
}

// The host encodes descriptors of tiny placeholders, and the kernel copies them and writes each group's
// address and sizes over. So, as in CUTLASS 4.3.5, they all get the fix for small tensors.
template <class... TmaCopies>
void fix_placeholders(TmaCopies&... copies) {
  (fix_small_tensor_map(const_cast<CUtensorMap&>(*copies.get_tma_descriptor()), 0), ...);
}

template <Variant kVariant>
void launch_variant(const GemmParams& params, const Plan& plan, int expected_m, const Allocate& allocate,
                    cudaStream_t stream) {
  using Config = CutlassKernel<kVariant>;
  using Kernel = typename Config::Kernel;
  const GroupTable<kVariant> table(params, allocate);
  const auto arguments = table.arguments(params, plan);
  // The workspace holds each CTA's descriptors, and needs no initial value.
  auto kernel_params =
      Kernel::to_underlying_arguments(arguments, allocate(Kernel::get_workspace_size(arguments)));
  auto& loads = kernel_params.mainloop;
  fix_placeholders(loads.tma_load_a, loads.tma_load_b);
  if constexpr (Config::kExponents) fix_placeholders(loads.tma_load_sfa, loads.tma_load_sfb);

  launch(fill_group_table<kVariant>, {table.grid(expected_m), table.kThreads}, stream, table);
  launch(gemm_kernel<kVariant>,
         {Kernel::get_grid_shape(kernel_params), Kernel::MaxThreadsPerBlock, Kernel::SharedStorageSize,
          Config::kSms},
         stream, kernel_params);
}

}  // namespace fp8blk::sm100

#define FP8BLK_SM100_VARIANT(variant)                                           \
  template void fp8blk::sm100::launch_variant<fp8blk::sm100::Variant::variant>( \
      const GemmParams&, const Plan&, int, const Allocate&, cudaStream_t)
