// The math warps' loop over K. A warp widens its 16 weight rows into registers, 64 values of K at a time,
// while the tensor cores multiply the 64 before. Sums go in the order of K, so all variants give the same
// bits as long as K is not split.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm90.hpp>

#include "gemm/sm90/widened/shared_memory.cuh"
#include "gemm/sm90/widened/widen.cuh"

namespace fp8blk::sm90::widened {

// Four values for each fragment f: value i is of the weight row lane / 4 + i / 2 * 8 among the warp's, and of
// the token 8 f + lane % 4 * 2 + i % 2.
template <class T>
using Sums = float[4 * T::kFragments];

// sums (+)= 64 x 16 weights in registers times kTokens x 16 tokens in shared memory, which are K-major with
// the 128-byte swizzle. Their address is in units of 16 bytes.
template <int kTokens>
__device__ __forceinline__ void wgmma(float (&sums)[kTokens / 2], const uint32_t (&weights)[4],
                                      uint32_t tokens, bool accumulate) {
  using Value = cutlass::bfloat16_t;
  using Shape = cute::Shape<cute::_64, cute::Int<kTokens>, cute::_16>;
  using Mma = decltype(cute::SM90::GMMA::rs_op_selector<Value, Value, float, Shape>());
  constexpr uint64_t kLayout = uint64_t{1} << 62 | uint64_t{8 * 128 / 16} << 32;
  [&]<int... kIndices>(std::integer_sequence<int, kIndices...>) {
    Mma::fma(weights[0], weights[1], weights[2], weights[3], kLayout | tokens, sums[kIndices]...,
             accumulate ? cute::SM90::GMMA::ScaleOut::One : cute::SM90::GMMA::ScaleOut::Zero);
  }(std::make_integer_sequence<int, kTokens / 2>{});
}

template <class T>
class Mainloop {
 public:
  __device__ __forceinline__ Mainloop(const Arguments& args, int warp)
      : args_(args), scales_(args.layout.scales + (warp * 16 * kChunkBlocks + lane_index()) * 4) {
    // ldmatrix takes the address of 16 codes from each lane. A stage's weights are swizzled over its width.
    const unsigned row = warp * 16 + lane_index() % 16, swizzle = T::kStageK == 128 ? row % 8 : row / 2 % 4;
    codes_ = T::kTokenBytes + row * T::kStageK + (lane_index() / 16 ^ swizzle) * 16;
    const int writers = args.plan.cluster_rows * args.plan.cluster_columns;
    const uint32_t own = address_of(barriers().stage_free);
    writer_barriers_ = lane_index() >= writers ? 0
                       : writers == 1          ? own
                                               : cute::set_block_rank(own, lane_index());
  }

  __device__ __forceinline__ void run(Sums<T>& sums, int blocks) {
    uint32_t chunk[2];  // for each of the thread's rows; a quad's lanes hold one K block each
    int previous = -1;  // a stage that only the running wgmmas still read
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
      if (block % kChunkBlocks == 0) take_chunk(chunk);
      const uint32_t scales[] = {__shfl_sync(~0u, chunk[0], block, kChunkBlocks),
                                 __shfl_sync(~0u, chunk[1], block, kChunkBlocks)};
#pragma unroll
      for (int half = 0; half < kBlockK / kStepK; ++half) {
        const int step = half % T::kStageSteps;
        if (step == 0) stage_.wait_full(barriers().stage_full);
        const char* stage = first_stage() + stage_.index * T::kStageBytes;
        uint32_t weights[kStepK / 16][4];
        widen_step(weights, stage, step, scales, half);

        const uint32_t tokens = (address_of(stage + step * T::kBoxBytes) & 0x3FFFF) / 16;
        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < kStepK / 16; ++i)
          wgmma<T::kTokens>(sums, weights[i], tokens + 2 * i, block > 0 || half > 0 || i > 0);
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();

        if (step == 0) release(previous);
        if (step == T::kStageSteps - 1) previous = stage_.index, stage_.advance(args_.plan.stages);
      }
    }
    cute::warpgroup_wait<0>();
#pragma unroll
    for (float& sum : sums) cute::warpgroup_fence_operand(sum);
    release(previous);
  }

 private:
  __device__ __forceinline__ void take_chunk(uint32_t (&chunk)[2]) {
    slot_.wait_full(barriers().chunk_full);
    const auto* words =
        reinterpret_cast<const uint32_t*>(first_stage() + scales_ + slot_.index * T::kChunkBytes);
    chunk[0] = words[0], chunk[1] = words[8 * kChunkBlocks];
    warp_arrive(barriers().chunk_free[slot_.index]);
    slot_.advance(T::kScaleSlots);
  }

  __device__ __forceinline__ void widen_step(uint32_t (&weights)[kStepK / 16][4], const char* stage, int step,
                                             const uint32_t (&scales)[2], int half) const {
    constexpr int kGroups = kStepK / kGroup;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      uint32_t codes[4];  // of the two rows, and then of their next 16 values of K
      const char* from = stage + (codes_ ^ (step * kGroups + group) * kGroup);
      cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(from), codes[0], codes[1],
                                    codes[2], codes[3]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const __nv_bfloat162 factors = weight_factors(scales[i % 2], half);
        const __nv_bfloat16 factor = group == 0 ? factors.x : factors.y;
        weights[2 * group + i / 2][i % 2] = widen_weights(codes[i], 0, factor);
        weights[2 * group + i / 2][i % 2 + 2] = widen_weights(codes[i], 1, factor);
      }
    }
#pragma unroll
    for (int i = 0; i < kStepK / 4; ++i) cute::warpgroup_fence_operand(weights[i / 4][i % 4]);
  }

  // Lane i tells the i-th CTA that writes into this one's stages.
  __device__ __forceinline__ void release(int stage) const {
    __syncwarp();
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; setp.ge.and.s32 p, %2, 0, p;"
        "  @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(writer_barriers_ +
                                                                    stage * int{sizeof(Barrier)}),
        "r"(writer_barriers_), "r"(stage)
        : "memory");
  }

  const Arguments& args_;
  int scales_, codes_;        // the thread's offsets in the first chunk and in a stage
  uint32_t writer_barriers_;  // 0 in lanes with no CTA to tell
  Cursor stage_, slot_;
};

}  // namespace fp8blk::sm90::widened
