// Codes times scales span more than bf16 does, and a product of two such extremes can be an ordinary number.
// Upconverting turns them into Inf or NaN, so every result that is not finite is worked out again from the
// codes. That is slow. No real weight or token comes near those extremes, and a token that holds a NaN is
// given up at the first one.
#pragma once

#include "sm90/mxfp8_gemm/arguments.h"
#include "sm90/mxfp8_gemm/upconvert.cuh"

namespace fp8blk::sm90::mxfp8 {

// A warp calls, with the same arguments. False if the token is not finite.
__device__ __forceinline__ bool recompute(const Arguments& args, int batch, int token, int weight) {
  const GemmParams& params = args.params;
  const int k = params.shape.k, lane = threadIdx.x % 32;
  float total = 0;
#pragma unroll 1
  for (int64_t first = 0; first < k; first += 32 * kStrip) {
    const int column = least<int64_t>(first + lane * kStrip, k);
    const QuantizedStrip w = load_quantized(params.w, params.w_scales, args.block_n.divide(weight),
                                            {batch, weight, column, true}, k);
    QuantizedStrip a;
    with_token_type(params.a.element, [&](auto element) {
      a = load_tokens<decltype(element)::value>(params, {batch, token, column, true});
    });
    float partial = 0, probe = a.scale * 0.0f;
#pragma unroll
    for (int pair = 0; pair < kStrip / 2; ++pair) {
      const float2 x = decode_pair(a.codes, pair), y = decode_pair(w.codes, pair);
      partial += x.x * y.x + x.y * y.y, probe += x.x + x.y;
    }
    if (__any_sync(~0u, isnan(probe))) return false;
    partial += __shfl_xor_sync(~0u, partial, 1);
    if (lane % 2 == 0) total += partial * (a.scale * w.scale);
  }
#pragma unroll
  for (int distance = 2; distance < 32; distance *= 2) total += __shfl_xor_sync(~0u, total, distance);
  if (params.bias.data != nullptr) total += load_float(params.bias.at(batch, 0, weight), params.bias.element);
  if (lane == 0) store_float(params.out.at(batch, token, weight), params.out.element, total);
  return true;
}

// A warp calls, once it has stored its sums for the tile's 16 rows from `first_row`. Bit f of `suspects[i]`
// marks the thread's value i in the fragment f.
template <bool kRowsAreTokens>
__device__ __forceinline__ void recompute_suspects(const Arguments& args, const Tile& tile, int first_row,
                                                   const uint32_t (&suspects)[4]) {
  uint32_t fragments = __reduce_or_sync(~0u, suspects[0] | suspects[1] | suspects[2] | suspects[3]);
  uint32_t given_up = 0;  // tokens: the warp's rows, or a fragment's columns
  __syncwarp();           // orders the stores
#pragma unroll 1
  for (; fragments != 0; fragments &= fragments - 1) {
    const int fragment = __ffs(fragments) - 1;
    if (!kRowsAreTokens) given_up = 0;
#pragma unroll 1
    for (int i = 0; i < 4; ++i) {
      const uint32_t marks = i == 0 ? suspects[0] : i == 1 ? suspects[1] : i == 2 ? suspects[2] : suspects[3];
#pragma unroll 1
      for (uint32_t lanes = __ballot_sync(~0u, marks >> fragment & 1); lanes != 0; lanes &= lanes - 1) {
        const int lane = __ffs(lanes) - 1, row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
        const uint32_t token_bit = 1 << (kRowsAreTokens ? row : column);
        if (given_up & token_bit) continue;
        const int down = first_row + row, across = 8 * fragment + column;
        if (!recompute(args, tile.batch, tile.row + (kRowsAreTokens ? down : across),
                       tile.column + (kRowsAreTokens ? across : down))) {
          given_up |= token_bit;
        }
      }
    }
  }
}

}  // namespace fp8blk::sm90::mxfp8
