// A kernel is a chain of K blocks on its busiest SM, running beside a stream of bytes from DRAM. Its time is
// a soft maximum of the two, and a block's is a soft maximum of what can hold a block up.
#include "gemm/cost_model.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace fp8blk::sm90 {
namespace {

constexpr double kMegabyte = 1e6, kValuesThatFillTheSms = 4e6, kLargestTile = 256 * 128;
constexpr double kStreamedAtOnce = 16 * kPieceRows * kBlockK / kMegabyte,
                 kStreamedEachMicrosecond = 0.025;            // by an SM
constexpr double kTeraflops = 1400, kBriefMicroseconds = 10;  // these only place a problem among the regimes

// The sweep has no gated products. Their variant multiplies as this one does, and has a longer epilogue. It
// takes this one's corrections too, which do not hold for its own width and its one more stage.
constexpr int kLikeGated = 27;
constexpr double kGatedEpilogue = 1.5;
static_assert(kVariants[kLikeGated].tokens * kVariants[kLikeGated].weights == kLargestTile);

double soft_maximum(std::initializer_list<double> values, double sharpness) {
  const double largest = std::max(values);
  double sum = 0;
  for (const double value : values) sum += std::pow(value / largest, sharpness);
  return largest * std::pow(sum, 1 / sharpness);
}

// The mean over the rows that a weight may meet: an expert's count is only known roughly.
struct RowCover {
  double units = 0;
  double live_slabs = 0;  // share of the units' slabs that hold rows

  RowCover(const PlanRequest& request, int unit_rows) {
    const int samples = request.shape.routing == Routing::kDense ? 1 : 8;
    double slabs = 0;
    for (int i = 0; i < samples; ++i) {
      const double rows = std::min(request.expected_m * (0.5 + (i + 0.5) / samples), double(request.shape.m));
      units += std::ceil(rows / unit_rows) / samples;
      slabs += std::ceil(rows / kSlabRows) / samples;
    }
    live_slabs = std::min(slabs * kSlabRows / (units * unit_rows), 1.0);
  }
};

// What the model leaves out, such as how clusters and neighbouring kernels share the SMs, is fitted as a
// factor for each trait of a plan in each regime of a problem. Both are degrees between 0 and 1.
double correction(const std::array<double, kTraits>& traits, const std::array<double, kRegimes>& regimes,
                  const CostConstants& c) {
  double exponent = 0;
  for (int i = 0; i < kTraits * kRegimes; ++i)
    exponent += (c.corrections[i] - 1) * traits[i / kRegimes] * regimes[i % kRegimes];
  return std::exp(exponent);
}

// The product ends no sooner than its CTAs that wait for the quantizer's SMs, nor than its last tokens allow.
double beside_token_stream(double product, double units, const GemmShape& shape, const Plan& plan,
                           const Capacity& capacity, const CostConstants& c) {
  const double all = double(shape.m) * shape.k / kMegabyte;
  const double wide = plan.quantizer_starts_wide ? std::min(all, capacity.clusters[1] * kStreamedAtOnce) : 0;
  const double values = all - wide;
  const double quantizer = values / (kStreamedEachMicrosecond * plan.quantizer_sms);
  const double waves = std::ceil(units / plan.clusters), wave = product / waves;
  const int prompt_clusters = (capacity.clusters[1] - plan.quantizer_sms) / plan.cluster_size();
  const double late_waves =
      prompt_clusters >= plan.clusters ? 0 : std::ceil((units - prompt_clusters) / plan.clusters);
  const double first_band = std::min(plan.token_stream(shape).band_rows() / double(shape.m), 1.0);
  const double tokens_allow =
      std::max(quantizer + late_waves * wave, quantizer * first_band + product - wave);
  return c.streaming_start + wide / c.wide_start_rate +
         std::max(product + c.streaming_drag * values, tokens_allow + c.streaming_lag);
}

}  // namespace

double quantizer_microseconds(double values, const CostConstants& c) {
  return c.quantizer_launch + values / kMegabyte / c.quantizer_rate;
}

