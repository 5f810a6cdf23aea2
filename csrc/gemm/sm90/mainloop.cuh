// The math warps' loop over K. The tensor cores sum at most 128 values of K; each such partial sum is
// then promoted, by one fp32 FMA with the product of its two scales, in the order of K. So all variants
// give the same bits, as long as K is not split.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cute/arch/mma_sm90.hpp>

#include "gemm/sm90/shared_memory.cuh"

namespace fp8blk::sm90 {

// partial (+)= a 64 x 32 slab times kColumns x 32, both K-major in shared memory with the 128-byte swizzle.
// Addresses are in units of 16 bytes.
template <int kColumns>
__device__ __forceinline__ void wgmma(float (&partial)[kColumns / 2], uint32_t slab, uint32_t columns,
                                      bool accumulate) {
  using Code = cutlass::float_e4m3_t;
  using Shape = cute::Shape<cute::_64, cute::Int<kColumns>, cute::_32>;
  using Mma = decltype(cute::SM90::GMMA::ss_op_selector<Code, Code, float, Shape>());
  constexpr uint64_t kLayout = uint64_t{1} << 62 | uint64_t{8 * kBlockK / 16} << 32;
  [&]<int... kIndices>(std::integer_sequence<int, kIndices...>) {
    Mma::fma(kLayout | slab, kLayout | columns, partial[kIndices]...,
             accumulate ? cute::SM90::GMMA::ScaleOut::One : cute::SM90::GMMA::ScaleOut::Zero);
  }(std::make_integer_sequence<int, kColumns / 2>{});
}

// Keeps the compiler from moving uses of the registers across the wgmma fence or wait next to it.
template <int kCount>
__device__ __forceinline__ void pin(float (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(registers[i]);
}

// The scales of a thread's share of one partial sum.
template <class T>
struct PartialScales {
  float rows[2];
  float columns[T::kSwapped ? 2 * T::kFragments : T::kWeightScales];

  __device__ __forceinline__ void load(const float* token_scales, const float* weight_scales, int mma_row) {
    const float* row_scales = (T::kSwapped ? weight_scales : token_scales) + mma_row + lane_index() / 4;
    rows[0] = row_scales[0], rows[1] = row_scales[8];
    if constexpr (T::kSwapped) {
#pragma unroll
      for (int f = 0; f < T::kFragments; ++f) {
        const float2 pair = reinterpret_cast<const float2*>(token_scales)[4 * f + lane_index() % 4];
        columns[2 * f] = pair.x, columns[2 * f + 1] = pair.y;
      }
    } else {
      const auto* aligned = static_cast<const float*>(__builtin_assume_aligned(weight_scales, 16));
#pragma unroll
      for (int i = 0; i < T::kWeightScales; ++i) columns[i] = aligned[i];
    }
  }

  __device__ __forceinline__ void promote(float (&sum)[T::kFragments * 4],
                                          const float (&partial)[T::kFragments * 4]) const {
#pragma unroll
    for (int i = 0; i < T::kFragments * 4; ++i) {
      const int column = T::kSwapped ? i / 4 * 2 + i % 2 : i / 4 * 8 / T::kWeightsPerScale;
      sum[i] = __fmaf_rn(__fmul_rn(rows[i / 2 % 2], columns[column]), partial[i], sum[i]);
    }
  }
};

template <class T>
class Mainloop {
 public:
  __device__ __forceinline__ Mainloop(const Arguments& args, int warp)
      : args_(args), shared_{args.layout}, warp_(warp) {
    const int writers = args.plan.cluster_rows * args.plan.cluster_columns;
    const uint32_t own = cute::cast_smem_ptr_to_uint(shared_.control().stage_free);
    writer_barriers_ = lane_index() >= writers ? 0
                       : writers == 1          ? own
                                               : cute::set_block_rank(own, lane_index());
    asm volatile("" : "+r"(writer_barriers_));  // keeps it in a register
  }

  // Sums `blocks` stages, skipping the slabs past the tile's first `live_rows` on the 64-row side.
  __device__ __forceinline__ void run(Accumulator<T>& sum, int blocks, int live_rows) {
#pragma unroll
    for (auto& slab : sum) {
#pragma unroll
      for (float& value : slab) value = 0;
    }
    const int first_row = warp_ / 4 * kSlabRows;
    if (T::kSwapped || first_row + T::mma_row(0, T::kSlabs - 1) < live_rows) {
      if constexpr (T::kUnroll > 1) {
#pragma unroll 1
        for (; blocks >= T::kUnroll; blocks -= T::kUnroll) multiply<T::kUnroll, T::kSlabs>(sum);
      }
#pragma unroll 1
      for (; blocks > 0; --blocks) multiply<1, T::kSlabs>(sum);
    } else if (T::kSlabs > 1 && first_row < live_rows) {
      static_assert(T::kSlabs <= 2);
#pragma unroll 1
      for (; blocks > 0; --blocks) multiply<1, 1>(sum);
    } else {
#pragma unroll 1
      for (; blocks > 0; --blocks) release(acquire());
    }
  }

 private:
  __device__ __forceinline__ int acquire() {
    stage_.wait_full(shared_.control().stage_full);
    const int index = stage_.index;
    stage_.advance(args_.plan.stages);
    return index;
  }

  // Lane i tells the i-th CTA that writes into this one's stages. A branch here would delay the promotion.
  __device__ __forceinline__ void release(int stage) const {
    __syncwarp();
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(
            writer_barriers_ + stage * int{sizeof(Barrier)}),
        "r"(writer_barriers_)
        : "memory");
  }

  __device__ __forceinline__ void issue(float (&partial)[T::kFragments * 4], int stage, int slab,
                                        int part) const {
    constexpr int kSteps = kBlockK / 32 / T::kParts, kRow = kBlockK / 16;
    const uint32_t tokens =
        (cute::cast_smem_ptr_to_uint(shared_bytes) & 0x3FFFF) / 16 + stage * (T::kCodeBytes / 16);
    const uint32_t weights = tokens + T::kTokens * kRow;
    const uint32_t rows = (T::kSwapped ? weights : tokens) + T::mma_row(warp_ / 4 * 4, slab) * kRow;
    pin(partial);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int along_k = 2 * (part * kSteps + step);
      wgmma<T::kMmaColumns>(partial, rows + along_k, (T::kSwapped ? tokens : weights) + along_k, step > 0);
    }
    cute::warpgroup_commit_batch();
  }

