// How much work a plan makes of a request, and how it is dealt out to the SMs. Plain C++.
#pragma once

#include <algorithm>
#include <cmath>

#include "sm90/fp8_gemm/plan/plan.h"

namespace fp8blk::sm90::fp8 {

constexpr double kMegabyte = 1e6;

// Of the first CTA, which has the most slices of the M tail: what they add to its traffic in shared memory,
// as a share. That traffic sets the pace of the M-tail tiles.
inline double m_tail_share(const GemmShape& shape, const Plan& plan) {
  const Variant& variant = kVariants[plan.variant];
  const TileScheduler scheduler(plan.tiled(shape), plan.grid(), {});
  double tile_rows = 0, m_tail_rows = 0;  // written by TMA or read by wgmma
  const int units = std::min<int64_t>(scheduler.count_units(0, 1), 32 * plan.clusters);  // the rest are alike
  for (int unit = 0; unit < units; unit += plan.clusters) {
    const MTailSlice slice =
        plan.m_tail(shape).slice(variant.tokens, variant.weights, scheduler.locate_dense(unit, 0).row);
    tile_rows +=
        variant.tokens + variant.weights + variant.tokens / kSlabRows * (kSlabRows + variant.weights);
    if (slice.rows > 0) m_tail_rows += slice.rows + kSlabRows + kMTailRows;
  }
  return m_tail_rows / tile_rows;
}

// Counts are means over the rows that a weight may meet: an expert's are only known roughly.
struct Workload {
  double units_down = 0, units;  // a unit is a cluster's tiles
  double live_slabs;             // share of the units' slabs that hold rows
  double m_tail = 0;             // see m_tail_share
  double ctas, sms;
  double exact_waves, whole_waves;
  double rows, weight_megabytes;
  int blocks;            // of K, in a CTA's part of a tile
  bool quantizer_first;  // a kernel before the product quantizes the tokens

  Workload(const Request& request, const Plan& plan, const Capacity& capacity) {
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
    if (variant.has_m_tail()) m_tail = m_tail_share(shape, plan);
    units = request.expected_batches * units_down * plan.units_across(shape);

    const double clusters = std::min<double>(units, plan.clusters);
    ctas = clusters * plan.cluster_size(), sms = capacity.sms();
    exact_waves = units / clusters, whole_waves = std::ceil(exact_waves - 1e-9);
    rows = double(request.expected_batches) * request.expected_m;
    weight_megabytes = double(request.expected_batches) * shape.n * shape.k / kMegabyte;
    blocks = ceil_div(shape.k_blocks(), plan.splits);
    quantizer_first = request.can_quantize && !variant.quantizes() && plan.quantizer_sms == 0;
  }
};

// The variant whose fitted numbers this one takes. The sweep has no SwiGLU products, whose tile multiplies as
// the largest plain one does. An M-tail variant is a plain one that takes a few more rows along.
constexpr int swept_variant(int index) {
  VariantKey key = kVariants[index].key();
  if (key.kind == Kind::kSwiglu) key = {Kind::kWide, key.weights, key.tokens, key.buffers};
  if (key.kind == Kind::kMTail) key.kind = Kind::kWide;
  return std::ranges::find(kVariants, key, &Variant::key) - kVariants;
}

}  // namespace fp8blk::sm90::fp8
