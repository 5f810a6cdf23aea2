#include "moe/route.cuh"
#include "moe/router.cuh"
#include "quantize/strip.cuh"

namespace fp8blk {
namespace {

using LargeRouterTile = RouterTile<2, 8, 2>;
constexpr int kMostSmallTiles = 528;  // two waves

template <class Tile, Element kElement>
__global__ void __launch_bounds__(kRouterThreads, Tile::kExperts > 8 ? 1 : 2)
    router_logits(const __grid_constant__ RouterParams params) {
  let_next_kernel_start();
  Tile::template compute<kElement>(params, blockIdx.x);
}

template <class Tile>
void launch_tiles(const RouterParams& params, cudaStream_t stream) {
  launch(params.x.element == Element::kBFloat16 ? router_logits<Tile, Element::kBFloat16>
                                                : router_logits<Tile, Element::kFloat16>,
         {dim3(Tile::count(params)), kRouterThreads}, stream, params);
}

// For any other operands, such as a router in fp32. A warp makes one logit.
__global__ void __launch_bounds__(kRouterThreads)
    router_logits_in_fp32(const __grid_constant__ RouterParams params) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int expert = blockIdx.y * kRouterWarps + threadIdx.x / 32, token = blockIdx.x;
  if (expert >= params.experts) return;
  const View &x = params.x, &weight = params.weight;
  float sum = 0;
  with_float_type(x.element, [&](auto x_type) {
    with_float_type(weight.element, [&](auto weight_type) {
#pragma unroll 16
      for (int column = threadIdx.x % 32; column < params.columns; column += 32)
        sum = __fmaf_rn(load_float(x.at(0, token, column), x_type),
                        load_float(weight.at(0, expert, column), weight_type), sum);
    });
  });
  sum = sum_over_lanes(sum);
  if (threadIdx.x % 32 == 0) store_logit(params, token, expert, sum);
}

}  // namespace

void launch_router(const RouterParams& params, cudaStream_t stream) {
  if (!params.suits_tensor_cores()) {
    return launch(router_logits_in_fp32,
                  {dim3(params.tokens, ceil_div(params.experts, kRouterWarps)), kRouterThreads}, stream,
                  params);
  }
  if (SmallRouterTile::count(params) <= kMostSmallTiles) return launch_tiles<SmallRouterTile>(params, stream);
  launch_tiles<LargeRouterTile>(params, stream);
}

}  // namespace fp8blk
