// The math warps' loop over K. A warp widens its 16 rows into registers, 64 values of K at a time, while the
// tensor cores multiply the 64 before. Sums go in the order of K, so all variants give the same bits as long
// as K is not split.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm90.hpp>

#include "gemm/sm90/widened/shared_memory.cuh"
#include "gemm/sm90/widened/widen.cuh"

namespace fp8blk::sm90::widened {

// Four values for each fragment f: value i is of the warp's row lane / 4 + i / 2 * 8, and of the column
// 8 f + lane % 4 * 2 + i % 2. Rows are weights and columns are tokens, but in the variants with wide weights.
template <class T>
using Sums = float[4 * T::kFragments];

// sums (+)= 64 x 16 values in registers times kColumns x 16 in shared memory, which are K-major with the
// 128-byte swizzle. Their address is in units of 16 bytes.
template <int kColumns>
__device__ __forceinline__ void wgmma(float (&sums)[kColumns / 2], const uint32_t (&rows)[4],
                                      uint32_t columns, bool accumulate) {
  using Value = cutlass::bfloat16_t;
  using Shape = cute::Shape<cute::_64, cute::Int<kColumns>, cute::_16>;
  using Mma = decltype(cute::SM90::GMMA::rs_op_selector<Value, Value, float, Shape>());
  constexpr uint64_t kLayout = uint64_t{1} << 62 | uint64_t{8 * 128 / 16} << 32;
  [&]<int... kIndices>(std::integer_sequence<int, kIndices...>) {
    Mma::fma(rows[0], rows[1], rows[2], rows[3], kLayout | columns, sums[kIndices]...,
             accumulate ? cute::SM90::GMMA::ScaleOut::One : cute::SM90::GMMA::ScaleOut::Zero);
  }(std::make_integer_sequence<int, kColumns / 2>{});
}

template <class T>
class Mainloop {
  using Rows = uint32_t[kStepK / 16][4];  // a thread's share of a step's wgmmas
  static constexpr int kStepGroups = kStepK / kGroup;

 public:
  __device__ __forceinline__ Mainloop(const Arguments& args, int warp)
      : args_(args), words_(args.layout.scales + (warp * 16 * kChunkBlocks + lane_index()) * 4) {
    // ldmatrix takes the address of 16 bytes from each lane. A stage's rows are swizzled over their width.
    constexpr int kRowBytes = T::kWeightRowBytes;
    const unsigned row = warp * 16 + lane_index() % 16, swizzle = kRowBytes == 128 ? row % 8 : row / 2 % 4;
    rows_ = (T::kWideWeights ? 0 : T::kTokenBytes) + row * kRowBytes + (lane_index() / 16 ^ swizzle) * 16;
    const int writers = args.plan.cluster_rows * args.plan.cluster_columns;
    const uint32_t own = address_of(barriers().stage_free);
    writer_barriers_ = lane_index() >= writers ? 0
                       : writers == 1          ? own
                                               : cute::set_block_rank(own, lane_index());
  }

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
        widen(rows, loaded, half);
        if (T::kLoadsAhead && block + half < blocks) load(loaded, block + half, 1 - half);

        const int offset = T::kWideWeights ? T::kTokenBytes : step * T::kBoxBytes;
        multiply(sums, rows, first_stage() + multiplied_ * T::kStageBytes + offset, block > 0 || half > 0);
        cute::warpgroup_wait<1>();
        if (step == 0) release(previous);
        if (step == T::kStageSteps - 1) {
          previous = multiplied_;
          multiplied_ = !T::kLoadsAhead ? stage_.index : previous + 1 < args_.plan.stages ? previous + 1 : 0;
        }
      }
    }
    cute::warpgroup_wait<0>();
#pragma unroll
    for (float& sum : sums) cute::warpgroup_fence_operand(sum);
    release(previous);
  }

 private:
  // A step's rows as they lie in shared memory, group by group.
  using Loaded = std::conditional_t<T::kWideWeights, uint32_t[2][4], uint32_t[4]>[kStepGroups];

  __device__ __forceinline__ void load(Loaded& loaded, int block, int half) {
    if (!T::kWideWeights && half == 0) load_scales(block);
    const int step = half % T::kStageSteps;
    if (step == 0) stage_.wait_full(barriers().stage_full);
    // The thread's four bytes of each of its two rows, and then of their next 16 bytes.
    const auto load_32_bytes = [&](uint32_t (&words)[4], int index) {
      const char* from = first_stage() + stage_.index * T::kStageBytes + (rows_ ^ index * 32);
      cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(from), words[0], words[1],
                                    words[2], words[3]);
    };
#pragma unroll
    for (int group = 0; group < kStepGroups; ++group) {
      if constexpr (T::kWideWeights) {
        load_32_bytes(loaded[group][0], 2 * group), load_32_bytes(loaded[group][1], 2 * group + 1);
      } else {
        load_32_bytes(loaded[group], step * kStepGroups + group);
      }
    }
    if (step == T::kStageSteps - 1) stage_.advance(args_.plan.stages);
  }

  __device__ __forceinline__ void load_scales(int block) {
    if (block % kChunkBlocks == 0) {
      slot_.wait_full(barriers().chunk_full);
      const auto* words =
          reinterpret_cast<const uint32_t*>(first_stage() + words_ + slot_.index * T::kChunkBytes);
      chunk_[0] = words[0], chunk_[1] = words[8 * kChunkBlocks];
      warp_arrive(barriers().chunk_free[slot_.index]);
      slot_.advance(T::kScaleSlots);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) scales_[i] = __shfl_sync(~0u, chunk_[i], block, kChunkBlocks);
  }

  __device__ __forceinline__ void widen(Rows& rows, const Loaded& loaded, int half) const {
#pragma unroll
    for (int group = 0; group < kStepGroups; ++group) {
      if constexpr (T::kWideWeights) {
        quantize_and_widen(loaded[group], rows + 2 * group);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const __nv_bfloat162 factors = weight_factors(scales_[i % 2], half);
          const __nv_bfloat16 factor = group == 0 ? factors.x : factors.y;
          rows[2 * group + i / 2][i % 2] = widen_weights(loaded[group][i], 0, factor);
          rows[2 * group + i / 2][i % 2 + 2] = widen_weights(loaded[group][i], 1, factor);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kStepK / 4; ++i) cute::warpgroup_fence_operand(rows[i / 4][i % 4]);
  }

  __device__ __forceinline__ void multiply(Sums<T>& sums, Rows& rows, const char* columns,
                                           bool accumulate) const {
    const uint32_t address = (address_of(columns) & 0x3FFFF) / 16;
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kStepK / 16; ++i)
      wgmma<8 * T::kFragments>(sums, rows[i], address + 2 * i, accumulate || i > 0);
    cute::warpgroup_commit_batch();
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
  int words_, rows_;          // the thread's offsets in the first chunk and in a stage
  uint32_t writer_barriers_;  // 0 in lanes with no CTA to tell
  Cursor stage_, slot_;       // the next to be loaded
  int multiplied_ = 0;        // the next stage to be multiplied
  // For each of the thread's rows. A quad's lanes hold a K block of the chunk each.
  uint32_t chunk_[2], scales_[2];
};

}  // namespace fp8blk::sm90::widened
