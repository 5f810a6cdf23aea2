// A layer of one or two tokens and narrow experts. Nothing is sorted: each slot's weights are cut into thin
// slabs, so that many SMs read at once. Two launches make everything from tokens to output.
#pragma once

#include "sm90/fused_moe/fused_moe.h"

namespace fp8blk::sm90::few_tokens_moe {

constexpr int kMaxTopK = 16;        // a warp for each
constexpr int kMaxColumns = 16384;  // of a token, which shared memory holds, as it does its activations
constexpr int kMaxSelfRoutedExperts = 512;
constexpr int kWarpRows = 16;

// Whether a warp's rows share their scales, or have one each.
inline bool takes(const GemmShape& shape) { return shape.block_n % kWarpRows == 0 || shape.scales_columns(); }

// H and I are multiples of 16, bk is 32, 64, 128 or a whole row, and x has aligned rows of bf16 or fp16.
struct Params {
  Layer layer;               // slots.rows is not used
  GemmParams up, down;       // without `a`; only the first has an `out`, with a row of x's type for each slot
  CombineParams combine;     // without products
  const RouteParams* route;  // optional: the first launch then writes the layer's ids and weights
};

void launch_experts(const Params& params, cudaStream_t stream);

}  // namespace fp8blk::sm90::few_tokens_moe
