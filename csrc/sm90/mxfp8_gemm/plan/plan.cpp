#include "sm90/mxfp8_gemm/plan/plan.h"

#include <algorithm>
#include <cmath>
#include <sstream>

namespace fp8blk::sm90::mxfp8 {
namespace {

constexpr int kRasterRows = 2048;
constexpr int kShortK = 1024;  // up to which twice as many tokens stay in L2
constexpr int64_t kMostUpconvertedWeights = 1 << 26;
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

// Few enough to be upconverted into a temporary, which one grid covers.
bool has_few_weights(const GemmShape& shape) {
  return shape.batches <= 1024 &&
         int64_t{shape.n} * round_up(shape.k, kGroup) <= kMostUpconvertedWeights / shape.batches;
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
  plan.clusters = std::min<int64_t>(units, cluster_limit(capacity, request.num_sms, plan.cluster_size()));
  // An inbox is used once.
  if (plan.clusters == 0 || (plan.splits > 1 && units > plan.clusters)) return false;

  const int room = shared_bytes - shared_layout(variant, 0, plan.splits).total;
  plan.stages = std::min(room / variant.stage_bytes(), kMostStages);
  if (plan.stages < 3) return false;

  const int unit_rows = variant.tokens() * plan.cluster_rows;
  // Few weights stay in L2 while the tokens pass once.
  const bool weights_stay = int64_t{shape.n} * shape.k <= kPrefetchBytes && shape.n < 2 * shape.m;
  const int raster_rows = shape.k <= kShortK ? 2 * kRasterRows : kRasterRows;
  plan.raster_group = weights_stay ? 1 : ceil_div(std::min(shape.m, raster_rows), unit_rows);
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
  const bool exact_tokens = params.a.element == Element::kE4M3 ? params.a_scales.holds_exponents()
                                                               : params.scale_format != ScaleFormat::kFloat32;
  return params.shape.routing == Routing::kDense && params.shape.block_k == kGroup && exact_tokens &&
         params.w_scales.holds_exponents();
}

bool can_quantize(const GemmParams& params) {
  const View& x = params.a;
  return x.element == Element::kBFloat16 && has_loadable_tokens(x, params.shape) &&
         (params.shape.batches == 1 || x.batch_stride >= 2 * int64_t{params.shape.k});
}

Clusterings Policy::clusterings(const Variant& variant, const Request& request) {
  const GemmShape& shape = request.shape;
  if (variant.quantizes() && !request.can_quantize) return {};
  // Such a variant stores four results at a time.
  if (variant.has_weight_pass() && (shape.n % 4 != 0 || !has_few_weights(shape))) return {};
  const bool may_multicast = variant.tokens() >= 64;
  return {variant.can_split() && !request.batch_invariant ? kMaxCluster : 1,
          may_multicast && shape.m > variant.tokens(), may_multicast && shape.n > variant.weights()};
}

void Policy::add_plans(std::vector<Plan>& plans, Plan plan, const Request& request,
                       const Capacity& capacity) {
  const Variant& variant = kVariants[plan.variant];
  if (complete(plan, request, capacity, kWholeSmBytes)) plans.push_back(plan);
  // Behind a pass, CTAs that can share an SM crowd onto the ones that the pass left free.
  if (variant.can_share_sm() && variant.quantizes() && complete(plan, request, capacity, kHalfSmBytes))
    plans.push_back(plan);
}

// A chain of K blocks on the busiest SM, beside a stream of bytes from DRAM.
double Policy::estimate(const Request& request, const Plan& plan, const Capacity&) {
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
                      (fills_sm ? 1 : 1 + kCost.crowding * ctas / kH100Capacity.sms());

  double time =
      kCost.launch + soft_maximum(busy, batches * shape.n * (shape.k + 2.0 * shape.m) / kCost.dram_bytes);
  if (fills_sm) time += kCost.late_start;
  if (plan.splits > 1) time += kCost.split + kCost.split_value * results;
  if (plan.cluster_size() > plan.splits) time += kCost.multicast;
  if (!variant.quantizes())
    time +=
        kCost.pass + (plan.streams ? kCost.streamed : 1) * batches * shape.m * shape.k / kCost.pass_tokens;
  if (variant.has_weight_pass()) time += kCost.pass + batches * shape.n * shape.k / kCost.pass_weights;
  return time;
}

// Both take the split that suits `linear`, among those that `gemm` has a plan for.
int Policy::shared_split(Request request, const Capacity& capacity) {
  constexpr double kShareOfGemm = 0.2;
  double times[kMaxCluster] = {};
  for (const bool is_linear : {true, false}) {
    request.can_quantize = is_linear;
    const std::vector<Plan> plans = Planner::candidates(request, capacity);
    for (int splits = 1; splits <= kMaxCluster; ++splits)
      times[splits - 1] +=
          (is_linear ? 1 : kShareOfGemm) * Planner::fastest(plans, request, capacity, splits).microseconds;
  }
  return 1 + (std::ranges::min_element(times) - times);
}

std::string Policy::describe_variant(const Plan& plan) {
  const Variant& variant = kVariants[plan.variant];
  std::ostringstream text;
  text << "sm90 MXFP8 variant " << plan.variant << ": tiles of " << variant.tokens() << " tokens x "
       << variant.weights() << " weights, multiplied as bf16";
  if (variant.has_weight_pass()) text << ", weights upconverted first";
  if (variant.quantizes()) text << ", quantizing inside";
  if (plan.streams) text << ", upconverting tokens beside";
  return text.str();
}

}  // namespace fp8blk::sm90::mxfp8
