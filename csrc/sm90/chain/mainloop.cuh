// The math warps' product of one segment. Each warpgroup takes 64 of the tile's rows (swap-AB).
#pragma once

#include "sm90/chain/shared_memory.cuh"
#include "sm90/common/wgmma.cuh"

namespace fp8blk::sm90::chain {

class Mainloop {
 public:
  __device__ __forceinline__ explicit Mainloop(int warp) : warp_(warp) {}

  // Writes the sums to a matrix of tokens by the tile's rows.
  __device__ __forceinline__ void run(int units, const float2* weight_scales, float* to, int tokens) {
    Sums sums = {};
#pragma unroll 1
    for (; units > 0; --units, stage_.advance(kStages)) add_unit(sums, *weight_scales++);
    const int first_token = lane_index() % 4 * 2;
    to += first_token * kTileRows + warp_ * 16 + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      const int token = i / 4 * 8 + i % 2;
      if (first_token + token < tokens) to[token * kTileRows + i / 2 % 2 * 8] = sums[i];
    }
  }

 private:
  using Sums = float[kTokens / 2];

  __device__ __forceinline__ void add_unit(Sums& sums, float2 weight_scales) const {
    Shared& shared = shared_memory();
    const int stage =
        __shfl_sync(~0u, stage_.index, 0);  // which keeps wgmma's descriptors in uniform registers
    const TokenUnit& tokens = shared.tokens[stage];
    const int box = stage * kUnitBoxes + warp_ / 4;
    const Box& weights = shared.weights[box];
    const uint32_t slab = wgmma_address(weights), columns = wgmma_address(tokens.codes);
    Sums partials[kUnitBlocks];
#pragma unroll
    for (int block = 0; block < kUnitBlocks; ++block) pin(partials[block]);
    wait(shared.box_full[box], stage_.phase);
    wait(shared.tokens_full[stage], stage_.phase);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < 4 * kUnitBlocks; ++i) {
      const int block = i % kUnitBlocks, along_k = i / kUnitBlocks * 32;
      wgmma<kTokens, sizeof weights[0]>(partials[block], slab + (block * sizeof weights[0][0] + along_k) / 16,
                                        columns + (block * kTokens * kBlockK + along_k) / 16, along_k > 0);
    }
    cute::warpgroup_commit_batch();

    float2 factors[kUnitBlocks][kTokens / 8];
    uint32_t loaded = 0;
#pragma unroll
    for (int block = 0; block < kUnitBlocks; ++block) {
      const float weight_scale = block == 0 ? weight_scales.x : weight_scales.y;
#pragma unroll
      for (int i = 0; i < kTokens / 8; ++i) {
        const float2 scales = reinterpret_cast<const float2*>(tokens.scales[block])[4 * i + lane_index() % 4];
        loaded |= __float_as_uint(scales.x);
        factors[block][i] = {__fmul_rn(scales.x, weight_scale), __fmul_rn(scales.y, weight_scale)};
      }
    }
    cute::warpgroup_wait<0>();
    warp_arrive_after(loaded, shared.stage_free[stage]);
#pragma unroll
    for (int block = 0; block < kUnitBlocks; ++block) {
      pin(partials[block]);
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) {
        const float2 factor = factors[block][i / 4];
        sums[i] = __fmaf_rn(partials[block][i], i % 2 ? factor.y : factor.x, sums[i]);
      }
    }
  }

  const int warp_;
  Cursor stage_;
};

}  // namespace fp8blk::sm90::chain
