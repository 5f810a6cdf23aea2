// Adds the parts of a tile whose K is split. Every part but the last stores its sums in global memory, and
// the last adds them to its own in order. It tells a sum that has come from kMissingSum, so no flag or fence
// stands between the store and the load.
#pragma once

#include "sm90/mxfp4_gemm/mainloop.cuh"

namespace fp8blk::sm90::mxfp4 {

__device__ __forceinline__ uint4 load_from_l2(const float* address) {
  uint4 bits;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "l"(address));
  return bits;
}

// Says whether `sums` now are the whole tile's.
template <class T, int kWidth>
__device__ __forceinline__ bool exchange_sums(const Phase& phase, const Item& item,
                                              Sums<kWidth> (&sums)[T::kSlabs]) {
  constexpr int kFragments = T::kSlabs * kWidth / 8;
  constexpr int kLoads = T::kMathRegisters - 4 * kFragments >= 64 ? 8 : 4;
  constexpr int kAtOnce = least(kFragments, kLoads), kPartsAtOnce = kLoads / kAtOnce;
  const int others = phase.splits - 1, part = uniform(item.part);
  float* first = phase.exchange + int64_t{item.split_tile} * others * phase.sums_in_part + 4 * threadIdx.x;
  const auto address = [&](int other, int fragment) {
    return first + other * phase.sums_in_part + fragment * 4 * T::kMathThreads;
  };
  const auto own = [&](int fragment) { return &sums[fragment / (kWidth / 8)][fragment % (kWidth / 8) * 4]; };
  if (part < others) {
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      const float* four = own(fragment);
      asm volatile("st.relaxed.gpu.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address(part, fragment)),
                   "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]));
    }
    return false;
  }
#pragma unroll 1
  for (int other = 0; other < others; other += kPartsAtOnce) {
#pragma unroll
    for (int top = 0; top < kFragments; top += kAtOnce) {
      uint4 bits[kPartsAtOnce * kAtOnce];
      uint32_t largest;
      do {
        largest = 0;
#pragma unroll
        for (int i = 0; i < kPartsAtOnce * kAtOnce; ++i) {
          const uint4 four = bits[i] =
              load_from_l2(address(min(other + i / kAtOnce, others - 1), top + i % kAtOnce));
          largest = max(max(max(four.x, four.y), max(four.z, four.w)), largest);
        }
      } while (__any_sync(~0u, largest == kMissingSum));
#pragma unroll
      for (int i = 0; i < kPartsAtOnce * kAtOnce; ++i) {
        if (other + i / kAtOnce >= others) continue;
        float* four = own(top + i % kAtOnce);
        four[0] += __uint_as_float(bits[i].x), four[1] += __uint_as_float(bits[i].y);
        four[2] += __uint_as_float(bits[i].z), four[3] += __uint_as_float(bits[i].w);
      }
    }
  }
  return true;
}

}  // namespace fp8blk::sm90::mxfp4
