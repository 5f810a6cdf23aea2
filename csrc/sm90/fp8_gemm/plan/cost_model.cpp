// A kernel is a chain of K blocks on its busiest SM, running beside a stream of bytes from DRAM. Its time is
// a soft maximum of the two, and a block's is a soft maximum of what can hold a block up.
#include "sm90/fp8_gemm/plan/cost_model.h"

#include <algorithm>
#include <cmath>

#include "sm90/fp8_gemm/plan/cost_correction.h"

namespace fp8blk::sm90::fp8 {
namespace {

constexpr double kStreamedAtOnce = kStreamingWarps * kPieceRows * kBlockK / kMegabyte,
                 kStreamedEachMicrosecond = 0.025;  // by an SM
constexpr double kSwigluEpilogue = 1.5;             // longer than a plain one

double soft_maximum(std::initializer_list<double> values, double sharpness) {
  const double largest = std::max(values);
  double sum = 0;
  for (const double value : values) sum += std::pow(value / largest, sharpness);
  return largest * std::pow(sum, 1 / sharpness);
}

bool overlaps_next_kernel(const Plan& plan, const Workload& work) {
  return plan.shares_sms() || 2 * work.ctas <= work.sms;
}

double block_microseconds(const GemmShape& shape, const Plan& plan, const Workload& work,
                          const CostConstants& c) {
  const Variant& variant = kVariants[plan.variant];
  const bool quantizes_few = variant.kind == Kind::kQuantizing;
  const int token_rows = std::min(variant.tokens, shape.m);
  const double tokens = token_rows * (quantizes_few ? 2 : 1) * kBlockK / kMegabyte;
  const double weights = variant.weights * kBlockK / kMegabyte;
  const double multiply = c.block[swept_variant(plan.variant)] *
                          (1 - (variant.swap_ab() ? 0 : c.dead_slab_saving * (1 - work.live_slabs)));
  const double quantize =
      plan.quantizers_share_blocks ? c.quantize_shared : c.quantize_pass * ceil_div(token_rows, 4);
  const double prefetched = shape.routing == Routing::kDense && overlaps_next_kernel(plan, work)
                                ? std::min(kPrefetchBytes / kMegabyte / work.weight_megabytes, 1.0)
                                : 0;
  const double latency =
      std::lerp(c.dram_latency, c.l2_latency, plan.stream_weights ? prefetched : 1 - 1 / work.units_down) +
      (plan.cluster_rows * plan.cluster_columns > 1 ? c.multicast_latency : 0);
  return soft_maximum({multiply, quantizes_few * quantize, (tokens + weights) / c.sm_rate,
                       work.ctas * (tokens / plan.cluster_columns + weights / plan.cluster_rows) / c.l2_rate,
                       latency / (plan.stages - 1)},
                      c.block_sharpness);
}

double chain_microseconds(const GemmShape& shape, const Plan& plan, const Workload& work,
                          const CostConstants& c) {
  const Variant& variant = kVariants[plan.variant];
  const double tile = work.blocks * block_microseconds(shape, plan, work, c) * (1 + c.m_tail * work.m_tail) +
                      c.tile[swept_variant(plan.variant)] + variant.swiglu() * kSwigluEpilogue;
  const double busy = work.exact_waves / work.whole_waves * work.ctas / work.sms;
  const double tiles = work.whole_waves * tile * (1 - c.power_share * (1 - busy));
  if (plan.splits == 1) return tiles;
  const double sums = std::min(variant.tokens, shape.m) * variant.weights * 4 / kMegabyte;
  return tiles + c.split + c.split_per_megabyte * sums * (1 - 1.0 / plan.splits);
}

// The product ends no sooner than its CTAs that wait for the quantizer's SMs, nor than its last tokens allow.
double beside_token_stream(double product, const GemmShape& shape, const Plan& plan, const Workload& work,
                           const CostConstants& c) {
  const double all = double(shape.m) * shape.k / kMegabyte;
  const double wide = plan.quantizer_starts_wide ? std::min(all, work.sms * kStreamedAtOnce) : 0;
  const double values = all - wide;
  const double quantizer = values / (kStreamedEachMicrosecond * plan.quantizer_sms);
  const double wave = product / work.whole_waves;
  const int prompt_clusters = (work.sms - plan.quantizer_sms) / plan.cluster_size();
  const double late_waves =
      prompt_clusters >= plan.clusters ? 0 : std::ceil((work.units - prompt_clusters) / plan.clusters);
  const double first_group = std::min(plan.token_stream(shape).raster_rows() / double(shape.m), 1.0);
  const double tokens_allow =
      std::max(quantizer + late_waves * wave, quantizer * first_group + product - wave);
  return c.streaming_start + wide / c.wide_start_rate +
         std::max(product + c.streaming_drag * values, tokens_allow + c.streaming_lag);
}

// The sweeps had light units among the full ones (tile_queue.cuh). With them apart, large experts with two or
// three tiles of rows measure fastest on this plan.
double light_units_factor(const Request& request, const Plan& plan) {
  const GemmShape& shape = request.shape;
  const bool is_measured = shape.routing != Routing::kDense && shape.n >= 1536 && shape.k >= 768 &&
                           request.expected_m > 192 && request.expected_m <= 320;
  const bool gains =
      kVariants[plan.variant].key() == VariantKey{Kind::kWide, 128, 192, 1} && plan.cluster_size() == 1;
  return is_measured && gains ? 0.9 : 1;
}

}  // namespace

double quantizer_microseconds(double values, const CostConstants& c) {
  return c.quantizer_launch + values / kMegabyte / c.quantizer_rate;
}

double formula_microseconds(const GemmShape& shape, const Plan& plan, const Workload& work,
                            const CostConstants& c) {
  const bool overlaps = overlaps_next_kernel(plan, work);
  const double stream =
      (work.weight_megabytes + work.rows * (shape.k + 2 * c.write_weight * shape.n) / kMegabyte) /
      c.dram_rate;
  const double product = soft_maximum(
      {c.chain_start[overlaps] + chain_microseconds(shape, plan, work, c), c.stream_start[overlaps] + stream},
      c.total_sharpness);
  if (plan.quantizer_sms > 0) return beside_token_stream(product, shape, plan, work, c);
  return product + work.quantizer_first * quantizer_microseconds(work.rows * shape.k, c);
}

double Policy::estimate(const Request& request, const Plan& plan, const Capacity& capacity) {
  const Workload work(request, plan, capacity);
  return formula_microseconds(request.shape, plan, work, kCostConstants) *
         correction(features_of(request, plan, work), plan) * light_units_factor(request, plan);
}

}  // namespace fp8blk::sm90::fp8
