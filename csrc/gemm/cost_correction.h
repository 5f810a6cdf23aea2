// What the cost model's formula leaves out, such as how clusters and neighbouring kernels share the SMs. A
// network with one hidden layer learns it from the sweep, as a factor. Plain C++.
#pragma once

#include <array>

#include "gemm/workload.h"

namespace fp8blk::sm90 {

constexpr int kTraits = 42, kHiddenUnits = 32;
constexpr float kLargestExponent = 0.5;  // of the factor, so that the formula rules where nothing was swept

// Of a plan and its problem. Each is a degree between 0 and 1, however large the problem.
using Traits = std::array<float, kTraits>;

// benchmarks/tuning fits them.
struct CorrectionWeights {
  float of_trait[kTraits][kHiddenUnits];
  float of_variant[kVariantCount][kHiddenUnits];
  float of_unit[kHiddenUnits];
};

extern const CorrectionWeights kCorrectionWeights;

Traits traits_of(const PlanRequest& request, const Plan& plan, const Workload& work);

double correction(const Traits& traits, const Plan& plan);

}  // namespace fp8blk::sm90
