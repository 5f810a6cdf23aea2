#include "sm90/mxfp4_gemm/plan/decode.h"

#include <iterator>

namespace fp8blk::sm90::mxfp4::decode {
namespace {

// Enough K blocks to keep memory busy, as measured on an H100. With more, the first ones come later. The
// parts of a tile need fewer between them, since L2 fetches two K blocks of a weight at a time.
int window_for(const Plan& plan) {
  if (kVariants[plan.variant].tokens > 64) return 2;  // the math takes longer than the loads
  return ceil_div(plan.parts > 1 ? 8 : 12, plan.slabs * plan.parts);
}

// Sets the stages and the layout, and says whether they fit.
bool lay_out(Plan& plan) {
  const Variant& variant = kVariants[plan.variant];
  const int weights = plan.slabs * kSlabRows;
  Layout& layout = plan.layout;
  layout.stage_bytes = variant.tokens * kBlockK + weights * kWeightBlockBytes;
  layout.band_bytes = plan.part_blocks * kWarpRows * 4;
  const int scale_bytes = plan.part_blocks * variant.scales() * 4;
  const int resident_bytes = round_up(scale_bytes + 4 * plan.slabs * layout.band_bytes, 1024);
  const int inbox_bytes = ceil_div(plan.math_warps(), plan.splits) * plan.inbox_rows() * kInboxRowBytes;
  const int room = (kWholeSmBytes - kControlBytes - inbox_bytes) / plan.parts - resident_bytes;
  plan.stages = least(least(plan.part_blocks, kMostStages), room / layout.stage_bytes);
  plan.window = least(plan.stages, window_for(plan));
  layout.scales = plan.stages * layout.stage_bytes;
  layout.exponents = layout.scales + scale_bytes;
  layout.part_bytes = greatest(layout.scales + resident_bytes, variant.tokens * weights * 4);  // or its sums
  layout.inbox = kControlBytes + plan.parts * layout.part_bytes;
  layout.total = layout.inbox + inbox_bytes;
  return plan.stages >= least(plan.part_blocks, 2) && layout.total <= kWholeSmBytes;
}

// In microseconds, fitted to an H100.
double estimate(const GemmShape& shape, const Plan& plan, int waves) {
  const int tokens = kVariants[plan.variant].tokens, rows = least(shape.m, tokens);
  const int blocks = ceil_div(shape.k_blocks(), plan.splits);
  const double math =
      0.0605 * plan.part_blocks + blocks * (plan.slabs * (0.0773 + 0.00119 * tokens) + 0.00038 * rows);
  const double loads = (shape.m > tokens ? 0.217e-6 : 0.127e-6) * shape.n * shape.k;
  const double sums = plan.slabs * rows * (0.00176 * plan.parts + (plan.splits > 1 ? 0.0114 : 0));
  const double start = waves > 1 ? 1.5 : 0;  // which the launch in front hides only for a lone wave
  return 3.57 + std::hypot(waves * (start + math), loads) + waves * sums + 0.1 * plan.splits;
}

}  // namespace

Plan plan_product(const Request& request) {
  constexpr int kMostBlocks = 1 << 12, kMostWaves = 4;
  const GemmShape& shape = request.shape;
  const int blocks = shape.k_blocks();
  // A grid of several waves would spread over every SM, whatever the request allows.
  const bool has_all_sms = request.sms == request.capacity.sms();
  Plan best;
  if (shape.routing != Routing::kDense || shape.batches > 1 || request.batch_invariant ||
      shape.block_k != kBlockK || blocks > kMostBlocks)
    return best;
  for (int index = 0; index < std::ssize(kVariants); ++index) {
    const Variant& variant = kVariants[index];
    if (index > 0 && variant.tokens / 2 >= shape.m) break;
    const int down = ceil_div(shape.m, variant.tokens);
    if (down > 1 && variant.scales() > variant.tokens) continue;  // the tiles' scales would be interleaved
    for (int slabs = 1; slabs <= variant.warpgroups; ++slabs) {
      const int64_t tiles = int64_t{down} * ceil_div(shape.n, slabs * kSlabRows);
      for (int splits = 1; splits <= least(blocks, kMaxCluster); ++splits) {
        const int clusters = request.clusters(splits);
        if (tiles > clusters * (splits <= 2 && has_all_sms ? kMostWaves : 1)) break;
        const int most_parts = least(variant.warpgroups / slabs, blocks / splits);
        for (const int parts : {most_parts, least(most_parts, 2)}) {
          Plan plan{index, slabs, parts, splits};
          plan.part_blocks = ceil_div(blocks, plan.pieces());
          plan.microseconds = estimate(shape, plan, ceil_div(tiles, clusters));
          if (plan.microseconds < best.microseconds && lay_out(plan)) best = plan;
        }
      }
    }
  }
  return best;
}

}  // namespace fp8blk::sm90::mxfp4::decode
