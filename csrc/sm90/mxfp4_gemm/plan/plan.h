// Chooses the MXFP4 kernel's variant, tile and split of K. Only the split changes the result's bits. Plain
// C++.
#pragma once

#include <cmath>

#include "sm90/mxfp4_gemm/plan/variants.h"

namespace fp8blk::sm90::mxfp4 {

struct Request {
  GemmShape shape;  // its block_k is the tokens' group
  int expected_batches, expected_m;
  bool batch_invariant;
  int sms;
  Capacity capacity;

  // How many clusters of this size run at once on those SMs.
  constexpr int clusters(int size) const { return least(capacity.clusters[size], sms / size); }
};

struct Plan {
  int variant;
  int tile_rows;  // tokens
  int splits;
  int ctas;
  int64_t split_tiles;  // at most how many tiles there are, if K is split
  double microseconds = INFINITY;

  // The fp32 sums that one part of a split tile hands over, and that all do.
  constexpr int sums_in_part() const { return width_for(tile_rows) * kVariants[variant].weights(); }
  constexpr int64_t exchanged_sums() const { return split_tiles * (splits - 1) * sums_in_part(); }
};

Plan plan_product(const Request& request);

struct ExpertsRequest {
  int tokens, top_k, experts;
  int all_experts;  // that the slots choose among, of which some may be on other GPUs
  int hidden, inner;
  bool gated;
  bool batch_invariant;
  int sms, pairs;  // of SMs, which can run a cluster of two
};

constexpr int kMostUnsortedSlots = 1024;  // that one CTA sorts while the others quantize

// The two products share their variant, `tile_rows` and `ctas`.
struct ExpertsPlan {
  Plan up, down;
  int most_slot_groups, likely_slot_groups;
  bool sorts_first;   // the slots, in a launch of their own
  bool sorts_tokens;  // copies each token to the rows of its slots, so that no tile has to gather it
};

ExpertsPlan plan_experts(const ExpertsRequest& request);

}  // namespace fp8blk::sm90::mxfp4
