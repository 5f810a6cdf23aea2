// The math warps' loop over a tile's blocks of tokens. It promotes as sm90/fp8_gemm does, by one FMA with the
// product of two scales, and so gives the same bits. Here each sum needs a product of its own, which makes
// promotion the larger part of the work. A thread keeps its columns' scales for both halves of the tile.
#pragma once

#include "common/static_for.cuh"
#include "sm90/common/wgmma.cuh"
#include "sm90/weight_gradient/shared_memory.cuh"

namespace fp8blk::sm90::weight_gradient {

using Sum = float[2][kColumns / 2];

class Mainloop {
  using Partial = float[kColumns / 2];

 public:
  __device__ __forceinline__ Mainloop(int cluster, int warp)
      // Through a shuffle, or ptxas would work the address out again at each use, from a slow register.
      : base_(__shfl_sync(~0u, cute::cast_smem_ptr_to_uint(shared_bytes), 0)), group_(warp / 4) {
    const uint32_t own = base_ + offsetof(Shared, free), scales = base_ + offsetof(Shared, scales);
    const int lane = lane_index();
    writers_ = recomputed_from(lane >= cluster ? 0 : cluster == 1 ? own : cute::set_block_rank(own, lane));
    row_scales_ = recomputed_from(scales + sizeof(float) * (warp * 16 + lane / 4));
    column_scales_ = recomputed_from(scales + sizeof(float) * (kRows + lane % 4 * 2));
  }

  // Waits for the next stage. If that starts a tile, the tile's slot can then be read.
  __device__ __forceinline__ void acquire() const {
    wait(base_ + offsetof(Shared, full) + sizeof(Barrier) * stage_, phase_);
  }

  // The first stage has been acquired.
  template <int kHalves>
  __device__ __forceinline__ void run(Sum& sum, int blocks) {
    Partial partial;
    float rows[2], columns[kColumns / 4];
#pragma unroll 1
    do {
      const uint32_t stage = stage_;
      static_for<kHalves>([&](auto half) {
        constexpr bool kEndsBlock = half == kHalves - 1;
        issue(partial, stage, half);
        load_scales(rows, half);
        if constexpr (half == 0) load_scales(columns);
        if constexpr (kEndsBlock) {
          if (++stage_ == kStages) stage_ = 0, phase_ ^= 1;
          if (--blocks > 0) acquire();
        }
        cute::warpgroup_wait<0>();
        pin(partial);
        if constexpr (kEndsBlock) release(stage);
#pragma unroll
        for (int i = 0; i < kColumns / 2; ++i) {
          const float factor = __fmul_rn(rows[i / 2 % 2], columns[i / 4 * 2 + i % 2]);
          sum[half][i] = __fmaf_rn(factor, partial[i], sum[half][i]);
        }
        pin(sum[half]);
      });
      next_scales();
    } while (blocks > 0);
  }

 private:
  __device__ __forceinline__ void issue(Partial& partial, uint32_t stage, int half) const {
    constexpr int kRow = kBlockK / 16;
    const uint32_t codes = wgmma_address(base_, stage * sizeof(Shared::Stage));
    const uint32_t a = codes + (half * kHalfRows + group_ * kSlabRows) * kRow, b = codes + kRows * kRow;
    pin(partial);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kBlockK / 32; ++step)
      wgmma<kColumns>(partial, a + 2 * step, b + 2 * step, step > 0);
    cute::warpgroup_commit_batch();
  }

  __device__ __forceinline__ void load_scales(float (&rows)[2], int half) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      asm volatile("ld.shared.f32 %0, [%1];"
                   : "=f"(rows[i])
                   : "r"(row_scales_ + 4 * (half * kHalfRows + 8 * i))
                   : "memory");
    }
  }

  __device__ __forceinline__ void load_scales(float (&columns)[kColumns / 4]) const {
#pragma unroll
    for (int i = 0; i < kColumns / 4; i += 2) {
      asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
                   : "=f"(columns[i]), "=f"(columns[i + 1])
                   : "r"(column_scales_ + 16 * i)
                   : "memory");
    }
  }

  __device__ __forceinline__ void next_scales() {
    constexpr int kBytes = sizeof(Shared::Scales);
    const bool wraps = ++slot_ == kScaleSlots;
    const int step = wraps ? (1 - kScaleSlots) * kBytes : kBytes;
    if (wraps) slot_ = 0;
    row_scales_ += step, column_scales_ += step;
  }

  // Lane i tells CTA i of the cluster, since each writes into the other's stages.
  __device__ __forceinline__ void release(uint32_t stage) const {
    __syncwarp();
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(
            writers_ + uint32_t{sizeof(Barrier)} * stage),
        "r"(writers_)
        : "memory");
  }

  const uint32_t base_, group_;
  uint32_t writers_;  // 0 in lanes with no CTA to tell
  uint32_t row_scales_, column_scales_;
  uint32_t stage_ = 0, phase_ = 0, slot_ = 0;
};

}  // namespace fp8blk::sm90::weight_gradient
