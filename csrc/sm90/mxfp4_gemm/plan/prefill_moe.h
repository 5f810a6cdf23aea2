// How to launch the kernel for MXFP4 experts with many rows. Plain C++.
#pragma once

#include <optional>

#include "sm90/mxfp4_gemm/plan/plan.h"

namespace fp8blk::sm90::mxfp4::prefill_moe {

constexpr int kWeights = 128;     // of a CTA's tile
constexpr int kRowMultiple = 16;  // of a tile's first row, and of its width

// Registers bound these. 272 leaves room for an expert whose rows just exceed a multiple of 256.
FP8BLK_HOST_DEVICE constexpr int most_tile_rows(bool gathers) { return gathers ? 128 : 272; }

struct Plan {
  int tile_rows;  // at most; fewer leave room for more stages
  int pairs;      // of CTAs
  bool gathers;   // the tokens, instead of having each copied to the rows of its slots
};

// Nothing if the general kernel is to take the layer.
std::optional<Plan> plan_experts(const ExpertsRequest& request);

}  // namespace fp8blk::sm90::mxfp4::prefill_moe
