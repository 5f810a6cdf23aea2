// The choice of a variant of the sm90 kernel for MXFP8, and of how to launch it. Plain C++.
#pragma once

#include "gemm/plan.h"
#include "gemm/widened_stream.h"

namespace fp8blk::sm90::widened {

struct Plan {
  int variant = 0;
  int splits = 1;                             // CTAs of a cluster that share a tile's K
  int cluster_rows = 1, cluster_columns = 1;  // or two CTAs that share weights, or tokens
  int band = 1;
  int stages = 2;
  int clusters = 1;
  int prefetch_blocks = 0;      // K blocks of weights that a CTA pulls into L2 while the previous kernel runs
  bool stream_weights = false;  // each weight is read once: L2 should drop it first
  bool streams = false;         // the kernel widens most tokens itself (widened_stream.h)

  constexpr int cluster_size() const { return splits * cluster_rows * cluster_columns; }
  constexpr SharedLayout layout() const { return shared_layout(kVariants[variant], stages, splits); }
  constexpr TileGrid grid() const {
    return {kVariants[variant].tokens(), kVariants[variant].weights(), cluster_rows, cluster_columns, band};
  }
  TokenStream token_stream(const GemmShape& shape) const {
    const int across = ceil_div(shape.n, kVariants[variant].weights() * cluster_columns);
    const int down = round_up(ceil_div(clusters, across), band);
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

// Every plan that computes the request correctly and is worth a look.
std::vector<Plan> candidate_plans(const Request& request, const Capacity& capacity);

double estimate_microseconds(const Request& request, const Plan& plan);

Plan choose_plan(const Request& request, const Capacity& capacity);

std::string describe(const Plan& plan);

}  // namespace fp8blk::sm90::widened
