// Adding an expert's bias to a thread's neighbouring values.
#pragma once

#include "common/elements.cuh"

namespace fp8blk {

// To the first `count` values, from the bias's `column` on. Without a bias it does nothing.
template <int kCount>
__device__ __forceinline__ void add_bias(float (&values)[kCount], const View& bias, int expert, int column,
                                         int count = kCount) {
  if (bias.data == nullptr) return;
  const char* from = bias.at(0, expert, column);
  const auto add_vectors = [&]<class Bits>(Bits, Element element) {
    constexpr int kInVector = sizeof(uint4) / sizeof(Bits);
#pragma unroll
    for (int first = 0; first + kInVector <= kCount; first += kInVector) {
      union {
        uint4 vector;
        Bits bits[kInVector];
      } loaded{*reinterpret_cast<const uint4*>(from + first * sizeof(Bits))};
#pragma unroll
      for (int i = 0; i < kInVector; ++i)
        values[first + i] = __fadd_rn(values[first + i], bits_to_float(loaded.bits[i], element));
    }
  };
  const bool vectors = kCount % 8 == 0 && count >= kCount && reinterpret_cast<uintptr_t>(from) % 16 == 0 &&
                       bias.column_stride == bytes_of(bias.element);
  if (vectors && bias.element == Element::kBFloat16) return add_vectors(uint16_t{}, Element::kBFloat16);
  if (vectors && bias.element == Element::kFloat32) return add_vectors(uint32_t{}, Element::kFloat32);
#pragma unroll
  for (int i = 0; i < kCount; ++i, from += bias.column_stride) {
    if (i < count) values[i] = __fadd_rn(values[i], load_float(from, bias.element));
  }
}

}  // namespace fp8blk
