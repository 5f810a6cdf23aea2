// The pass that widens the tokens ahead of the product: a thread for each strip.
#include "gemm/sm90/widened/gemm.h"
#include "gemm/sm90/widened/widen.cuh"

namespace fp8blk::sm90::widened {
namespace {

template <Element kElement, bool kRegular>
__global__ void __launch_bounds__(kStripThreads, kRegular ? 8 : 4)
    widen_strips(const __grid_constant__ GemmParams params, const View tokens, int strips) {
  const GemmShape& shape = params.shape;
  const auto rows_of = [&](int64_t) { return int64_t{shape.m}; };
  let_next_kernel_start();
  for_each_strip<kRegular>(shape.batches, strips, rows_of, [&](const StripPlace& place) {
    auto* to = reinterpret_cast<uint4*>(tokens.row(place.batch, place.row) + 2 * int64_t{place.column});
    const WideStrip strip = [&] {
      if constexpr (kElement == Element::kBFloat16) {
        const StripSource<kElement, kRegular> source(params.a, place, shape.k);
        wait_for_previous_kernel();
        return quantize_and_widen(source.load());
      } else {
        wait_for_previous_kernel();
        return widen_tokens(load_tokens<kElement>(params, place));
      }
    }();
    if (place.in_matrix && place.column < shape.k) to[0] = strip.even, to[1] = strip.odd;
  });
}

}  // namespace

void launch_widen_tokens(const GemmParams& params, const View& tokens, cudaStream_t stream) {
  const GemmShape& shape = params.shape;
  const QuantizeParams grid{.shape = {shape.batches, shape.m, shape.k, 1, kGroup},
                            .x = params.a,
                            .codes = {.column_stride = 1},
                            .eps = kDefaultEps};
  auto kernel = widen_strips<Element::kBFloat16, true>;
  if (params.a.element != Element::kBFloat16 || !is_regular(grid)) {
    with_token_type(params.a.element,
                    [&](auto element) { kernel = widen_strips<decltype(element)::value, false>; });
  }
  launch(kernel, strip_launch_shape(grid), stream, params, tokens, strips_in_row(grid));
}

}  // namespace fp8blk::sm90::widened
