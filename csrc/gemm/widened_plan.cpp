#include "gemm/widened_plan.h"

#include <algorithm>
#include <cmath>
#include <sstream>

namespace fp8blk::sm90::widened {
namespace {

constexpr int kBandRows = 2048;
constexpr int kShortK = 1024;  // up to which twice as many tokens stay in L2
constexpr int64_t kMostWideWeights = 1 << 26;
constexpr int kLeastStreamed = 2048;
constexpr int64_t kMostStreamed = int64_t{1} << 40;  // values: the pieces are counted in 32 bits

// In microseconds, or for each one. Fitted to an H100, as the variants' block_time is.
constexpr struct {
  double launch = 1.74;
  double latency = 1.13;  // of a load, which the stages must cover
  double l2_bytes = 15.8e6, dram_bytes = 3.02e6;
  double store = 5.2e-05;  // of a result
  double split = 0.244, split_value = 0.000217;
  double multicast = 0.679;
  double pass = 1.14, pass_tokens = 0.742e6, pass_weights = 1.11e6;  // values
  double streamed = 0.6;                                             // share of the tokens' pass that stays
  double late_start = 0.672;                                         // of a CTA that fills its SM
  double crowding = 0.141;  // of the others, as a share: two may land on one SM
} kCost;

template <class... Times>
double soft_maximum(Times... times) {
  return std::sqrt(std::sqrt(((times * times * times * times) + ...)));
}

bool holds_exponents(const View& scales) {
  return scales.element == Element::kExponent || scales.element == Element::kPackedExponents;
}

// Few enough to be widened into a temporary, which one grid covers.
bool has_few_weights(const GemmShape& shape) {
  return shape.batches <= 1024 &&
         int64_t{shape.n} * round_up(shape.k, kGroup) <= kMostWideWeights / shape.batches;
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

  const int unit_rows = variant.tokens() * plan.cluster_rows;
  // Few weights stay in L2 while the tokens pass once.
  const bool weights_stay = int64_t{shape.n} * shape.k <= kPrefetchBytes && shape.n < 2 * shape.m;
  const int band_rows = shape.k <= kShortK ? 2 * kBandRows : kBandRows;
  plan.band = weights_stay ? 1 : ceil_div(std::min(shape.m, band_rows), unit_rows);
  plan.stream_weights = shape.m <= unit_rows;
  plan.prefetch_blocks = 2;
  // Narrow weights would use the tokens up faster than they come, and the head is most of a short K.
  plan.streams = variant.can_stream() && request.can_quantize && shape.batches == 1 && shape.k % 16 == 0 &&
                 least(shape.n, shape.k) >= kLeastStreamed && shape.m >= kLeastStreamed / 2 &&
                 int64_t{shape.m} * shape.k <= kMostStreamed;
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
  return x.element == Element::kBFloat16 && has_loadable_tokens(x, params.shape) &&
         (params.shape.batches == 1 || x.batch_stride >= 2 * int64_t{params.shape.k});
}

std::vector<Plan> candidate_plans(const Request& request, const Capacity& capacity) {
  const GemmShape& shape = request.shape;
  std::vector<Plan> plans;
  const auto consider = [&](Plan plan) {
    if (complete(plan, request, capacity, kWholeSmBytes)) plans.push_back(plan);
    // Behind a pass, CTAs that can share an SM crowd onto the ones that the pass left free.
    const Variant& variant = kVariants[plan.variant];
    if (variant.can_share_sm() && variant.quantizes() && complete(plan, request, capacity, kHalfSmBytes))
      plans.push_back(plan);
  };
  for (int index = 0; index < kVariantCount; ++index) {
    const Variant& variant = kVariants[index];
    if (variant.quantizes() && !request.can_quantize) continue;
    // Such a variant stores four results at a time.
    if (variant.wide_weights() && (shape.n % 4 != 0 || !has_few_weights(shape))) continue;
    const bool may_split = variant.can_split() && !request.batch_invariant;
    for (int splits = 1; splits <= (may_split ? std::min(kMaxCluster, shape.k_blocks()) : 1); ++splits) {
      consider({.variant = index, .splits = splits});
    }
    if (variant.tokens() < 64) continue;
    if (shape.m > variant.tokens()) consider({.variant = index, .cluster_rows = 2});
    if (shape.n > variant.weights()) consider({.variant = index, .cluster_columns = 2});
  }
  return plans;
}

// A chain of K blocks on the busiest SM, beside a stream of bytes from DRAM.
double estimate_microseconds(const Request& request, const Plan& plan) {
  const GemmShape& shape = request.shape;
  const Variant& variant = kVariants[plan.variant];
  const double results = variant.tokens() * variant.weights(), batches = shape.batches;
  const double ctas = plan.clusters * plan.cluster_size();

  const double l2_bytes = kBlockK * (2 * std::min(variant.tokens(), shape.m) / plan.cluster_columns +
                                     variant.weight_bytes() * variant.weights() / plan.cluster_rows);
  const double block = soft_maximum(variant.block_time, ctas * l2_bytes / kCost.l2_bytes,
                                    kCost.latency * kBlockK / (plan.stages * variant.stage_k()));
  const bool fills_sm = plan.layout().total > kHalfSmBytes;
  const double busy = ceil_div(count_units(shape, plan.grid()), plan.clusters) *
                      (ceil_div(shape.k_blocks(), plan.splits) * block + kCost.store * results) *
                      (fills_sm ? 1 : 1 + kCost.crowding * ctas / kH100Capacity.clusters[1]);

  double time =
      kCost.launch + soft_maximum(busy, batches * shape.n * (shape.k + 2.0 * shape.m) / kCost.dram_bytes);
  if (fills_sm) time += kCost.late_start;
  if (plan.splits > 1) time += kCost.split + kCost.split_value * results;
  if (plan.cluster_size() > plan.splits) time += kCost.multicast;
  if (!variant.quantizes())
    time +=
        kCost.pass + (plan.streams ? kCost.streamed : 1) * batches * shape.m * shape.k / kCost.pass_tokens;
  if (variant.wide_weights()) time += kCost.pass + batches * shape.n * shape.k / kCost.pass_weights;
  return time;
}

// Only the split changes the bits, and `linear` gives those of `quantize` and then `gemm`. So both take the
// split that suits `linear`, among those that `gemm` has a plan for.
Plan choose_plan(const Request& request, const Capacity& capacity) {
  struct Fastest {
    Plan plan;
    double time = INFINITY;
  };
  struct OfSplit {
    Fastest gemm, linear;
  } of_splits[kMaxCluster];
  Request quantizing = request;
  quantizing.can_quantize = true;
  for (Plan plan : candidate_plans(quantizing, capacity)) {
    const auto offer = [&](Fastest& fastest) {
      if (const double time = estimate_microseconds(request, plan); time < fastest.time)
        fastest = {plan, time};
    };
    offer(of_splits[plan.splits - 1].linear);
    plan.streams = false;
    if (!kVariants[plan.variant].quantizes()) offer(of_splits[plan.splits - 1].gemm);
  }
  constexpr double kShareOfGemm = 0.2;
  const OfSplit& best = *std::ranges::min_element(
      of_splits, {}, [](const OfSplit& split) { return split.linear.time + kShareOfGemm * split.gemm.time; });
  return (request.can_quantize ? best.linear : best.gemm).plan;
}

std::string describe(const Plan& plan) {
  const Variant& variant = kVariants[plan.variant];
  std::ostringstream text;
  text << "sm90 widening variant " << plan.variant << ": tiles of " << variant.tokens() << " tokens x "
       << variant.weights() << " weights, multiplied as bf16";
  if (variant.wide_weights()) text << ", weights widened first";
  if (variant.quantizes()) text << ", quantizing inside";
  if (plan.streams) text << ", widening tokens beside";
  if (plan.splits > 1) text << ", K split in " << plan.splits;
  if (plan.cluster_size() > plan.splits)
    text << ", shared " << (plan.cluster_rows > 1 ? "weights" : "tokens");
  text << ", " << plan.stages << " stages, " << plan.clusters * plan.cluster_size() << " CTAs";
  return text.str();
}

}  // namespace fp8blk::sm90::widened
