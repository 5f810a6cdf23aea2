#include "sm90/fp8_gemm/plan/cost_correction.h"

namespace fp8blk::sm90::fp8 {
namespace {

// Rises from 0 towards 1, and is half way at `middle`.
double degree(double value, double middle) { return value / (value + middle); }

template <class... Values>
Features as_features(Values... values) {
  static_assert(sizeof...(values) == kFeatures);
  return {float(values)...};
}

}  // namespace

Features features_of(const Request& request, const Plan& plan, const Workload& work) {
  const GemmShape& shape = request.shape;
  const Variant& variant = kVariants[swept_variant(plan.variant)];
  // A SwiGLU tile is the swept one on its side, and has room for one more stage.
  const bool swiglu = kVariants[plan.variant].swiglu();
  const double stages = plan.stages - swiglu;
  const bool two_down = (swiglu ? plan.cluster_columns : plan.cluster_rows) > 1,
             two_across = (swiglu ? plan.cluster_rows : plan.cluster_columns) > 1;
  const double values = work.rows * shape.k / kMegabyte, results = work.rows * shape.n / kMegabyte;
  // In rough microseconds.
  const double stream = (work.weight_megabytes + values + results) / 2.8,
               arithmetic = request.expected_m * work.weight_megabytes / 700;
  const double unit_rows = kVariants[plan.variant].tokens * plan.cluster_rows;
  const double weights_in_flight = work.ctas * stages * variant.weights * kBlockK / kMegabyte;
  return as_features(
      // The problem.
      degree(stream, arithmetic), degree(stream + arithmetic, 3), degree(stream + arithmetic, 20),
      degree(request.expected_m, 8), degree(request.expected_m, 128), degree(shape.n, 2048),
      degree(work.weight_megabytes, 20), degree(results, 4), shape.routing != Routing::kDense,
      shape.block_n < kSlabRows && !shape.scales_columns(),
      // The tile.
      variant.tokens / 256.0, degree(variant.weights, 64), variant.swap_ab(), variant.math_groups > 1,
      std::min(request.expected_m / (work.units_down * unit_rows), 1.0), degree(work.blocks, 4),
      degree(work.blocks, 24), 3 / stages, std::min(stages / work.blocks, 1.0), degree(weights_in_flight, 4),
      // The clusters.
      plan.splits > 1, plan.splits / double{kMaxCluster}, std::has_single_bit(unsigned(plan.splits)),
      two_down, two_across,
      // The SMs. With few to spare, the last CTA starts late.
      plan.shares_sms(), work.ctas / work.sms, 2 * work.ctas <= work.sms,
      std::max(1 - (work.sms - work.ctas) / 8, 0.0), 1 / work.units_down, 1 / work.whole_waves,
      work.exact_waves / work.whole_waves,
      std::pow(work.exact_waves / work.whole_waves, 8) / work.whole_waves, plan.raster_group == 1,
      // The quantizer.
      work.quantizer_first, request.can_quantize * degree(values, 0.25),
      request.can_quantize * degree(values, 4), variant.kind == Kind::kQuantizing,
      plan.quantizers_share_blocks, plan.quantizer_sms > 0, plan.quantizer_sms / work.sms,
      plan.quantizer_starts_wide);
}

double correction(const Features& features, const Plan& plan) {
  const CorrectionWeights& weights = kCorrectionWeights;
  HiddenUnits units = weights.of_variant[plan.variant];
  for (int feature = 0; feature < kFeatures; ++feature) {
    for (int unit = 0; unit < kHiddenUnits; ++unit)
      units[unit] += features[feature] * weights.of_feature[feature][unit];
  }
  float sum = 0;
  for (int unit = 0; unit < kHiddenUnits; ++unit)
    sum += weights.of_unit[unit] * units[unit] / (1 + std::exp(-units[unit]));
  return std::exp(kLargestExponent * std::tanh(sum));
}

}  // namespace fp8blk::sm90::fp8
