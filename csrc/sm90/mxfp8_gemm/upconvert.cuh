// Turning codes and scales into bf16. An upconverted value is either exact or not finite; see recompute.cuh.
#pragma once

#include "quantize/strip_grid.cuh"
#include "sm90/mxfp8_gemm/plan/variants.h"

namespace fp8blk::sm90::mxfp8 {

// Weights are upconverted times 2^3, so that the least code times the least scale is the least bf16.
constexpr int kWeightShift = 3;
// Tokens with a scale from 2^105 up become NaN: quantize_and_upconvert() would overflow on some of them.
constexpr uint32_t kHugeExponent = 127 + 105;
constexpr uint32_t kBothHalves = 0x00010001;

__device__ __forceinline__ __nv_bfloat162 as_pair(uint32_t bits) {
  return reinterpret_cast<const __nv_bfloat162&>(bits);
}

// The two codes in a word's low half, or in its high one.
__device__ __forceinline__ float2 decode_pair(uint32_t codes, int half) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(codes));
  return __half22float2(__nv_cvt_fp8x2_to_halfraw2(halves[half], __NV_E4M3));
}

// Two floats cut to bf16, the first in the low half.
__device__ __forceinline__ uint32_t high_halves(float low, float high) {
  return __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
}

// What a weight's codes are multiplied by: two of the four scales in a word.
__device__ __forceinline__ __nv_bfloat162 weight_factors(uint32_t scales, int half) {
  const uint32_t exponents = __byte_perm(scales, 0, half ? 0x4342 : 0x4140);
  const uint32_t bits = __vminu2(exponents + kWeightShift * kBothHalves, 255 * kBothHalves) << 7;
  return as_pair(bits);
}

// Shifting the bits into place would be no shorter, and would lose NaN codes.
__device__ __forceinline__ uint32_t upconvert_weights(uint32_t codes, int half, __nv_bfloat16 factor) {
  const float2 values = decode_pair(codes, half);
  const uint32_t bits = high_halves(values.x, values.y);
  const __nv_bfloat162 product = __hmul2(as_pair(bits), {factor, factor});
  return reinterpret_cast<const uint32_t&>(product);
}

// 16 values of a token, in the order in which wgmma meets the weights. A thread loads four neighbouring
// codes, which wgmma takes as two pairs 8 apart; so the even pairs come first, and then the odd ones.
struct Bf16Strip {
  uint4 even, odd;

  __device__ __forceinline__ explicit Bf16Strip(const uint32_t (&pairs)[8])
      : even{pairs[0], pairs[2], pairs[4], pairs[6]}, odd{pairs[1], pairs[3], pairs[5], pairs[7]} {}
};

__device__ __forceinline__ float2 decode_pair(const uint4& codes, int pair) {
  const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
  return decode_pair(words[pair / 2], pair % 2);
}

__device__ __forceinline__ Bf16Strip upconvert_tokens(const QuantizedStrip& strip) {
  const float nan = __uint_as_float(kNanBits);
  const float scale = strip.scale < __uint_as_float(kHugeExponent << 23) ? strip.scale : nan;
  uint32_t pairs[8], lost = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float2 codes = decode_pair(strip.codes, i);
    const float low = __fmul_rn(codes.x, scale), high = __fmul_rn(codes.y, scale);
    pairs[i] = high_halves(low, high);
    lost |= __float_as_uint(low) | __float_as_uint(high);
  }
  // Under 2^-133, fp32 has bits that bf16 lacks.
  if ((lost & 0xFFFF) != 0) pairs[0] = high_halves(nan, nan);
  return Bf16Strip(pairs);
}

// With a power of two as the scale, quantizing and upconverting a bf16 is rounding it to four bits, or to a
// multiple of the least code. That takes a third of the instructions of quantize_strip() and
// upconvert_tokens(), and gives the same values. These work on two bf16 at a time.

