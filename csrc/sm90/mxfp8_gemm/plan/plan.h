// The choice of a variant of the sm90 kernel for MXFP8, and of how to launch it. Plain C++.
#pragma once

#include "gemm/planner.h"
#include "gemm/tile_scheduler.h"
#include "sm90/mxfp8_gemm/plan/token_stream.h"

namespace fp8blk::sm90::mxfp8 {

struct Plan {
  int variant = 0;
  int splits = 1;                             // CTAs of a cluster that share a tile's K
  int cluster_rows = 1, cluster_columns = 1;  // or two CTAs that share weights, or tokens
  int raster_group = 1;
  int stages = 2;
  int clusters = 1;
  int prefetch_blocks = 0;      // K blocks of weights that a CTA pulls into L2 while the previous kernel runs
  bool stream_weights = false;  // each weight is read once: L2 should drop it first
  bool streams = false;         // the kernel upconverts most tokens itself (token_stream.h)

  constexpr int cluster_size() const { return splits * cluster_rows * cluster_columns; }
  constexpr SharedLayout layout() const { return shared_layout(kVariants[variant], stages, splits); }
  constexpr TileGrid grid() const {
    return {kVariants[variant].tokens(), kVariants[variant].weights(), cluster_rows, cluster_columns,
            raster_group};
  }
  TokenStream token_stream(const GemmShape& shape) const {
    const int across = ceil_div(shape.n, kVariants[variant].weights() * cluster_columns);
    const int down = round_up(ceil_div(clusters, across), raster_group);
    return {shape, down * cluster_rows * kVariants[variant].tokens()};
  }
};

struct Request {
  GemmShape shape;
  bool can_quantize = false;
  bool batch_invariant = false;
  int num_sms = 0;  // 0 is all

  bool operator==(const Request&) const = default;
};

// Whether this is a dense product in groups of 32 whose scales are sure to be powers of two. If `a` holds
// floats, `scale_format` says how they are to be quantized.
bool serves(const GemmParams& params);

// Whether the variants that quantize can read these tokens.
bool can_quantize(const GemmParams& params);

struct Policy {
  using Request = mxfp8::Request;
  using Plan = mxfp8::Plan;
  static constexpr const auto& kVariants = mxfp8::kVariants;

  static Clusterings clusterings(const Variant& variant, const Request& request);
  static void add_plans(std::vector<Plan>& plans, Plan plan, const Request& request,
                        const Capacity& capacity);
  static void prune(std::vector<Plan>&, const Request&, const Capacity&) {}
  static double estimate(const Request& request, const Plan& plan, const Capacity& capacity);
  static int shared_split(Request request, const Capacity& capacity);
  static std::string describe_variant(const Plan& plan);
};

using Planner = fp8blk::Planner<Policy>;

}  // namespace fp8blk::sm90::mxfp8
