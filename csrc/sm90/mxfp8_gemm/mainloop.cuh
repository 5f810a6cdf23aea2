// The math warps' loop over K. A warp upconverts its 16 weights into registers, 64 values of K at a time,
// while the tensor cores multiply the 64 before. Sums go in the order of K, so all variants give the same
// bits as long as K is not split.
#pragma once

#include "sm90/mxfp8_gemm/operands.cuh"
#include "sm90/mxfp8_gemm/upconvert.cuh"

namespace fp8blk::sm90::mxfp8 {

template <class T>
class Mainloop {
  using Rows = uint32_t[kStepK / 16][4];  // a thread's share of a step's wgmmas
  static constexpr int kStepGroups = kStepK / kGroup;

 public:
  __device__ __forceinline__ Mainloop(const Arguments& args, int warp)
      : stages_(args, warp), words_(args.layout.scales + (warp * 16 * kChunkBlocks + lane_index()) * 4) {}

  __device__ __forceinline__ void run(Sums<T>& sums, int blocks) {
    Loaded loaded;
    int previous = -1;  // a stage that only the running wgmmas still read
    if (T::kLoadsAhead) load(loaded, 0, 0);
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int step = half % T::kStageSteps;
        if (!T::kLoadsAhead) load(loaded, block, half);
        Rows rows;
        upconvert(rows, loaded, half);
        if (T::kLoadsAhead && block + half < blocks) load(loaded, block + half, 1 - half);

        multiply(sums, rows, stages_.address(multiplied_, step * T::kBoxBytes), block > 0 || half > 0);
        cute::warpgroup_wait<1>();
        if (step == 0) stages_.release(previous);
        if (step == T::kStageSteps - 1) {
          previous = multiplied_;
          multiplied_ = !T::kLoadsAhead ? stages_.index() : stages_.after(previous);
        }
      }
    }
    cute::warpgroup_wait<0>();
#pragma unroll
    for (float& sum : sums) cute::warpgroup_fence_operand(sum);
    stages_.release(previous);
  }

 private:
  // A step's rows as they lie in shared memory, group by group.
  using Loaded = uint32_t[kStepGroups][4];

  __device__ __forceinline__ void load(Loaded& loaded, int block, int half) {
    if (half == 0) load_scales(block);
    const int step = half % T::kStageSteps;
    if (step == 0) stages_.wait();
#pragma unroll
    for (int group = 0; group < kStepGroups; ++group)
      stages_.load_32_bytes(loaded[group], step * kStepGroups + group);
    if (step == T::kStageSteps - 1) stages_.advance();
  }

  __device__ __forceinline__ void load_scales(int block) {
    if (block % kChunkBlocks == 0) {
      slot_.wait_full(barriers().chunk_full);
      const auto* words =
          reinterpret_cast<const uint32_t*>(first_stage() + words_ + slot_.index * T::kChunkBytes);
      chunk_[0] = words[0], chunk_[1] = words[8 * kChunkBlocks];
      warp_arrive_after(chunk_[0] | chunk_[1], barriers().chunk_free[slot_.index]);
      slot_.advance(T::kScaleSlots);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) scales_[i] = __shfl_sync(~0u, chunk_[i], block, kChunkBlocks);
  }

  __device__ __forceinline__ void upconvert(Rows& rows, const Loaded& loaded, int half) const {
#pragma unroll
    for (int group = 0; group < kStepGroups; ++group) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const __nv_bfloat162 factors = weight_factors(scales_[i % 2], half);
        const __nv_bfloat16 factor = group == 0 ? factors.x : factors.y;
        rows[2 * group + i / 2][i % 2] = upconvert_weights(loaded[group][i], 0, factor);
        rows[2 * group + i / 2][i % 2 + 2] = upconvert_weights(loaded[group][i], 1, factor);
      }
    }
#pragma unroll
    for (int i = 0; i < kStepK / 4; ++i) cute::warpgroup_fence_operand(rows[i / 4][i % 4]);
  }

  __device__ __forceinline__ void multiply(Sums<T>& sums, Rows& rows, uint32_t address,
                                           bool accumulate) const {
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kStepK / 16; ++i)
      wgmma<8 * T::kFragments>(sums, rows[i], address + 2 * i, accumulate || i > 0);
    cute::warpgroup_commit_batch();
  }

  StageReader<T> stages_;
  int words_;           // the thread's offset in the first chunk
  Cursor slot_;         // the next to be loaded
  int multiplied_ = 0;  // the next stage to be multiplied
  // For each of the thread's rows. A quad's lanes hold a K block of the chunk each.
  uint32_t chunk_[2], scales_[2];
};

}  // namespace fp8blk::sm90::mxfp8