// The larger magnitudes, with any sign, or NaN.
__device__ __forceinline__ uint32_t larger(uint32_t a, uint32_t b) {
  uint32_t result;
  asm("max.NaN.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  return result;
}

__device__ __forceinline__ __nv_bfloat162 power_of_two(int exponent) {
  return as_pair((127 + exponent) * (kBothHalves << 7));
}

// The least normal code, 2^-6, times the scale of a group with this amax; Inf from kHugeExponent on.
__device__ __forceinline__ __nv_bfloat162 least_normals(uint32_t amax) {
  // 448 is 1.75 x 2^8, so the scale is 2^-8 times amax's power of two, or twice that past 1.75.
  static_assert(kDefaultEps > 0x1p-34f && kDefaultEps <= 0x1.Cp-34f);
  const __nv_bfloat162 power =
      __hmax2(as_pair((amax & 0x7FFF7FFF) + 0x1F * kBothHalves & 0x7F807F80), power_of_two(-34));
  constexpr int kHeadroom = 255 - 8 - kHugeExponent;
  return __hmul2(__hmul2(power, power_of_two(kHeadroom)), power_of_two(-kHeadroom - 8 - 6));
}

// Adding 24 times a value's power of two leaves room for just four of its bits.
__device__ __forceinline__ uint32_t round_to_codes(uint32_t values, __nv_bfloat16 least_normal) {
  const __nv_bfloat162 power = __hmax2(as_pair(values & 0x7F807F80), {least_normal, least_normal});
  const __nv_bfloat162 plus_24 = as_pair(0x41C0 * kBothHalves), minus_24 = as_pair(0xC1C0 * kBothHalves);
  const __nv_bfloat162 rounded = __hfma2(power, minus_24, __hfma2(power, plus_24, as_pair(values)));
  return reinterpret_cast<const uint32_t&>(rounded);
}

// A group lies in two neighbouring lanes, and the whole warp must call.
__device__ __forceinline__ Bf16Strip quantize_and_upconvert(const RawStrip<Element::kBFloat16>& raw) {
  const uint32_t (&x)[8] = raw.words;
  uint32_t amax =
      larger(larger(larger(x[0], x[1]), larger(x[2], x[3])), larger(larger(x[4], x[5]), larger(x[6], x[7])));
  amax = larger(amax, __shfl_xor_sync(~0u, amax, 1));
  const __nv_bfloat16 least_normal = least_normals(larger(amax, amax >> 16)).x;
  uint32_t pairs[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) pairs[i] = round_to_codes(x[i], least_normal);
  return Bf16Strip(pairs);
}

// For a group of two rows as two wgmmas take it: the even registers of a quad's lanes hold one row,
// and the odd ones the other.
__device__ __forceinline__ __nv_bfloat162 least_normals(const uint32_t (&x)[2][4]) {
  const auto of_row = [&](int i) {
    return larger(larger(x[0][i], x[0][i + 2]), larger(x[1][i], x[1][i + 2]));
  };
  const uint32_t own =
      larger(__byte_perm(of_row(0), of_row(1), 0x5410), __byte_perm(of_row(0), of_row(1), 0x7632));
  const auto of_lane = [&](int distance) { return __shfl_xor_sync(~0u, own, distance); };
  return least_normals(larger(larger(own, of_lane(1)), larger(of_lane(2), of_lane(3))));
}

// Codes and scale of a strip of a matrix of codes, with zeros outside the matrix.
__device__ __forceinline__ QuantizedStrip load_quantized(const View& codes, const View& scales, int scale_row,
                                                         const StripPlace& place, int k) {
  const int count = place.in_matrix ? k - place.column : 0;
  if (count <= 0) return {{}, 1};
  const char* from = codes.row(place.batch, place.row) + place.column;
  uint4 strip{};
  if (count >= kStrip) {
    strip = *reinterpret_cast<const uint4*>(from);
  } else {
#pragma unroll 1
    for (int i = count; i-- > 0;) {
      strip = {strip.x << 8 | uint8_t(from[i]), __funnelshift_l(strip.x, strip.y, 8),
               __funnelshift_l(strip.y, strip.z, 8), __funnelshift_l(strip.z, strip.w, 8)};
    }
  }
  const char* scale = scales.row(place.batch, scale_row) + scales.scale_offset(place.column / kGroup);
  return {strip, exponent_to_float(*reinterpret_cast<const uint8_t*>(scale))};
}

// A strip of the product's tokens, quantized if they are floats. The whole warp must call.
template <Element kElement>
__device__ __forceinline__ QuantizedStrip load_tokens(const GemmParams& params, const StripPlace& place) {
  if constexpr (kElement == Element::kE4M3) {
    return load_quantized(params.a, params.a_scales, place.row, place, params.shape.k);
  } else {
    Strip values;
    load_strip<kElement>(params.a, place, params.shape.k).to_floats(values);
    return quantize_strip</*kTinyScales=*/false>(values, kGroup / kStrip, kDefaultEps,
                                                 ScaleFormat::kPowerOfTwo);
  }
}

// Calls `f` with the tokens' type as a compile-time constant.
#pragma nv_exec_check_disable
template <class F>
FP8BLK_HOST_DEVICE void with_token_type(Element element, F f) {
  if (element == Element::kE4M3) return f(ElementConstant<Element::kE4M3>{});
  with_float_type(element, f);
}

}  // namespace fp8blk::sm90::mxfp8
