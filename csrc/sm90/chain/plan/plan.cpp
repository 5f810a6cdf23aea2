#include "sm90/chain/plan/plan.h"

#include <utility>

namespace fp8blk::sm90::chain {
namespace {

// Values are quantized before a norm's factor is applied, under a floor that a larger factor would expose.
constexpr float kLeastNormEps = 1e-12f;
// With fewer for each CTA there is too little to stream between the steps, and separate kernels are faster.
constexpr int kLeastUnits = 13;

}  // namespace

Plan plan_chain(const Params& params, int sms) {
  if (params.tokens > kTokens || params.norm_eps < kLeastNormEps) return {};
  Plan plan{};
  int most_tiles = 0;
  for (int i = 0; i < kSteps; ++i) {
    const Product& product = params.products[i];
    Step& step = plan.steps[i];
    const int tiles = product.n / kTileRows;
    const int64_t units = int64_t{tiles} * (product.k / kUnitK), share = ceil_div(units, sms);
    if (product.n % kTileRows || product.k % kUnitK || units == 0 || plan.units + share > kMaxUnits)
      return {};
    step.depth = product.k / kUnitK, step.units = units;
    step.is_gated = product.is_gated, step.groups = product.is_gated ? tiles / 2 : tiles;
    step.share = share, step.first_unit = plan.units;
    step.by_depth = Divisor(step.depth), step.by_share = Divisor(step.share);
    plan.units += share, plan.ctas = greatest<int>(plan.ctas, ceil_div(units, share));
    most_tiles = greatest(most_tiles, tiles);
  }

  if (plan.units < kLeastUnits) return {};

  // kMaxUnits keeps these small. Each starts a cache line.
  const auto reserve = [&](int bytes) {
    return std::exchange(plan.bytes, plan.bytes + round_up(bytes, 128));
  };
  for (Step& step : plan.steps) step.ready = reserve(4), step.arrivals = reserve(4 * step.groups);
  plan.counter_bytes = plan.bytes;
  for (Step& step : plan.steps) {
    step.input = reserve(step.depth * sizeof(TokenUnit));
    step.squares = reserve(kTokens * step.depth * kUnitBlocks * 4);
  }
  plan.sums = reserve((plan.ctas + most_tiles) * kTokens * kTileRows * 4);
  return plan;
}

}  // namespace fp8blk::sm90::chain
