// How much work a plan makes of a request, and how it is dealt out to the SMs. Plain C++.
#pragma once

#include <algorithm>
#include <cmath>

#include "gemm/plan.h"

namespace fp8blk::sm90 {

constexpr double kMegabyte = 1e6;

// Of the first CTA, which has the most pieces of the rim: what they add to its traffic in shared memory, as a
// share. That traffic sets the pace of the rimmed tiles.
inline double rim_share(const GemmShape& shape, const Plan& plan) {
  const Variant& variant = kVariants[plan.variant];
  const TileScheduler scheduler(plan.tiled(shape), plan.grid(), {});
  double tile_rows = 0, rim_rows = 0;  // written by TMA or read by wgmma
  const int units = std::min<int64_t>(scheduler.count_units(0, 1), 32 * plan.clusters);  // the rest are alike
  for (int unit = 0; unit < units; unit += plan.clusters) {
    const RimPiece piece =
        plan.rim(shape).piece(variant.tokens, variant.weights, scheduler.locate_dense(unit, 0).row);
    tile_rows +=
        variant.tokens + variant.weights + variant.tokens / kSlabRows * (kSlabRows + variant.weights);
    if (piece.rows > 0) rim_rows += piece.rows + kSlabRows + kRimRows;
  }
  return rim_rows / tile_rows;
}

// Counts are means over the rows that a weight may meet: an expert's are only known roughly.
struct Workload {
  double units_down = 0, units;  // a unit is a cluster's tiles
  double live_slabs;             // share of the units' slabs that hold rows
  double rim = 0;                // see rim_share
  double ctas, sms;
  double exact_waves, whole_waves;
  double rows, weight_megabytes;
  int blocks;            // of K, in a CTA's part of a tile
  bool quantizer_first;  // a kernel before the product quantizes the tokens

  Workload(const PlanRequest& request, const Plan& plan, const Capacity& capacity) {
    const GemmShape& shape = request.shape;
    const Variant& variant = kVariants[plan.variant];
    const int unit_rows = variant.tokens * plan.cluster_rows;
    const int samples = shape.routing == Routing::kDense ? 1 : 8;
    double slabs = 0;
    for (int i = 0; i < samples; ++i) {
      const double met =
          std::min(request.expected_m * (0.5 + (i + 0.5) / samples), double(plan.tiled(shape).m));
      units_down += std::ceil(met / unit_rows) / samples;
      slabs += std::ceil(met / kSlabRows) / samples;
    }
    live_slabs = std::min(slabs * kSlabRows / (units_down * unit_rows), 1.0);
    if (variant.rimmed()) rim = rim_share(shape, plan);
    units = request.expected_batches * units_down * plan.units_across(shape);

    const double clusters = std::min<double>(units, plan.clusters);
    ctas = clusters * plan.cluster_size(), sms = capacity.clusters[1];
    exact_waves = units / clusters, whole_waves = std::ceil(exact_waves - 1e-9);
    rows = double(request.expected_batches) * request.expected_m;
    weight_megabytes = double(request.expected_batches) * shape.n * shape.k / kMegabyte;
    blocks = ceil_div(shape.k_blocks(), plan.splits);
    quantizer_first = request.can_quantize && !variant.quantizes() && plan.quantizer_sms == 0;
  }
};

// The sweep has no gated products. Their variant multiplies as this one does, and takes its constants.
constexpr int kLikeGated = 27;
static_assert(kVariants[kLikeGated].tokens * kVariants[kLikeGated].weights == 128 * 256);

// A rimmed variant takes those of the first wide one with its tile and buffers.
constexpr int swept_variant(const Plan& plan) {
  const Variant& own = kVariants[plan.variant];
  if (!own.rimmed()) return own.gated() ? kLikeGated : plan.variant;
  const auto is_twin = [&](const Variant& other) {
    return other.kind == Kind::kWide && other.tokens == own.tokens && other.weights == own.weights &&
           other.buffers == own.buffers;
  };
  return std::ranges::find_if(kVariants, is_twin) - kVariants;
}

}  // namespace fp8blk::sm90
