// The quantizer's arithmetic, which gives the bytes of the CPU reference.
#pragma once

#include <cuda_fp8.h>

#include <cfloat>

#include "quantize/strip.cuh"

namespace fp8blk {

constexpr float kLargestCode = 448.0f;
constexpr uint8_t kNanCode = 0x7F;

// Unlike fmaxf, keeps a NaN.
__device__ __forceinline__ float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// The largest of `value` over each run of `lanes` lanes, a power of two. The whole warp must call.
__device__ __forceinline__ float max_over_lanes(float value, int lanes) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    if (distance < lanes) value = max_or_nan(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}

__device__ __forceinline__ float round_up_to_power_of_two(float scale) {
  const uint32_t bits = __float_as_uint(scale);
  return __uint_as_float(bits <= kLeastScaleBits ? kLeastScaleBits : (bits + 0x7FFFFF) & 0x7F800000);
}

// Correctly rounded from 2^-50 up, with no branch: a seventh is never close to a tie.
__device__ __forceinline__ float over_largest_code(float value) {
  constexpr float kHigh = 1 / kLargestCode, kLow = 1 / double{kLargestCode} - kHigh;
  return __fmaf_rn(value, kHigh, __fmul_rn(value, kLow));
}

// What __frcp_rn does between 2^-126 and 2^124, without its branch for other values.
__device__ __forceinline__ float reciprocal_of(float scale) {
  float estimate;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(scale));
  return __fmaf_rn(estimate, -__fmaf_rn(scale, estimate, -1), estimate);
}

// An eps of 2^-50 or more rules out tiny scales.
template <bool kTinyScales = true>
__device__ __forceinline__ float scale_for(float amax, float eps, ScaleFormat format) {
  const float floored = fmaxf(amax, eps);
  float scale = kTinyScales ? fmaxf(__fdiv_rn(floored, kLargestCode), __uint_as_float(kLeastScaleBits))
                            : over_largest_code(floored);
  if (format != ScaleFormat::kFloat32) scale = round_up_to_power_of_two(scale);
  return amax <= FLT_MAX ? scale : __uint_as_float(kNanBits);
}

__device__ __forceinline__ uint32_t encode_pair(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

__device__ __forceinline__ uint4 round_to_codes(const Strip& values) {
  const auto word = [&](int i) {
    // Joined as halves, the second conversion does the joining.
    uint32_t codes;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; "
        "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
        : "=r"(codes)
        : "f"(values[i]), "f"(values[i + 1]), "f"(values[i + 2]), "f"(values[i + 3]));
    return codes;
  };
  return {word(0), word(4), word(8), word(12)};
}

// The codes of values / scale, for a scale that came from scale_for(). Overwrites `values`.
template <bool kTinyScales>
__device__ __forceinline__ uint4 encode_strip(Strip& values, float scale) {
  // The remainders below must not underflow.
  if (kTinyScales && __builtin_expect(scale < 0x1p-60f, 0)) {
    scale *= 0x1p64f;
#pragma unroll
    for (float& value : values) value *= 0x1p64f;
  }
  // One correction by the remainder gives the correctly rounded quotient, with one reciprocal for the
  // strip. The signs are placed so that -0 stays -0.
  const float reciprocal = reciprocal_of(scale);
#pragma unroll
  for (float& value : values) {
    const float estimate = __fmul_rn(value, reciprocal);
    value = __fmaf_rn(-__fmaf_rn(estimate, scale, -value), reciprocal, estimate);
  }
  return round_to_codes(values);
}

// A scale that the caller gave may be anything.
__device__ __forceinline__ bool is_ordinary(float scale) { return scale >= 0x1p-60f && scale <= 0x1p60f; }

// The codes of values / scale, for an ordinary scale. Overwrites `values`.
__device__ __forceinline__ uint4 encode_saturating(Strip& values, float scale) {
  // The quotients must not overflow. Adding 0 times the value makes Inf a NaN, and keeps a NaN.
  const float limit = 512 * scale;
#pragma unroll
  for (float& value : values) value = __fmaf_rn(value, 0.0f, fminf(fmaxf(value, -limit), limit));
  return encode_strip</*kTinyScales=*/false>(values, scale);
}

// For any scale, and slow.
__device__ __forceinline__ uint8_t encode(float value, float scale) {
  return fabsf(value) <= FLT_MAX ? encode_pair(__fdiv_rn(value, scale), 0) : kNanCode;
}

__device__ __forceinline__ uint4 encode_by_dividing(const Strip& values, float scale) {
  uint32_t words[kStrip / 4] = {};
#pragma unroll
  for (int i = 0; i < kStrip; ++i) words[i / 4] |= uint32_t{encode(values[i], scale)} << i % 4 * 8;
  return {words[0], words[1], words[2], words[3]};
}

struct QuantizedStrip {
  uint4 codes;
  float scale;
};

// Quantizes groups that each lie in `lanes` neighbouring lanes. The whole warp must call.
template <bool kTinyScales = true>
__device__ __forceinline__ QuantizedStrip quantize_strip(Strip& values, int lanes, float eps,
                                                         ScaleFormat format) {
  float even = 0, odd = 0;
#pragma unroll
  for (int i = 0; i < kStrip; i += 2) {
    even = max_or_nan(even, fabsf(values[i]));
    odd = max_or_nan(odd, fabsf(values[i + 1]));
  }
  const float scale = scale_for<kTinyScales>(max_over_lanes(max_or_nan(even, odd), lanes), eps, format);
  return {encode_strip<kTinyScales>(values, scale), scale};
}

}  // namespace fp8blk
