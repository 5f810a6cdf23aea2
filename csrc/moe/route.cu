#include "common/launch.cuh"
#include "moe/route.cuh"

namespace fp8blk {
namespace {

constexpr int kWarps = 4;

template <int kPerLane>
__global__ void __launch_bounds__(32 * kWarps) route(const __grid_constant__ RouteParams params) {
  const int token = blockIdx.x * kWarps + threadIdx.x / 32;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (token < params.tokens) store_choices(params, token, choose_experts<kPerLane>(params, token));
}

}  // namespace

void launch_route(const RouteParams& params, cudaStream_t stream) {
  with_experts_per_lane<kMaxRoutedExperts / 32>(params.experts, [&](auto per_lane) {
    launch(route<decltype(per_lane)::value>, {dim3(blocks_for(params.tokens, kWarps)), 32 * kWarps}, stream,
           params);
  });
}

}  // namespace fp8blk
