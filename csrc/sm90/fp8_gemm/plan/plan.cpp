#include "sm90/fp8_gemm/plan/plan.h"

#include <sstream>
#include <utility>

#include "sm90/fp8_gemm/plan/cost_model.h"

namespace fp8blk::sm90::fp8 {
namespace {

constexpr int kMaxRasterRows = 4096, kSquareRasterRows = 2048;
constexpr int kMaxRowsBeforeTail = 4096;  // after more, a further row of tiles costs little
constexpr int kMaxPieces = 1 << 30;
constexpr int kMaxStreamedColumns = 16384;  // against more, quantizing is too small a share to gain from
constexpr int kShortestTile = 40;           // in weights
constexpr int64_t kLongPrefetchBytes = 28 << 20;
constexpr int kMaxRowsQuantizedInside = 128, kMaxSharedBlocks = 32;

bool has_unquantized_matrix(const Request& request) {
  return request.can_quantize && request.shape.batches == 1;
}

// Whether the quantizing variants and the streaming quantizer can make the tokens.
bool has_plain_tokens(const Request& request, const Variant& variant) {
  return has_unquantized_matrix(request) && !request.scale_is_given &&
         request.shape.block_k == variant.part_k();
}

// The fewest promotions in a K block of which none spans two groups. More would give other bits.
int parts_of(const GemmShape& shape) {
  return shape.block_k >= shape.k ? 1 : kBlockK / std::gcd(shape.block_k, kBlockK);
}

// Dense weights of which L2 can take only the start while the kernel before runs.
bool is_long_stream(const GemmShape& shape) {
  return shape.routing == Routing::kDense && int64_t{shape.n} * shape.k >= 2 * kPrefetchBytes;
}

bool serves(const Variant& variant, const Request& request) {
  const GemmShape& shape = request.shape;
  if (variant.swiglu() != shape.swiglu) return false;
  // Short tiles are for dealing one pass over the weights out evenly. No cluster may halve them.
  if (variant.is_short() && (shape.routing != Routing::kDense || request.expected_m > variant.tokens))
    return false;
  if (variant.has_m_tail() && (shape.routing != Routing::kDense || shape.batches > 1)) return false;
  // A third warpgroup is for rows that two could not take in one tile.
  if (variant.math_groups > 2 && shape.m <= 2 * kSlabRows) return false;
  // An expert may get half as many rows again as expected, and its weights pass once for each of its tiles.
  const bool too_few = shape.routing != Routing::kDense && request.expected_m > variant.tokens * 2 / 3;
  if (variant.kind == Kind::kSwapAB && too_few) return false;
  if (variant.parts != parts_of(shape)) return false;
  const bool any_tile = shape.block_n >= shape.n || shape.scales_columns();
  if (variant.kind == Kind::kRowScales && (shape.block_n % variant.least_block_n() == 0 || any_tile))
    return false;
  if (variant.paired() &&
      !(request.scale_is_given ? has_unquantized_matrix(request) : has_plain_tokens(request, variant)))
    return false;
  if (variant.kind == Kind::kQuantizing &&
      (!has_plain_tokens(request, variant) || shape.m > kMaxRowsQuantizedInside))
    return false;
  return any_tile || shape.block_n % variant.weights_per_scale() == 0;
}

// The most units that any routing can give.
int64_t most_units(const GemmShape& shape, const Plan& plan) {
  const int64_t down = ceil_div(shape.m, kVariants[plan.variant].tokens * plan.cluster_rows);
  const int64_t across = plan.units_across(shape);
  const int runs = std::max(shape.batches, shape.listed_runs);
  return across * (shape.routing == Routing::kGrouped ? down + runs : down * runs);
}

void plan_prefetch(Plan& plan, const Request& request, const Capacity& capacity) {
  const GemmShape& shape = request.shape;
  const int tile_rows = kVariants[plan.variant].weights, ctas = plan.clusters * plan.cluster_size();
  // Rows that are all in L2 would leave DRAM idle while they are read. With only some of them it is busy
  // throughout.
  const bool some = shape.routing == Routing::kDense && shape.m <= kSlabRows &&
                    int64_t{shape.n} * shape.k > kPrefetchBytes / 2;
  const bool far = is_long_stream(shape) && kVariants[plan.variant].is_short();
  plan.prefetch_rows = far ? tile_rows * 3 / 4 : some ? tile_rows / 2 : tile_rows;
  const int64_t readers =
      std::min<int64_t>(ceil_div(shape.n, tile_rows) * int64_t{request.expected_batches} * plan.splits, ctas);
  plan.prefetch_blocks = shape.swiglu          ? 0
                         : plan.stream_weights ? ceil_div(far ? kLongPrefetchBytes : kPrefetchBytes,
                                                          readers * plan.prefetch_rows * kBlockK)
                                               : plan.stages;
  // A CTA that starts only as the kernel before it leaves has little time, and disturbs nobody.
  const bool starts_late = !plan.shares_sms() && 2 * ctas > capacity.sms();
  plan.prefetch_depth = starts_late ? kMaxPrefetchDepth : kMaxPrefetchDepth - 1;
}

// Fills in what follows from the variant and the cluster. False if they cannot run the request.
bool complete(Plan& plan, const Request& request, const Capacity& capacity, int shared_bytes) {
  const GemmShape& shape = request.shape;
  const Variant& variant = kVariants[plan.variant];
  const int64_t units = most_units(shape, plan);
  plan.clusters = std::min<int64_t>(units, cluster_limit(capacity, request.num_sms, plan.cluster_size()));
  plan.single_tile = shape.routing == Routing::kDense && units == plan.clusters;
  if (plan.clusters == 0 || (plan.splits > 1 && !plan.single_tile)) return false;
  // Each CTA quantizes its tokens for itself, which on several rows of tiles pays only in a small product.
  if (variant.kind == Kind::kQuantizing && shape.m > variant.tokens &&
      (!plan.single_tile || plan.cluster_rows > 1))
    return false;

  // Where DRAM sets the pace a few SMs may idle, so that the others all end together after a few tiles.
  if (shape.routing == Routing::kDense && shape.m <= variant.tokens && units <= 8 * plan.clusters) {
    const int even = ceil_div(units, ceil_div(units, plan.clusters));
    if (16 * even >= 15 * plan.clusters) plan.clusters = even;
  }

  plan.stages = kMaxStages;
  while (plan.layout().total > shared_bytes) {
    if (--plan.stages < 3) return false;
  }

  const int unit_rows = variant.tokens * plan.cluster_rows;
  // The smaller operand stays in L2 while the other passes once.
  const bool weights_stay = shape.n < request.expected_m && int64_t{shape.n} * shape.k <= kPrefetchBytes;
  // Where the tokens cannot stay either, a wave of tiles reads least when it is square.
  const int raster_rows = clamped<int64_t>(kPrefetchBytes / shape.k, kSquareRasterRows, kMaxRasterRows);
  // One wave reads each operand once in any order. L2 is faster if neighbours share what they mostly load.
  const bool mostly_tokens = plan.single_tile && unit_rows >= 4 * variant.weights * plan.cluster_columns;
  plan.raster_group = weights_stay || mostly_tokens
                          ? 1
                          : ceil_div(ceil_div(shape.m, ceil_div(shape.m, raster_rows)), unit_rows);
  plan.stream_weights = request.expected_m <= unit_rows || plan.single_tile;
  plan_prefetch(plan, request, capacity);
  return true;
}

bool complete_with_m_tail(Plan& plan, Request request, const Capacity& capacity) {
  const MTail m_tail = plan.m_tail(request.shape);
  if (plan.splits > 1 || m_tail.begin == m_tail.end || m_tail.begin > kMaxRowsBeforeTail) return false;
  request.shape.m = request.expected_m = m_tail.begin;
  return m_tail.fits(kVariants[plan.variant]) && complete(plan, request, capacity, kWholeSmBytes);
}

// Adds the plan with the streaming quantizer beside it. Its SMs are at best those that would have idled in
// the last wave: they start last, and so have a tile less.
void add_streaming(std::vector<Plan>& plans, Plan plan, const Request& request, const Capacity& capacity) {
  const GemmShape& shape = request.shape;
  const Variant& variant = kVariants[plan.variant];
  if (!has_plain_tokens(request, variant) || request.num_sms > 0 || !variant.may_stream()) return;
  if (plan.cluster_size() > 2 || plan.splits > 1 || shape.m <= 256) return;
  if (shape.n > kMaxStreamedColumns) return;
  if (plan.token_stream(shape).count() > kMaxPieces) return;
  const int sms = capacity.sms();
  const int last_wave = ((most_units(shape, plan) - 1) % plan.clusters + 1) * plan.cluster_size();
  const int idle = clamped(sms - last_wave, sms / 8, sms / 2) & ~1, quarter = sms / 4 & ~1;
  for (const int count : {idle, quarter}) {
    for (const bool wide : {false, true}) {
      plan.quantizer_sms = count, plan.quantizer_starts_wide = wide;
      if (count > 0) plans.push_back(plan);
    }
    if (std::abs(idle - quarter) < 8) break;
  }
}

// In a decoder layer a long stream is fastest on the shortest tiles, if they keep nearly all SMs busy to its
// end. The sweep cannot see that: it repeats one product, whose SMs that end early start on the next.
bool is_best_in_a_layer(const Plan& plan, const GemmShape& shape, const Capacity& capacity) {
  if (!is_long_stream(shape) || shape.batches > 1 || plan.cluster_size() > 1) return false;
  const int64_t busiest = ceil_div(plan.units_across(shape), plan.clusters) * int64_t{kShortestTile};
  return kVariants[plan.variant].weights == kShortestTile && shape.n >= 0.95 * busiest * capacity.sms();
}

}  // namespace

Clusterings Policy::clusterings(const Variant& variant, const Request& request) {
  const GemmShape& shape = request.shape;
  if (!serves(variant, request)) return {};
  if (variant.paired()) return {.two_across = true};
  const bool may_split = shape.routing == Routing::kDense && !shape.swiglu && !request.batch_invariant;
  // An expert's last rows keep both CTAs busy, however few they are.
  const bool two_down = shape.routing == Routing::kDense
                            ? request.expected_m > variant.tokens
                            : !shape.swiglu && request.expected_m > 4 * variant.tokens;
  const bool two_across = shape.n > variant.weights && variant.tokens >= 64;
  return {may_split ? kMaxCluster : 1, two_down, two_across, two_down && two_across};
}

void Policy::add_plans(std::vector<Plan>& plans, Plan plan, const Request& request,
                       const Capacity& capacity) {
  const GemmShape& shape = request.shape;
  const Variant& variant = kVariants[plan.variant];
  const auto add = [&] {
    plans.push_back(plan);
    if (variant.kind == Kind::kQuantizing && shape.m > 4 &&
        shape.k_blocks() <= kMaxSharedBlocks * plan.splits)
      plans.emplace_back(plan).quantizers_share_blocks = true;
  };
  if (variant.has_m_tail()) {
    if (complete_with_m_tail(plan, request, capacity)) add();
    return;
  }
  if (complete(plan, request, capacity, kWholeSmBytes)) add(), add_streaming(plans, plan, request, capacity);
  // Behind another kernel two half-SM CTAs may land on one SM. On large weights that costs more than an early
  // start saves.
  if (!is_long_stream(shape) && variant.can_share_sm() && complete(plan, request, capacity, kHalfSmBytes))
    add();
}

void Policy::prune(std::vector<Plan>& plans, const Request& request, const Capacity& capacity) {
  const auto best = std::ranges::find_if(
      plans, [&](const Plan& plan) { return is_best_in_a_layer(plan, request.shape, capacity); });
  if (best != plans.end()) plans = {*best};
}

// `linear` takes the split that suits `gemm`.
int Policy::shared_split(Request request, const Capacity& capacity) {
  if (!std::exchange(request.can_quantize, false)) return kAnySplit;
  return Planner::choose(request, capacity).splits;
}

std::string Policy::describe_variant(const Plan& plan) {
  const Variant& variant = kVariants[plan.variant];
  std::ostringstream text;
  text << "sm90 variant " << plan.variant << ": tiles of " << variant.tokens << " tokens x "
       << variant.weights << " weights";
  if (variant.swap_ab()) text << ", swap-AB";
  if (variant.parts > 1) text << ", promoting every " << variant.part_k();
  if (variant.has_m_tail()) text << ", M tail";
  if (variant.swiglu()) text << ", SwiGLU";
  if (variant.quantizes()) text << (variant.paired() ? ", quantizing in pairs" : ", quantizing inside");
  if (plan.quantizers_share_blocks) text << " with all warps on each block";
  if (plan.quantizer_sms > 0) text << ", beside a quantizer on " << plan.quantizer_sms << " SMs";
  return text.str();
}

bool gains_from_swiglu(Request request, const Plan& swiglu, const Plan& plain, const Capacity& capacity) {
  if (request.shape.m < kLeastSwigluRows) return false;
  const double fused = Policy::estimate(request, swiglu, capacity);
  request.shape.swiglu = false;
  return plain.splits == 1 && fused < Policy::estimate(request, plain, capacity) +
                                          quantizer_microseconds(double(request.shape.m) * request.shape.n);
}

}  // namespace fp8blk::sm90::fp8
