// How to launch the MXFP4 kernel for many rows. Plain C++.
#pragma once

#include "sm90/mxfp4_gemm/plan/plan.h"

namespace fp8blk::sm90::mxfp4::prefill {

constexpr int kTokens = 256, kWeights = 128;  // of a CTA's tile
constexpr int kHalfRows = kWeights / 2;

struct Plan {
  int tile_rows = kTokens;  // of a dense product
  int pairs = 0;            // of CTAs
  double microseconds = INFINITY;
  // The whole weight is upconverted for the FP8 kernel, which leaves to this one only what that would round.
  bool takes_fp8_kernel = false;
};

// Takes for ever if the kernel does not serve the request.
Plan plan_product(const Request& request);

}  // namespace fp8blk::sm90::mxfp4::prefill
