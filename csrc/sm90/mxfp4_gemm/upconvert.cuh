// E2M1 codes to e4m3, with their group's exponent folded in. An E2M1 value times any power of two from 2^-5
// to 2^6 is a normal e4m3 number, so groups whose exponents lie within 11 of each other can share one scale.
#pragma once

#include "common/elements.cuh"
#include "sm90/mxfp4_gemm/gemm.h"

namespace fp8blk::sm90::mxfp4 {

constexpr int kMostDrop = 11;
constexpr int kRaise = 6;  // the power of two that a group with the top exponent is multiplied by

// Sums that leave out the weight's scale could overflow with tokens whose scales are larger.
constexpr float kLargestRelativeScale = 0x1p80f;

// Shows the compiler that all lanes have the same value, which keeps it in a uniform register, and lets a
// branch on it enclose a wgmma.
template <class Value>
__device__ __forceinline__ Value uniform(Value value) {
  return __shfl_sync(~0u, value, 0);
}

__device__ __forceinline__ float power_of_two(int exponent) { return __int_as_float((127 + exponent) << 23); }

// What multiplies the codes that are upconverted against `top`.
__device__ __forceinline__ float scale_for_top(uint32_t top) {
  return exponent_to_float(top) * (1.0f / (1 << kRaise));
}

// A word holds the exponents of a K block's four groups. These are how far each lies below `top`. Given
// those drops instead, it gives the exponents back.
__device__ __forceinline__ uint32_t drops_below(uint32_t top, uint32_t exponents) {
  return top * 0x01010101 - exponents;
}

// The OR of any words' drop_bits() tells whether a drop among them is past kMostDrop, or negative.
__device__ __forceinline__ uint32_t drop_bits(uint32_t drops) {
  return drops | (drops + (15 - kMostDrop) * 0x01010101);
}
__device__ __forceinline__ bool exceeds_drops(uint32_t bits) { return bits & 0xF0F0F0F0; }

__device__ __forceinline__ uint32_t largest_byte(uint32_t word) {
  const uint32_t pairs = __vmaxu2(word, word << 8);  // the larger of two halves has the larger top byte
  return max(pairs, pairs << 16) >> 24;
}

// A *reference* is a top for many K blocks, whose scale is applied to their sum, together with the tokens'
// shift.
constexpr uint32_t kLargestReference = 254 - kScaleShift;

__device__ __forceinline__ float scale_for_reference(uint32_t reference, int shift) {
  return __uint_as_float((reference - kRaise + shift) << 23);
}

// One for all of a weight's exponents, guessed from its first. From kMostDrop up, no negative drop wraps
// round to a small one.
__device__ __forceinline__ uint32_t reference_for(uint32_t first_exponent) {
  return min(max(first_exponent + (kMostDrop + 1) / 2, uint32_t{kMostDrop}), kLargestReference);
}

// The e4m3 codes of E2M1's eight magnitudes, each with its sign bit set.
struct Table {
  uint32_t low, high;
};

// For a group whose exponent lies `drop` below the top.
__device__ __forceinline__ Table table_for(uint32_t drop) {
  return {0xECE8E080 - drop * 0x08080800, 0xFCF8F4F0 - drop * 0x08080808};
}

__device__ __forceinline__ Table table_of_zeros() { return {0x80808080, 0x80808080}; }

// Zeros if the exponent is not among those that end at `top`, and NaN if it is 255.
__device__ __forceinline__ Table table_for_any(uint32_t top, uint32_t exponent) {
  return exponent == 255               ? Table{~0u, ~0u}
         : top - exponent <= kMostDrop ? table_for(top - exponent)
                                       : table_of_zeros();
}

__device__ __forceinline__ bool holds_zeros(uint4 group) {
  return ((group.x | group.y | group.z | group.w) & 0x77777777) == 0;
}

// Unlike __byte_perm, obeys the top bit of each selector, which spreads the chosen byte's sign.
__device__ __forceinline__ uint32_t permute(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
  return bytes;
}

__device__ __forceinline__ uint32_t byte_of(uint32_t word, int index) {
  return permute(word, 0, 0x4440 + index);
}

// Eight codes in nine instructions. The permutes fill the integer pipe, so the rest are multiplications,
// which have a pipe of their own.
__device__ __forceinline__ void upconvert(uint32_t codes, const Table& table, uint32_t& first,
                                          uint32_t& second) {
  // threadIdx.y is 0. ptxas would move a constant into a new register for each permute.
  const uint32_t half_signs = 0x40404040 + threadIdx.y;
  const auto high_half = [](uint32_t word) { return __dp2a_lo(word, 0x0100u, 0u); };
  const auto four = [&](uint32_t signed_codes, uint32_t magnitudes) {
    const uint32_t positives = permute(half_signs, half_signs, signed_codes);  // 0 for a negative code
    return permute(table.low, table.high, magnitudes) - 2 * positives;
  };
  const uint32_t magnitudes = codes & 0x77777777;
  first = four(codes, magnitudes), second = four(high_half(codes), high_half(magnitudes));
}

}  // namespace fp8blk::sm90::mxfp4
