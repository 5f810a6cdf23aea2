// The activations' arithmetic. Every kernel uses this one, so that all give the same bits.
#pragma once

#include "quantize/activation.h"

namespace fp8blk {

constexpr float kMinusLog2E = -1.44269504f;

// 1 / (1 + 2^exponent). The flushing forms need no range fix-ups, and lose nothing that a code could hold.
__device__ __forceinline__ float logistic(float exponent) {
  float decay, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(decay) : "f"(exponent));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + decay));
  return result;
}

__device__ __forceinline__ float plain_swiglu(float gate, float up) {
  return gate * logistic(gate * kMinusLog2E) * up;
}

// `clamped`, unless `value` was not finite: a clamp must not hide that.
__device__ __forceinline__ float unless_faulty(float value, float clamped) {
  return __fmaf_rn(value, 0.0f, clamped);
}

// Leaves the results in `gate`. An activation without a gate has its inputs there, and does not read `up`.
template <int kCount>
__device__ __forceinline__ void activate(float (&gate)[kCount], const float (&up)[kCount],
                                         const Activation& activation) {
  const auto for_each = [&](auto f) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) gate[i] = f(gate[i], up[i]);
  };
  if (activation.kind == Activation::Kind::kSilu) {
    // Adding -0 changes no bit, so the plain form is a case of this one.
    const float limit = activation.limit, rate = activation.alpha * kMinusLog2E,
                beta = activation.beta == 0 ? -0.0f : activation.beta;
    for_each([&](float g, float u) {
      g = unless_faulty(g, fminf(g, limit)), u = unless_faulty(u, fminf(fmaxf(u, -limit), limit));
      return g * logistic(g * rate) * __fadd_rn(u, beta);
    });
  } else if (activation.kind == Activation::Kind::kGelu) {
    for_each([](float g, float u) { return 0.5f * g * __fadd_rn(1, erff(g * 0.70710678f)) * u; });
  } else if (activation.kind == Activation::Kind::kGeluTanh) {
    constexpr float kLinear = 1.59576912f * kMinusLog2E, kCubic = 0.044715f * kLinear;
    for_each([](float g, float u) { return g * logistic(g * __fmaf_rn(g * g, kCubic, kLinear)) * u; });
  } else {
    for_each([](float g, float) {
      g = unless_faulty(g, fmaxf(g, 0));
      return g * g;
    });
  }
}

}  // namespace fp8blk
