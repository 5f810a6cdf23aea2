// The order of the tokens' codes within a K block. Each wgmma takes from lane t of a quad the values 4 t to
// 4 t + 3 and 16 + 4 t to 16 + 4 t + 3 of its 32, but in the weights a lane finds eight neighbours in one
// word. A sum does not care which values meet first, so the tokens are reordered to match, and the weights
// stay as the checkpoint has them.
//
// With groups of 128, lane t takes all of the block's t-th group of weights, and so needs one exponent. With
// fine groups, each wgmma takes one group.
#pragma once

#include "gemm/params.h"
#include "quantize/strip.cuh"

namespace fp8blk::sm90::mxfp4 {

constexpr int kBlockStrips = kBlockK / kStrip;
constexpr int kRun = 4;  // values that stay neighbours; a strip has a run for each lane of a quad

// Where in its K block a value of a reordered strip comes from.
__device__ __forceinline__ int source_of(int strip, int index, bool fine_groups = false) {
  const int run = index / kRun;
  return (fine_groups ? strip / 2 * 32 + run * 8 + strip % 2 * kRun : run * 32 + strip * kRun) + index % kRun;
}

// Puts the scales that a lane needs of 16 tokens side by side.
__device__ __forceinline__ int scale_place(int token) {
  return (token & ~14) | (token & 6) << 1 | (token & 8) >> 2;
}

// A reordered strip of a whole K block that is dense and aligned.
template <int kWords>
__device__ __forceinline__ void load_reordered(uint32_t (&words)[kWords], const char* block, int strip,
                                               bool fine_groups = false) {
  constexpr int kBytes = 4 * kWords / kStrip;
  struct alignas(kRun * kBytes) Run {
    uint32_t words[kBytes];
  };
#pragma unroll
  for (int first = 0; first < kStrip; first += kRun) {
    const Run run = *reinterpret_cast<const Run*>(block + kBytes * source_of(strip, first, fine_groups));
#pragma unroll
    for (int i = 0; i < kBytes; ++i) words[first / kRun * kBytes + i] = run.words[i];
  }
}

}  // namespace fp8blk::sm90::mxfp4
