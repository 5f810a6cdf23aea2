#include "gemm/widened_plan.h"

#include <algorithm>
#include <cmath>
#include <sstream>

namespace fp8blk::sm90::widened {
namespace {

constexpr int kBandRows = 2048;

// Microseconds, and rates for each. Fitted to an H100.
constexpr struct {
  double widen = 0.214, token = 0.00153;          // a K block, for each warpgroup
  double lone_widen = 0.3, lone_token = 0.00178;  // or for one that nothing overlaps
  double quantize = 0.00315;                      // a K block of a token
  double latency = 1.08;                          // that the stages must cover
  double l2_rate = 13.5e6, dram_rate = 2.49e6;    // bytes
  double launch = 3.21, late_start = 0.207;       // a CTA that fills its SM cannot start early
  double store = 0.00353;                         // a token, for each warpgroup
  double split = 0.134, split_token = 0.0138;
  double pass = 0.902, pass_rate = 0.816e6;  // values
} kCost;

template <class... Times>
double soft_maximum(Times... times) {
  return std::sqrt(std::sqrt(((times * times * times * times) + ...)));
}

bool holds_exponents(const View& scales) {
  return scales.element == Element::kExponent || scales.element == Element::kPackedExponents;
}

int64_t count_units(const GemmShape& shape, const TileGrid& grid) {
  return int64_t{shape.batches} * ceil_div(shape.m, grid.tile_rows * grid.cluster_rows) *
         ceil_div(shape.n, grid.tile_columns * grid.cluster_columns);
}

// Fills in what follows from the variant and the cluster. False if they cannot run the request.
bool complete(Plan& plan, const Request& request, const Capacity& capacity, int shared_bytes) {
  const GemmShape& shape = request.shape;
  const Variant& variant = kVariants[plan.variant];
  const int64_t units = count_units(shape, plan.grid());
  plan.clusters = std::min<int64_t>(units, capacity.clusters[plan.cluster_size()]);
  if (request.num_sms > 0) plan.clusters = std::min(plan.clusters, request.num_sms / plan.cluster_size());
  // An inbox is used once.
  if (plan.clusters == 0 || (plan.splits > 1 && units > plan.clusters)) return false;

  const int room = shared_bytes - shared_layout(variant, 0, plan.splits).total;
  plan.stages = std::min(room / variant.stage_bytes(), kMostStages);
  if (plan.stages < 3) return false;

  const int unit_rows = variant.tokens * plan.cluster_rows;
  // Few weights stay in L2 while the tokens pass once.
  const bool weights_stay = int64_t{shape.n} * shape.k <= kPrefetchBytes && shape.n < 2 * shape.m;
  plan.band = weights_stay ? 1 : ceil_div(std::min(shape.m, kBandRows), unit_rows);
  plan.stream_weights = shape.m <= unit_rows;
  plan.prefetch_blocks = 4;
  return true;
}

}  // namespace

bool serves(const GemmParams& params) {
  const bool exact_tokens = params.a.element == Element::kCode ? holds_exponents(params.a_scales)
                                                               : params.scale_format != ScaleFormat::kFloat32;
  return params.shape.routing == Routing::kDense && params.shape.block_k == kGroup && exact_tokens &&
         holds_exponents(params.w_scales);
}

bool can_quantize(const GemmParams& params) {
  const View& x = params.a;
  const int64_t row_bytes = 2 * int64_t{params.shape.k};
  return x.element == Element::kBFloat16 && x.has_aligned_rows(2) &&
         (params.shape.m == 1 || x.row_stride >= row_bytes) &&
         (params.shape.batches == 1 || x.batch_stride >= row_bytes);
}

std::vector<Plan> candidate_plans(const Request& request, const Capacity& capacity) {
  const GemmShape& shape = request.shape;
  std::vector<Plan> plans;
  const auto consider = [&](Plan plan) {
    if (complete(plan, request, capacity, kWholeSmBytes)) plans.push_back(plan);
    if (kVariants[plan.variant].can_share_sm() && complete(plan, request, capacity, kHalfSmBytes))
      plans.push_back(plan);
  };
  for (int index = 0; index < kVariantCount; ++index) {
    const Variant& variant = kVariants[index];
    if (variant.quantizes() && !request.can_quantize) continue;
    const bool may_split = variant.can_split() && !request.batch_invariant;
    for (int splits = 1; splits <= (may_split ? std::min(kMaxCluster, shape.k_blocks()) : 1); ++splits) {
      consider({.variant = index, .splits = splits});
    }
    if (variant.tokens < 64) continue;
    if (shape.m > variant.tokens) consider({.variant = index, .cluster_rows = 2});
    if (shape.n > variant.weights()) consider({.variant = index, .cluster_columns = 2});
  }
  return plans;
}

// A chain of K blocks on the busiest SM, beside a stream of bytes from DRAM.
double estimate_microseconds(const Request& request, const Plan& plan) {
  const GemmShape& shape = request.shape;
  const Variant& variant = kVariants[plan.variant];
  const double tokens = variant.tokens, groups = variant.math_groups, batches = shape.batches;

  const double math =
      std::max(groups * (kCost.widen + kCost.token * tokens) + variant.quantizes() * kCost.quantize * tokens,
               kCost.lone_widen + kCost.lone_token * tokens);
  const double l2_bytes = kBlockK * (2.0 * std::min(variant.tokens, shape.m) / plan.cluster_columns +
                                     variant.weights() / plan.cluster_rows);
  const double block = soft_maximum(math, kCost.latency * kBlockK / (plan.stages * variant.stage_k()),
                                    plan.clusters * plan.cluster_size() * l2_bytes / kCost.l2_rate);
  const double busy = ceil_div(count_units(shape, plan.grid()), plan.clusters) *
                      (ceil_div(shape.k_blocks(), plan.splits) * block + kCost.store * tokens * groups);

  double time =
      kCost.launch + soft_maximum(busy, batches * shape.n * (shape.k + 2.0 * shape.m) / kCost.dram_rate);
  if (plan.splits > 1) time += kCost.split + kCost.split_token * tokens * groups;
  if (!variant.quantizes()) time += kCost.pass + batches * shape.m * shape.k / kCost.pass_rate;
  if (plan.layout().total > kHalfSmBytes) time += kCost.late_start;
  return time;
}

Plan choose_plan(const Request& request, const Capacity& capacity) {
  const std::vector<Plan> plans = candidate_plans(request, capacity);
  const auto fastest = [&](auto allowed) {
    return *std::ranges::min_element(plans, {}, [&](const Plan& plan) {
      return allowed(plan) ? estimate_microseconds(request, plan) : INFINITY;
    });
  };
  const Plan of_gemm = fastest([](const Plan& plan) { return !kVariants[plan.variant].quantizes(); });
  if (!request.can_quantize) return of_gemm;
  // Only the split changes the bits, and `linear` gives those of `quantize` and then `gemm`.
  return fastest([&](const Plan& plan) { return plan.splits == of_gemm.splits; });
}

std::string describe(const Plan& plan) {
  const Variant& variant = kVariants[plan.variant];
  std::ostringstream text;
  text << "sm90 widening variant " << plan.variant << ": tiles of " << variant.tokens << " tokens x "
       << variant.weights() << " weights, multiplied as bf16";
  if (variant.quantizes()) text << ", quantizing inside";
  if (plan.splits > 1) text << ", K split in " << plan.splits;
  if (plan.cluster_size() > plan.splits)
    text << ", shared " << (plan.cluster_rows > 1 ? "weights" : "tokens");
  text << ", " << plan.stages << " stages, " << plan.clusters * plan.cluster_size() << " CTAs";
  return text.str();
}

}  // namespace fp8blk::sm90::widened