  // A software pipeline over the partial sums of kBlocks stages, T::kInFlight deep.
  template <int kBlocks, int kLiveSlabs>
  __device__ __forceinline__ void multiply(Accumulator<T>& sum) {
    constexpr int kPerBlock = kLiveSlabs * T::kParts, kPartials = kBlocks * kPerBlock;
    constexpr int kDepth = least(T::kInFlight, kPartials);
    float partials[kDepth][T::kFragments * 4];
    PartialScales<T> scales[kDepth];
    int stages[kBlocks] = {};
    static_for<kPartials + kDepth>([&](auto tick) {
      constexpr int kNext = decltype(tick)::value, kDone = kNext - kDepth, kBuffer = kNext % kDepth;
      if constexpr (kDone >= 0) {
        cute::warpgroup_wait<least(kDepth, kPartials - kDone) - 1>();
        pin(partials[kBuffer]);
        if constexpr (kDone % kPerBlock == kPerBlock - 1) release(stages[kDone / kPerBlock]);
        scales[kBuffer].promote(sum[kDone % kLiveSlabs], partials[kBuffer]);
        pin(sum[kDone % kLiveSlabs]);
      }
      if constexpr (kNext < kPartials) {
        constexpr int kSlab = kNext % kLiveSlabs, kPart = kNext % kPerBlock / kLiveSlabs;
        if constexpr (kNext % kPerBlock == 0) stages[kNext / kPerBlock] = acquire();
        const int stage = stages[kNext / kPerBlock];
        issue(partials[kBuffer], stage, kSlab, kPart);
        scales[kBuffer].load(shared_.token_scales(stage, kPart), shared_.weight_scales(stage, kPart),
                             T::mma_row(warp_, kSlab));
      }
    });
  }

  const Arguments& args_;
  const Shared<T> shared_;
  const int warp_;
  Cursor stage_;
  uint32_t writer_barriers_;  // 0 in lanes with no CTA to tell
};

}  // namespace fp8blk::sm90
