// Reading and writing single values whose type is known only at run time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/view.h"

namespace fp8blk {

constexpr uint32_t kNanBits = 0x7FC00000;
constexpr uint32_t kLeastScaleBits = 0x00400000;  // 2^-127, a subnormal

__device__ __forceinline__ float exponent_to_float(uint32_t exponent) {
  return __uint_as_float(exponent == 255 ? kNanBits : max(exponent << 23, kLeastScaleBits));
}

// The value of a float or a scale, given its bits.
__device__ __forceinline__ float bits_to_float(uint32_t bits, Element element) {
  if (element == Element::kFloat32) return __uint_as_float(bits);
  if (element == Element::kBFloat16) return __uint_as_float(bits << 16);
  if (element == Element::kFloat16) return __half2float(__ushort_as_half(bits));
  return exponent_to_float(bits);
}

// Calls `f` with an unsigned integer as wide as one float or scale of this type.
template <class F>
__device__ __forceinline__ void with_bits_type(Element element, F f) {
  if (element == Element::kFloat32) {
    f(uint32_t{});
  } else if (element == Element::kBFloat16 || element == Element::kFloat16) {
    f(uint16_t{});
  } else {
    f(uint8_t{});
  }
}

// Before a kernel's wait, L1 may still hold what was at the address earlier.
template <bool kPastL1 = false>
__device__ __forceinline__ float load_float(const char* address, Element element) {
  uint32_t bits;
  with_bits_type(element, [&]<class Bits>(Bits) {
    const auto* from = reinterpret_cast<const Bits*>(address);
    bits = kPastL1 ? __ldcg(from) : *from;
  });
  return bits_to_float(bits, element);
}

// Two floats rounded to bf16 or fp16, the first in the low half.
__device__ __forceinline__ uint32_t pack_pair(float low, float high, Element element) {
  uint32_t bits;
  if (element == Element::kBFloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  }
  return bits;
}

__device__ __forceinline__ void store_float(char* address, Element element, float value) {
  if (element == Element::kFloat32) {
    *reinterpret_cast<float*>(address) = value;
  } else {
    *reinterpret_cast<uint16_t*>(address) = pack_pair(value, 0, element);
  }
}

// Exponent types take only the powers of two from 2^-127 up, and NaN.
__device__ __forceinline__ void store_scale(char* address, Element element, float scale) {
  if (element == Element::kFloat32) {
    *reinterpret_cast<float*>(address) = scale;
  } else {
    *reinterpret_cast<uint8_t*>(address) = __float_as_uint(scale) >> 23;
  }
}

}  // namespace fp8blk
