// A strip is the 16 neighbouring values of a row that one thread quantizes into one 16-byte store.
#pragma once

#include <type_traits>

#include "common/elements.cuh"

namespace fp8blk {

constexpr int kStrip = 16;
using Strip = float[kStrip];

// A strip as it lies in memory.
template <Element kElement>
struct RawStrip {
  static constexpr int kBytes = bytes_of(kElement);
  using Bits = std::conditional_t<kBytes == 4, uint32_t, uint16_t>;
  uint32_t words[kStrip * kBytes / 4];

  __device__ __forceinline__ void load_aligned(const char* address) {
#pragma unroll
    for (int i = 0; i < kBytes; ++i) {
      const uint4 v = reinterpret_cast<const uint4*>(address)[i];
      words[4 * i] = v.x, words[4 * i + 1] = v.y, words[4 * i + 2] = v.z, words[4 * i + 3] = v.w;
    }
  }

  __device__ __forceinline__ void store_aligned(char* address) const {
#pragma unroll
    for (int i = 0; i < kBytes; ++i)
      reinterpret_cast<uint4*>(address)[i] = {words[4 * i], words[4 * i + 1], words[4 * i + 2],
                                              words[4 * i + 3]};
  }

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (uint32_t& word : words) word = 0;
  }

  // The first `count` values, then zeros.
  __device__ __forceinline__ void load(const char* address, int64_t stride, int count) {
    if (is_vector(address, stride, count)) return load_aligned(address);
    clear();
    if (count <= 0) return;
#pragma unroll
    for (int i = 0; i < kStrip; ++i, address += stride) {
      if (i < count) words[i * kBytes / 4] |= uint32_t{*reinterpret_cast<const Bits*>(address)} << shift(i);
    }
  }

  // Writes the first `count` values side by side.
  __device__ __forceinline__ void store(char* address, int count) const {
    if (is_vector(address, kBytes, count)) return store_aligned(address);
#pragma unroll
    for (int i = 0; i < kStrip; ++i) {
      if (i < count) reinterpret_cast<Bits*>(address)[i] = words[i * kBytes / 4] >> shift(i);
    }
  }

  __device__ __forceinline__ void to_floats(Strip& values) const {
#pragma unroll
    for (int i = 0; i < kStrip; ++i) {
      const uint32_t word = words[i * kBytes / 4];
      values[i] = kElement == Element::kBFloat16 && i % 2 ? __uint_as_float(word & 0xFFFF0000)
                                                          : bits_to_float(word >> shift(i), kElement);
    }
  }

  __device__ __forceinline__ void round(const Strip& values) {
#pragma unroll
    for (int i = 0; i < kStrip * kBytes / 4; ++i) {
      if constexpr (kBytes == 4) {
        words[i] = __float_as_uint(values[i]);
      } else {
        words[i] = pack_pair(values[2 * i], values[2 * i + 1], kElement);
      }
    }
  }

 private:
  static __device__ __forceinline__ int shift(int i) { return i * kBytes % 4 * 8; }

  static __device__ __forceinline__ bool is_vector(const char* address, int64_t stride, int count) {
    return count >= kStrip && stride == kBytes && reinterpret_cast<uintptr_t>(address) % 16 == 0;
  }
};

template <Element kElement>
using ElementConstant = std::integral_constant<Element, kElement>;

// Calls `f` with the float type as a compile-time constant.
#pragma nv_exec_check_disable
template <class F>
FP8BLK_HOST_DEVICE void with_float_type(Element element, F f) {
  if (element == Element::kBFloat16) {
    f(ElementConstant<Element::kBFloat16>{});
  } else if (element == Element::kFloat16) {
    f(ElementConstant<Element::kFloat16>{});
  } else {
    f(ElementConstant<Element::kFloat32>{});
  }
}

}  // namespace fp8blk
