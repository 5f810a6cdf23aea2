#include "sm90/mxfp4_gemm/plan/plan.h"

#include <iterator>

namespace fp8blk::sm90::mxfp4 {

namespace {

constexpr int kMostSplits = 8;
constexpr int kLeastSplitBlocks = 4;
constexpr int kMostSplitSlots = 16;  // of a slot group

// These times are in microseconds, as measured on an H200. That of reading the weights is the same for every
// plan, and is left out.
double slab_time(const Variant& variant, int width) {
  if (variant.fine_groups) return 0.15 + 0.005 * width;
  if (variant.warpgroups == 4) return 0.105 + 0.0013 * width;
  return variant.slabs == 1 ? 0.145 + 0.0013 * width : 0.125 + 0.0014 * width;
}

double estimate(const Request& request, const Plan& plan, int64_t tiles) {
  const Variant& variant = kVariants[plan.variant];
  const int width = width_for(least(plan.tile_rows, request.expected_m)),
            slabs = variant.weights() / kSlabRows;
  const int blocks = ceil_div(request.shape.k_blocks(), plan.splits);
  const double item = slabs * (blocks * slab_time(variant, width) + 0.0025 * width);
  const double exchange = 1 + slabs * (0.006 * width + (plan.splits - 1) * (0.06 + 0.00225 * width));
  return ceil_div(tiles * plan.splits, request.sms) * item + (plan.splits > 1 ? exchange : 0);
}

// The splits that give each part a CTA of its own.
int most_splits(int64_t tiles, int k, int sms) {
  return clamped<int64_t>(sms / tiles, 1, clamped(ceil_div(k, kBlockK) / kLeastSplitBlocks, 1, kMostSplits));
}

// The first that holds nearly every expert's rows.
int variant_for_experts(int tokens, double mean_rows) {
  if (tokens <= kVariants[kWide32].tokens || mean_rows <= 20) return kWide32;
  return tokens <= kVariants[kWide64].tokens || mean_rows <= 48 ? kWide64 : kWide128;
}

}  // namespace

Plan plan_product(const Request& request) {
  const GemmShape& shape = request.shape;
  const bool dense = shape.routing == Routing::kDense;
  const int likely_rows = dense ? shape.m : least<int64_t>(request.expected_m * int64_t{5} / 4, shape.m);
  Plan best{};
  for (int index = 0; index < std::ssize(kVariants); ++index) {
    const Variant& variant = kVariants[index];
    if (variant.fine_groups != (shape.block_k == kGroup)) continue;
    const int64_t across = ceil_div(shape.n, variant.weights());
    for (const int rows : kWidths) {
      // Where the GPU counts the rows, each tile takes the width that it needs.
      if (dense ? rows > variant.tokens : rows != variant.tokens) continue;
      const int64_t tiles = request.expected_batches * across * ceil_div(likely_rows, rows);
      const bool may_split = dense && !request.batch_invariant && rows <= kMostSplitTokens;
      for (int splits = may_split ? most_splits(tiles, shape.k, request.sms) : 1; splits > 0; --splits) {
        const int ctas = dense ? least<int64_t>(tiles * splits, request.sms) : request.sms;
        Plan plan{index, rows, splits, ctas, splits > 1 ? tiles : 0};
        plan.microseconds = 5.5 + estimate(request, plan, tiles);
        if (plan.microseconds < best.microseconds) best = plan;
      }
    }
  }
  return best;
}

ExpertsPlan plan_experts(const ExpertsRequest& request) {
  const int slots = request.tokens * request.top_k;
  const int variant = variant_for_experts(request.tokens, double(slots) / request.all_experts);
  const int rows = width_for(least(request.tokens, kVariants[variant].tokens));
  const int most_groups = least<int64_t>(slots, request.experts + slots / rows);
  const int likely_groups =
      ceil_div(least(slots, request.all_experts) * int64_t{request.experts}, request.all_experts);
  const auto plan = [&](int n, int k) {
    const int64_t across = ceil_div(n, kVariants[variant].weights());
    const bool may_split = !request.batch_invariant && rows <= kMostSplitSlots;
    const int splits = may_split ? most_splits(likely_groups * across, k, request.sms) : 1;
    return Plan{variant, rows, splits, request.sms, splits > 1 ? most_groups * across : 0};
  };
  const bool offsets_fit = request.tokens * round_up(int64_t{request.hidden}, kBlockK) <= UINT32_MAX;
  const bool sorts_tokens = !kVariants[variant].gathers() || !offsets_fit;
  return {plan((request.gated ? 2 : 1) * request.inner, request.hidden),
          plan(request.hidden, request.inner),
          most_groups,
          likely_groups,
          sorts_tokens || slots > kMostUnsortedSlots,
          sorts_tokens};
}

}  // namespace fp8blk::sm90::mxfp4