double estimate_microseconds(const PlanRequest& request, const Plan& plan, const Capacity& capacity,
                             const CostConstants& c) {
  const GemmShape& shape = request.shape;
  const Variant& variant = kVariants[plan.variant];
  const int swept = variant.gated() ? kLikeGated : plan.variant;
  const RowCover cover(request, variant.tokens * plan.cluster_rows);
  const double units = request.expected_batches * cover.units * plan.units_across(shape);
  const double ctas = std::min<double>(units, plan.clusters) * plan.cluster_size(),
               sms = capacity.clusters[1];
  const bool half_sm = plan.shares_sms();
  const bool overlaps = half_sm || 2 * ctas <= sms;

  const double rows = double(request.expected_batches) * request.expected_m;
  const double weight_megabytes = double(request.expected_batches) * shape.n * shape.k / kMegabyte;
  const double stream =
      (weight_megabytes + rows * (shape.k + 2 * c.write_weight * shape.n) / kMegabyte) / c.dram_rate;

  const bool quantizes_few = variant.kind == Kind::kQuantizing;
  const int token_rows = std::min(variant.tokens, shape.m);
  const double tokens = token_rows * (quantizes_few ? 2 : 1) * kBlockK / kMegabyte;
  const double weights = variant.weights * kBlockK / kMegabyte;
  const double multiply =
      c.block[swept] * (1 - (variant.swapped() ? 0 : c.dead_slab_saving * (1 - cover.live_slabs)));
  const double prefetched = shape.routing == Routing::kDense && overlaps
                                ? std::min(kPrefetchBytes / kMegabyte / weight_megabytes, 1.0)
                                : 0;
  const double latency =
      std::lerp(c.dram_latency, c.l2_latency, plan.stream_weights ? prefetched : 1 - 1 / cover.units) +
      (plan.cluster_rows * plan.cluster_columns > 1 ? c.multicast_latency : 0);
  const double block = soft_maximum(
      {multiply, quantizes_few ? c.quantize_pass * ceil_div(shape.m, 4) : 0, (tokens + weights) / c.sm_rate,
       ctas * (tokens / plan.cluster_columns + weights / plan.cluster_rows) / c.l2_rate,
       latency / (plan.stages - 1)},
      c.block_sharpness);

  const double exact_waves = units / std::min<double>(units, plan.clusters),
               whole_waves = std::ceil(exact_waves - 1e-9);
  const double busy = exact_waves / whole_waves * ctas / sms;
  const double slowdown =
      1 - c.power_share * (1 - busy) + (half_sm ? c.crowding * ctas / sms * (1 - ctas / sms) : 0);
  double chain =
      whole_waves *
      (ceil_div(shape.k_blocks(), plan.splits) * block + c.tile[swept] + variant.gated() * kGatedEpilogue) *
      slowdown;
  if (plan.splits > 1) {
    chain += c.split + c.split_per_cta * plan.splits +
             c.split_per_megabyte * token_rows * variant.weights * 4 / kMegabyte * (1 - 1.0 / plan.splits);
  }
  const double start = (plan.cluster_size() > 1 ? c.cluster_start : 0);
  const bool quantizer_first = request.can_quantize && !variant.quantizes() && plan.quantizer_sms == 0;
  const double quantizer = quantizer_first ? quantizer_microseconds(rows * shape.k, c) : 0;
  const double total =
      soft_maximum({c.chain_start[overlaps] + chain, c.stream_start[overlaps] + stream}, c.total_sharpness);

  const double arithmetic = 2 * request.expected_m * weight_megabytes / kTeraflops;
  const double streaming = stream / (stream + arithmetic),
               brief = kBriefMicroseconds / (kBriefMicroseconds + stream + arithmetic);
  const double spare_sms = 1 - ctas / sms, rereads = 1 - 1 / cover.units;
  // A large quantizer's CTAs leave the SMs one by one, and half-SM CTAs then pile up on the first to be free.
  const double quantizer_size = quantizer_first ? std::min(rows * shape.k / kValuesThatFillTheSms, 1.0) : 0;
  const int swept_stages = plan.stages - variant.gated(), swept_weights = kVariants[swept].weights;
  const double weights_in_flight = ctas * swept_stages * swept_weights * kBlockK / kMegabyte;
  const bool routed = shape.routing != Routing::kDense;
  const std::array<double, kTraits> traits = {
      double(half_sm),
      double(plan.splits > 1),
      double(plan.cluster_rows > 1),
      double(plan.cluster_columns > 1),
      spare_sms,
      half_sm * spare_sms,
      double(half_sm && plan.cluster_size() > 1),
      rereads,
      1 - 1 / whole_waves,
      3.0 / swept_stages,
      half_sm * quantizer_size,
      (plan.cluster_size() == 1) * quantizer_size * rereads,
      !half_sm * std::max(1 - (sms - ctas) / 8, 0.0),  // the last CTA then starts late
      1 / (1 + weights_in_flight / 4),
      1 - exact_waves / whole_waves,
      plan.splits / double{kMaxCluster},
      double(half_sm && quantizer_first),
      double(quantizes_few),
      half_sm * double(quantizes_few),
      double(variant.math_groups > 1),
      kSlabRows / double(kSlabRows + swept_weights),
      variant.tokens * variant.weights / kLargestTile * std::min(4.0 / shape.k_blocks(), 1.0),
      double(routed && plan.cluster_size() > 1),
      routed * std::pow(exact_waves / whole_waves, 8) / whole_waves,  // a few more tiles would add a wave
  };
  const double factor = correction(
      traits,
      {streaming * brief, streaming * (1 - brief), (1 - streaming) * brief, (1 - streaming) * (1 - brief)},
      c);
  const double product = (start + total) * factor;
  return plan.quantizer_sms > 0 ? beside_token_stream(product, units, shape, plan, capacity, c)
                                : quantizer + product;
}

}  // namespace fp8blk::sm90
