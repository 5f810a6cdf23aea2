// The math warps' loop over the passes. Warpgroup g has the tile's slabs g and g + 2 of tokens.
#pragma once

#include "sm90/common/wgmma.cuh"
#include "sm90/mxfp4_gemm/prefill/shared_memory.cuh"

namespace fp8blk::sm90::mxfp4::prefill {

// For each slab, four values for each fragment f. Value i is of the warp's token lane / 4 + i / 2 * 8, and of
// the weight 16 (lane % 4) + 2 (f % 8) + i % 2 in the half f / 8.
using Sums = float[2][kWeights / 2];

// A math thread's first token in the tile. Its others are 8 and 128 further.
__device__ __forceinline__ int first_token(int warp) { return 16 * warp + lane_index() / 4; }

template <class T>
class Mainloop {
 public:
  __device__ __forceinline__ explicit Mainloop(int warp)
      : warpgroup_(warp / 4), tokens_free_(address_in(lane_index() % 2, T::shared().tokens_free)) {}

  __device__ __forceinline__ void run(Sums& sums, int blocks, int rows) {
    const int own_rows = rows - warpgroup_ * kSlabRows;
    if (own_rows > 2 * kSlabRows) {
      multiply<2>(sums, blocks);
    } else if (own_rows > 0) {
      multiply<1>(sums, blocks);
    } else {
      multiply<0>(sums, blocks);
    }
  }

 private:
  // As wgmma takes an address.
  static __device__ __forceinline__ uint32_t operand_at(uint32_t offset) {
    return wgmma_address(shared_bytes, offset);
  }

  __device__ __forceinline__ void start(float (&partial)[kWeights / 2], int slab) const {
    using Shared = typename T::Shared;
    const uint32_t tokens = operand_at(offsetof(Shared, tokens) + warpgroup_ * kSlabRows * kBlockK) +
                            (tokens_ * kTokens + 2 * slab * kSlabRows) * (kBlockK / 16);
    const uint32_t weights =
        operand_at(offsetof(Shared, upconverted)) + pass_.index * (kWeights * kBlockK / 16);
    pin(partial);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kBlockK / 32; ++step)
      wgmma<kWeights>(partial, tokens + 2 * step, weights + 2 * step, step > 0);
    cute::warpgroup_commit_batch();
  }

  template <int kSlabs>
  __device__ __forceinline__ void multiply(Sums& sums, int blocks) {
    auto& shared = T::shared();
#pragma unroll 1
    while (blocks > 0) {
      float partial[kWeights / 2];
      const auto promote = [&](int slab, float upper, float lower) {
#pragma unroll
        for (int i = 0; i < kWeights / 2; ++i)
          sums[slab][i] = __fmaf_rn(i % 4 < 2 ? upper : lower, partial[i], sums[slab][i]);
        pin(sums[slab]);
      };
      pass_.wait_full(shared.pass_full);
      const float4 factors = shared.factors[pass_.index][threadIdx.x / 4];
      const int is_last = shared.ends_block[pass_.index];
      if constexpr (kSlabs > 0) start(partial, 0);
      if constexpr (kSlabs > 0) cute::warpgroup_wait<0>(), pin(partial);
      if constexpr (kSlabs > 1) promote(0, factors.x, factors.z), start(partial, 1);
      const bool ends_block = __any_sync(~0u, is_last);
      if constexpr (kSlabs > 1) {
        cute::warpgroup_wait<0>(), pin(partial);
        warp_arrive(shared.pass_free[pass_.index]);
      } else {
        warp_arrive_after(__float_as_uint(factors.x) | __float_as_uint(factors.z) | ends_block,
                          shared.pass_free[pass_.index]);
      }
      arrive_if(ends_block && lane_index() < 2, tokens_free_ + tokens_ * sizeof(Barrier));
      pass_.advance(T::kPassSlots);
      if (ends_block) --blocks, tokens_ = tokens_ + 1 == T::kTokenStages ? 0 : tokens_ + 1;
      if constexpr (kSlabs == 1) promote(0, factors.x, factors.z);
      if constexpr (kSlabs == 2) promote(1, factors.y, factors.w);
    }
  }

  int warpgroup_;
  uint32_t tokens_free_;  // in the CTA that the lane tells
  Cursor pass_;
  int tokens_ = 0;
};

}  // namespace fp8blk::sm90::mxfp4::prefill
