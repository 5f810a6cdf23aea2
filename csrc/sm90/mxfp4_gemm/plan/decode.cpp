#include "sm90/mxfp4_gemm/plan/decode.h"

#include <iterator>

namespace fp8blk::sm90::mxfp4::decode {
namespace {

// Sets the stages and the layout, and says whether they fit.
bool lay_out(Plan& plan) {
  const Variant& variant = kVariants[plan.variant];
  const int blocks = plan.parts * plan.part_blocks;
  const int token_bytes = variant.tokens * kBlockK, weight_bytes = plan.slabs * kSlabRows * kWeightBlockBytes;
  const int exponent_bytes = blocks * plan.slabs * kSlabRows * 4, scale_bytes = blocks * variant.scales() * 4;
  // With more slabs on their way than these, the exponents and the tokens would queue behind them.
  const int slabs_in_flight = variant.tokens <= 32 ? 12 : 8;
  plan.stages =
      least(least(plan.part_blocks, kMostStages), ceil_div(slabs_in_flight, plan.parts * plan.slabs));
  const int stages = plan.stages * plan.parts, input_bytes = stages * (token_bytes + weight_bytes);
  const int inbox_bytes =
      ceil_div(4 * plan.slabs, plan.splits) * plan.pieces() * variant.tokens / 8 * kFragmentBytes;
  const int room = kWholeSmBytes - kControlBytes - exponent_bytes - scale_bytes;
  Layout& layout = plan.layout;
  layout.weights = kControlBytes + stages * token_bytes;
  layout.inbox = kControlBytes + (input_bytes + inbox_bytes <= room ? input_bytes : 0);
  layout.exponents = greatest(kControlBytes + input_bytes, layout.inbox + inbox_bytes);
  layout.scales = layout.exponents + exponent_bytes;
  layout.total = layout.scales + scale_bytes;
  return layout.total <= kWholeSmBytes;
}

// In microseconds, fitted to an H200.
double estimate(const GemmShape& shape, const Plan& plan) {
  const int tokens = kVariants[plan.variant].tokens, warpgroups = plan.slabs * plan.parts;
  const double math = plan.part_blocks * (0.137 + warpgroups * (0.0369 + 0.00136 * tokens));
  const double loads =
      1e-6 * shape.k * (shape.n * (0.0249 + 0.0364 * ceil_div(shape.m, tokens)) + 0.74 * shape.m);
  return 4.05 + math + loads + (plan.splits > 1 ? 0.0103 * warpgroups * tokens : 0);
}

}  // namespace

Plan plan_product(const Request& request) {
  constexpr int kMostBlocks = 1 << 12;
  const GemmShape& shape = request.shape;
  const int blocks = shape.k_blocks();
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
      for (int splits = 1; splits <= least(blocks, kMaxCluster) && tiles <= request.clusters(splits);
           ++splits) {
        Plan plan{index, slabs, least(variant.warpgroups / slabs, blocks / splits), splits};
        plan.part_blocks = ceil_div(blocks, plan.pieces());
        plan.microseconds = estimate(shape, plan);
        if (plan.microseconds < best.microseconds && lay_out(plan)) best = plan;
      }
    }
  }
  return best;
}

}  // namespace fp8blk::sm90::mxfp4::decode
