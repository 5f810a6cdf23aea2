// The choice of an sm100 variant. Plain C++.
#pragma once

#include <string>

#include "gemm/params.h"
#include "sm100/variants.h"

namespace fp8blk::sm100 {

struct Request {
  GemmShape shape;
  int expected_m = 0;      // rows that a weight is likely to meet
  bool exponents = false;  // both operands' scales are known to be powers of two
  bool batch_invariant = false;
  int num_sms = 0;  // 0 is all
};

struct Plan {
  Variant variant;
  int sms;             // one CTA on each
  bool share_weights;  // CTAs that run together differ in their tokens first, and not in their weights
};

inline bool scales_are_exponents(const GemmParams& params) {
  return params.w_scales.holds_exponents() &&
         (params.a_scales.holds_exponents() || params.scale_format != ScaleFormat::kFloat32);
}

// By rules that follow from the tiles' sizes. Nothing here was measured.
Plan choose_plan(const Request& request, int device_sms);

std::string describe(const Plan& plan);

}  // namespace fp8blk::sm100
