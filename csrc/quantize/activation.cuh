// The activation of a SwiGLU layer. Every kernel uses this one, so that all give the same bits.
#pragma once

#include "quantize/quantize.h"

namespace fp8blk {

template <Activation kActivation>
__device__ __forceinline__ float activate(float gate) {
  if constexpr (kActivation == Activation::kGelu) return 0.5f * gate * (1 + erff(gate * 0.70710678f));
  float decay, sigmoid;  // the flushing forms need no range fix-ups, and lose nothing that a code could hold
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(decay) : "f"(gate * -1.44269504f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + decay));
  return gate * sigmoid;
}

}  // namespace fp8blk
