// The quantizer's arithmetic for bf16 and fp16 values under the default eps, in about half the instructions.
// Its quotients are not always correctly rounded, but its scales and codes are those of encode.cuh for every
// value beside every largest magnitude, all of which tests/kernels/test_short_encoder.py tries.
#pragma once

#include "gemm/params.h"
#include "quantize/encode.cuh"

namespace fp8blk {

// Of each half of the two words; the signs mean nothing. Keeps a NaN.
template <Element kElement>
__device__ __forceinline__ uint32_t larger_magnitudes(uint32_t a, uint32_t b) {
  if constexpr (kElement == Element::kBFloat16) {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

template <Element kElement>
__device__ __forceinline__ uint32_t largest_magnitudes(const RawStrip<kElement>& raw) {
  constexpr auto larger = larger_magnitudes<kElement>;
  const uint32_t* w = raw.words;
  return larger(larger(larger(w[0], w[1]), larger(w[2], w[3])),
                larger(larger(w[4], w[5]), larger(w[6], w[7])));
}

// Divides by multiplying with a reciprocal that is held in two floats.
template <Element kElement>
class ShortEncoder {
 public:
  __device__ __forceinline__ ShortEncoder(uint32_t magnitudes, ScaleFormat format) {
    const float amax =
        bits_to_float(larger_magnitudes<kElement>(magnitudes, magnitudes >> 16) & 0x7FFF, kElement);
    scale = scale_for</*kTinyScales=*/false>(amax, kDefaultEps, format);
    // Two steps down from an estimate that is within one, so that `low_` is positive and -0 stays -0.
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(high_) : "f"(scale));
    high_ = __uint_as_float(__float_as_uint(high_) - 2);
    low_ = __fmul_rn(__fmaf_rn(-scale, high_, 1), high_);
  }

  __device__ __forceinline__ uint4 encode(const RawStrip<kElement>& raw) const {
    Strip values;
    raw.to_floats(values);
#pragma unroll
    for (float& value : values) value = __fmaf_rn(value, high_, __fmul_rn(value, low_));
    return round_to_codes(values);
  }

  float scale;

 private:
  float high_, low_;
};

// Quantizes groups of kGroup values, which each lie in neighbouring lanes. The whole warp must call.
template <Element kElement, int kGroup = kBlockK>
__device__ __forceinline__ QuantizedStrip quantize_short_strip(const RawStrip<kElement>& raw,
                                                               ScaleFormat format) {
  uint32_t magnitudes = largest_magnitudes(raw);
#pragma unroll
  for (int distance = 1; distance < kGroup / kStrip; distance *= 2)
    magnitudes = larger_magnitudes<kElement>(magnitudes, __shfl_xor_sync(~0u, magnitudes, distance));
  const ShortEncoder<kElement> encoder(magnitudes, format);
  return {encoder.encode(raw), encoder.scale};
}

}  // namespace fp8blk
