// What the cost model's formula leaves out, such as how clusters and neighbouring kernels share the SMs. A
// network with one hidden layer learns it from the sweep, as a factor. Plain C++.
#pragma once

#include <array>

#include "sm90/fp8_gemm/plan/workload.h"

namespace fp8blk::sm90::fp8 {

constexpr int kFeatures = 42, kHiddenUnits = 32;
constexpr float kLargestExponent = 0.5;  // of the factor, so that the formula rules where nothing was swept

// Of a plan and its problem. Each is a degree between 0 and 1, however large the problem.
using Features = std::array<float, kFeatures>;
using HiddenUnits = std::array<float, kHiddenUnits>;

// benchmarks/tuning fits them.
struct CorrectionWeights {
  float of_feature[kFeatures][kHiddenUnits];
  std::array<HiddenUnits, kVariantCount> of_variant;
  float of_unit[kHiddenUnits];
};

extern const CorrectionWeights kCorrectionWeights;

Features features_of(const Request& request, const Plan& plan, const Workload& work);

double correction(const Features& features, const Plan& plan);

}  // namespace fp8blk::sm90::fp8
