// How long a plan takes on an H100, close enough to choose among plans. Plain C++.
#pragma once

#include <array>

#include "sm90/fp8_gemm/plan/workload.h"

namespace fp8blk::sm90::fp8 {

// Times are in microseconds and rates in megabytes a microsecond. benchmarks/tuning fits them all.
struct CostConstants {
  std::array<double, kVariantCount> block;  // for a K block, when operands are never late
  std::array<double, kVariantCount> tile;   // added for each tile
  double dead_slab_saving;                  // share of `block` saved by a slab with no rows
  double m_tail;           // share of `block` that an M tail adds, over its share of the traffic
  double quantize_pass;    // for four token rows of a K block, in the variants that quantize
  double quantize_shared;  // for all its rows, if their warps share the block
  double sm_rate, l2_rate, dram_rate;
  double write_weight;              // of a byte written to DRAM against one read
  double l2_latency, dram_latency;  // what the stages have to cover
  double multicast_latency;
  double power_share;  // how far idle SMs speed up busy ones, through the power limit
  double split, split_per_megabyte;
  double quantizer_launch, quantizer_rate;  // of a quantizer that runs before the GEMM, by its values
  double streaming_start, streaming_lag, streaming_drag, wide_start_rate;  // of one that runs beside it
  // A CTA that leaves room for the next kernel's hides that one's start, and [1] applies.
  double chain_start[2], stream_start[2];
  double block_sharpness, total_sharpness;  // of the maxima over bottlenecks
};

extern const CostConstants kCostConstants;

// Of a launch that quantizes as many 16-bit values.
double quantizer_microseconds(double values, const CostConstants& constants = kCostConstants);

// Without the correction.
double formula_microseconds(const GemmShape& shape, const Plan& plan, const Workload& work,
                            const CostConstants& constants);

}  // namespace fp8blk::sm90::fp8
