// The choice of a kernel variant and of how to launch it. Plain C++.
#pragma once

#include "gemm/planner.h"
#include "gemm/tile_scheduler.h"
#include "sm90/fp8_gemm/plan/m_tail.h"
#include "sm90/fp8_gemm/plan/token_stream.h"
#include "sm90/fp8_gemm/plan/variants.h"

namespace fp8blk::sm90::fp8 {

constexpr int kMaxPrefetchDepth = 4;
constexpr int kLeastSwigluRows = 96;  // the one SwiGLU variant has tiles of 128

struct Plan {
  int variant = 0;
  int splits = 1;                             // CTAs of a cluster that share a tile's K
  int cluster_rows = 1, cluster_columns = 1;  // or CTAs of a cluster that share operands
  int raster_group = 1;
  int stages = 2;
  int clusters = 1;
  bool single_tile = false;     // no CTA gets a second tile
  int prefetch_blocks = 0;      // K blocks of weights that a CTA pulls into L2 while the previous kernel runs
  int prefetch_rows = 0;        // of how many of its tile's rows
  int prefetch_depth = 0;       // with how many loads in flight for each lane
  bool stream_weights = false;  // each weight is read once: L2 should drop it first
  int quantizer_sms = 0;        // unless 0, the streaming quantizer runs on these beside the first tiles
  // It makes its first pieces on all SMs, while the GEMM could not start.
  bool quantizer_starts_wide = false;
  // The quantizer warps of a kQuantizing variant take four rows of each K block, and not a block each. The
  // first is then ready sooner, and a long run of them later.
  bool quantizers_share_blocks = false;

  constexpr int cluster_size() const { return splits * cluster_rows * cluster_columns; }
  constexpr SharedLayout layout() const {
    return shared_layout(kVariants[variant], stages, splits, single_tile);
  }
  constexpr bool shares_sms() const {
    return kVariants[variant].can_share_sm() && layout().total <= kHalfSmBytes;
  }
  constexpr TileGrid grid() const {
    return {kVariants[variant].tokens, kVariants[variant].weights, cluster_rows, cluster_columns,
            raster_group};
  }
  constexpr int units_across(const GemmShape& shape) const {
    return ceil_div(shape.n, kVariants[variant].weights * cluster_columns);
  }
  constexpr MTail m_tail(const GemmShape& shape) const {
    const int unit_rows = kVariants[variant].tokens * cluster_rows;
    return {kVariants[variant].has_m_tail() ? shape.m - shape.m % unit_rows : shape.m, shape.m};
  }
  // What is cut into tiles.
  constexpr GemmShape tiled(GemmShape shape) const {
    shape.m = m_tail(shape).begin;
    return shape;
  }
  // Its rasterization groups are as many of the GEMM's as the first wave of tiles reaches.
  TokenStream token_stream(const GemmShape& shape) const {
    const int units_down = round_up(ceil_div(clusters, units_across(shape)), raster_group);
    return {shape, units_down * cluster_rows * kVariants[variant].tokens};
  }
};

struct Request {
  GemmShape shape;
  int expected_batches = 1;   // weights that are likely to meet any rows
  int expected_m = 0;         // and how many each
  bool can_quantize = false;  // the tokens are not quantized yet, and the kernel can read them
  bool batch_invariant = false;
  int num_sms = 0;              // 0 is all
  bool scale_is_given = false;  // the tokens that are yet to be quantized all have one static scale

  bool operator==(const Request&) const = default;
};

struct Policy {
  using Request = fp8::Request;
  using Plan = fp8::Plan;
  static constexpr const auto& kVariants = fp8::kVariants;

  static Clusterings clusterings(const Variant& variant, const Request& request);
  static void add_plans(std::vector<Plan>& plans, Plan plan, const Request& request,
                        const Capacity& capacity);
  static void prune(std::vector<Plan>& plans, const Request& request, const Capacity& capacity);
  static double estimate(const Request& request, const Plan& plan, const Capacity& capacity);
  static int shared_split(Request request, const Capacity& capacity);
  static std::string describe_variant(const Plan& plan);
};

using Planner = fp8blk::Planner<Policy>;

// Whether a dense, SwiGLU request is faster than its plain form and a quantizer after it, and has their bits.
bool gains_from_swiglu(Request request, const Plan& swiglu, const Plan& plain, const Capacity& capacity);

}  // namespace fp8blk::sm90::fp8
