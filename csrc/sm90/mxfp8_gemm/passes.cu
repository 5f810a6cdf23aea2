// The passes that upconvert an operand ahead of the product: a thread for each strip.
#include "sm90/mxfp8_gemm/gemm.h"
#include "sm90/mxfp8_gemm/upconvert.cuh"

namespace fp8blk::sm90::mxfp8 {
namespace {

template <Element kElement, bool kRegular>
__global__ void __launch_bounds__(kStripThreads, kRegular ? 8 : 4)
    upconvert_token_strips(const __grid_constant__ GemmParams params, const View tokens, int strips) {
  const GemmShape& shape = params.shape;
  const auto rows_of = [&](int64_t) { return int64_t{shape.m}; };
  let_next_kernel_start();
  for_each_strip<kRegular>(shape.batches, strips, rows_of, [&](StripPlace place) {
    // Bottom up: L2 holds the rows that were written last, both for this kernel and for the product.
    place.row = shape.m - 1 - place.row;
    auto* to = reinterpret_cast<uint4*>(tokens.row(place.batch, place.row) + 2 * int64_t{place.column});
    const Bf16Strip strip = [&] {
      if constexpr (kElement == Element::kBFloat16) {
        const StripSource<kElement, kRegular> source(params.a, place, shape.k);
        wait_for_previous_kernel();
        return quantize_and_upconvert(source.load());
      } else {
        wait_for_previous_kernel();
        return upconvert_tokens(load_tokens<kElement>(params, place));
      }
    }();
    if (place.in_matrix && place.column < shape.k) to[0] = strip.even, to[1] = strip.odd;
  });
}

__global__ void __launch_bounds__(kStripThreads, 8)
    upconvert_weight_strips(const __grid_constant__ GemmParams params, const View weights, int strips,
                            Divisor block_n) {
  const GemmShape& shape = params.shape;
  const auto rows_of = [&](int64_t) { return shape.n; };
  let_next_kernel_start();
  for_each_strip<true>(shape.batches, strips, rows_of, [&](const StripPlace& place) {
    auto* to = reinterpret_cast<uint4*>(weights.row(place.batch, place.row) + 2 * place.column);
    wait_for_previous_kernel();
    const auto [codes, scale] =
        load_quantized(params.w, params.w_scales, block_n.divide(place.row), place, shape.k);
    const __nv_bfloat16 factor = weight_factors(__float_as_uint(scale) >> 23, 0).x;
    const auto upconvert = [&](uint32_t a, uint32_t b) {
      return uint4{upconvert_weights(a, 0, factor), upconvert_weights(a, 1, factor),
                   upconvert_weights(b, 0, factor), upconvert_weights(b, 1, factor)};
    };
    if (place.in_matrix) to[0] = upconvert(codes.x, codes.y), to[1] = upconvert(codes.z, codes.w);
  });
}

__global__ void __launch_bounds__(kStripThreads, 8)
    upconvert_head_strips(const View x, const Bf16Operand tokens, int rows, int k, int strips, int counters) {
  let_next_kernel_start();
  for_each_strip<true>(
      1, strips, [&](int64_t) { return rows; },
      [&](const StripPlace& place) {
        auto* to = reinterpret_cast<uint4*>(tokens.values.row(0, place.row) + 2 * place.column);
        const StripSource<Element::kBFloat16, true> source(x, place, k);
        wait_for_previous_kernel();
        const Bf16Strip strip = quantize_and_upconvert(source.load());
        if (place.in_matrix && place.column < k) to[0] = strip.even, to[1] = strip.odd;
      });
  wait_for_previous_kernel();  // which may have used this memory
  for (int i = blockIdx.x * kStripThreads + threadIdx.x; i < counters; i += gridDim.x * kStripThreads)
    tokens.counters[i] = 0;
}

}  // namespace

void launch_upconvert_head(const GemmParams& params, const Bf16Operand& tokens, const TokenStream& order,
                           cudaStream_t stream) {
  const int rows = least(order.head_rows(), params.shape.m), strips = kHeadSections * kSectionK / kStrip;
  launch(upconvert_head_strips, {dim3(blocks_for(int64_t{rows} * strips, kStripThreads)), kStripThreads},
         stream, params.a, tokens, rows, params.shape.k, strips, 1 + order.sections());
}

void launch_upconvert_weights(const GemmParams& params, const View& weights, cudaStream_t stream) {
  const GemmShape& shape = params.shape;
  const int strips = ceil_div(shape.k, kStrip);
  launch(upconvert_weight_strips,
         {dim3(blocks_for(shape.n * strips, kStripThreads), shape.batches), kStripThreads}, stream, params,
         weights, strips, Divisor(shape.block_n));
}

void launch_upconvert_tokens(const GemmParams& params, const View& tokens, cudaStream_t stream) {
  const GemmShape& shape = params.shape;
  const QuantizeParams grid{.shape = {shape.batches, shape.m, shape.k, 1, kGroup},
                            .x = params.a,
                            .codes = {.column_stride = 1},
                            .eps = kDefaultEps};
  auto kernel = upconvert_token_strips<Element::kBFloat16, true>;
  if (params.a.element != Element::kBFloat16 || !is_regular(grid)) {
    with_token_type(params.a.element,
                    [&](auto element) { kernel = upconvert_token_strips<decltype(element)::value, false>; });
  }
  launch(kernel, strip_launch_shape(grid), stream, params, tokens, strips_in_row(grid));
}

}  // namespace fp8blk::sm90::mxfp8
