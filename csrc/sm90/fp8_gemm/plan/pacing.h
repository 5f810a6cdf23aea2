// When a kernel does what would otherwise get in the way of its loads. Only speed depends on it. Plain C++.
#pragma once

#include "sm90/fp8_gemm/plan/plan.h"

namespace fp8blk::sm90::fp8 {

// A tile that is stored at once holds up the next one's loads, so it leaves in bursts while that one runs.
struct StorePace {
  int box_rows;
  int boxes = 0;        // in a burst, which is waited for; 0 is all
  int nanoseconds = 0;  // of rest after each
};

// A burst takes some 0.3 microseconds, and all must have left when the next tile ends.
inline StorePace store_pace(const GemmShape& shape, const Plan& plan) {
  const bool long_tiles = shape.k_blocks() >= 12;
  if (shape.routing != Routing::kDense) return {16, long_tiles ? 2 : 0};
  if (plan.single_tile || shape.k_blocks() <= 4) return {least(kVariants[plan.variant].tokens, shape.m)};
  return long_tiles ? StorePace{least(32, shape.m), 1, 200} : StorePace{least(64, shape.m), 1};
}

// The chunk of scales, counted over a CTA's tiles, at which it lets the next kernel start. Behind a long
// stream of weights that kernel gains nothing from starting sooner than this much before the end, and
// measures slower.
constexpr int64_t kLeadBytes = 64 << 20;

inline int trigger_chunk(const GemmShape& shape, const Plan& plan) {
  const Variant& variant = kVariants[plan.variant];
  const int64_t bytes = int64_t{shape.n} * shape.k;
  if (shape.routing != Routing::kDense || shape.batches > 1 || bytes <= kLeadBytes) return 0;
  if (shape.m > least(variant.tokens, 128)) return 0;
  const int chunks = ceil_div(plan.units_across(shape), plan.clusters) *
                     ceil_div(shape.k_blocks() / plan.splits, variant.chunk_blocks());
  // The scale warps run kChunkSlots ahead.
  return least(int(chunks * (1 - double(kLeadBytes) / bytes)) + kChunkSlots, chunks - 1);
}

}  // namespace fp8blk::sm90::fp8
