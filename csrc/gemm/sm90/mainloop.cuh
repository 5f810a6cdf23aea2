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
  static constexpr int kRows = T::kSwapped && T::kWeightsPerScale > 1 ? 1 : 2;
  float rows[kRows];
  float columns[T::kSwapped ? 2 * T::kFragments : T::kWeightScales];

  // Where a thread's first scales lie among a tile's.
  static __device__ __forceinline__ int first_token(int warp) {
    return T::kSwapped ? lane_index() % 4 * 2 : warp * 16 + lane_index() / 4;
  }
  static __device__ __forceinline__ int first_weight(int warp) {
    return !T::kSwapped ? 0 : kRows == 1 ? warp / 4 : warp * 16 + lane_index() / 4;
  }

  __device__ __forceinline__ void load(const float* tokens, const float* weights, int slab) {
    const float* own =
        T::kSwapped ? weights + T::mma_row(0, slab) / T::kWeightsPerScale : tokens + T::mma_row(0, slab);
#pragma unroll
    for (int i = 0; i < kRows; ++i) rows[i] = own[8 * i];
    if constexpr (T::kSwapped) {
#pragma unroll
      for (int f = 0; f < T::kFragments; ++f) {
        const float2 pair = reinterpret_cast<const float2*>(tokens)[4 * f];
        columns[2 * f] = pair.x, columns[2 * f + 1] = pair.y;
      }
    } else if constexpr (T::kWeightScales > 2) {
#pragma unroll
      for (int i = 0; i < T::kWeightScales; ++i) {
        const float4 quad = reinterpret_cast<const float4*>(weights)[i / 4];
        columns[i] = i % 4 == 0 ? quad.x : i % 4 == 1 ? quad.y : i % 4 == 2 ? quad.z : quad.w;
      }
    } else {
#pragma unroll
      for (int i = 0; i < T::kWeightScales; ++i) columns[i] = weights[i];
    }
  }
};

// What a partial sum is multiplied by. The products of the scales are made ahead of the promotion, unless
// every value has its own.
template <class T>
class Factors {
  using Scales = PartialScales<T>;
  static constexpr int kColumns = sizeof(Scales::columns) / sizeof(float);
  static constexpr bool kAhead = !T::kSwapped || Scales::kRows == 1;

 public:
  __device__ __forceinline__ explicit Factors(const Scales& scales) : scales_(scales) {
    if constexpr (kAhead) {
#pragma unroll
      for (int i = 0; i < Scales::kRows * kColumns; ++i) products_[i] = product(i / kColumns, i % kColumns);
      pin(products_);
    }
  }

  __device__ __forceinline__ void promote(float (&sum)[T::kFragments * 4],
                                          const float (&partial)[T::kFragments * 4]) const {
#pragma unroll
    for (int i = 0; i < T::kFragments * 4; ++i) {
      const int row = i / 2 % Scales::kRows,
                column = T::kSwapped ? i / 4 * 2 + i % 2 : i / 4 * 8 / T::kWeightsPerScale;
      sum[i] =
          __fmaf_rn(kAhead ? products_[row * kColumns + column] : product(row, column), partial[i], sum[i]);
    }
  }

 private:
  __device__ __forceinline__ float product(int row, int column) const {
    return __fmul_rn(scales_.rows[row], scales_.columns[column]);
  }

  Scales scales_;
  float products_[Scales::kRows * kColumns];
};

// The math warps' way round the stages and the chunks of scales. With small tiles their instruction count
// sets the pace, so every address is kept running instead of being worked out from an index.
template <class T>
class Operands {
 public:
  __device__ __forceinline__ Operands(const Arguments& args, int warp)
      : args_(args), shared_{args.layout}, warp_(warp) {
    const int writers = args.plan.cluster_rows * args.plan.cluster_columns;
    const uint32_t own = cute::cast_smem_ptr_to_uint(control_block().stage_free);
    writer_barriers_ = recomputed_from(lane_index() >= writers ? 0
                                       : writers == 1          ? own
                                                               : cute::set_block_rank(own, lane_index()));
  }

  struct Stage {
    int index;
    uint32_t codes;  // as wgmma takes an address
  };

  __device__ __forceinline__ Stage acquire() {
    next_.wait_full(control_block().stage_full);
    const Stage stage{next_.index, next_codes_};
    next_.advance(args_.plan.stages);
    next_codes_ = next_.index == 0 ? first_codes() : next_codes_ + T::kCodeBytes / 16;
    return stage;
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

  // A tile starts with a chunk of its own, and gives up its last one however little it used.
  __device__ __forceinline__ void acquire_chunk() {
    chunk_.wait_full(control_block().chunk_full);
    token_scales_ = shared_.token_scales(chunk_.index) + PartialScales<T>::first_token(warp_);
    weight_scales_ = shared_.weight_scales(chunk_.index) + PartialScales<T>::first_weight(warp_);
    blocks_left_in_chunk_ = T::kChunkBlocks;
  }

  __device__ __forceinline__ void release_chunk() {
    warp_arrive(control_block().chunk_free[chunk_.index]);
    chunk_.advance(kChunkSlots);
  }

  __device__ __forceinline__ void next_block_of_scales() {
    token_scales_ += T::kParts * T::kTokens, weight_scales_ += T::kParts * T::kWeightScaleSlots;
    if (__builtin_expect(--blocks_left_in_chunk_ == 0, 0)) release_chunk(), acquire_chunk();
  }

  // The variants that quantize find their token scales in the stage, and so must have acquired it.
  __device__ __forceinline__ void load_scales(PartialScales<T>& scales, int stage, int slab, int part) const {
    const float* tokens =
        T::kQuantizes ? shared_.made_scales(stage) + PartialScales<T>::first_token(warp_) : token_scales_;
    scales.load(tokens + part * T::kTokens, weight_scales_ + part * T::kWeightScaleSlots, slab);
  }

 private:
  static __device__ __forceinline__ uint32_t first_codes() {
    return (cute::cast_smem_ptr_to_uint(stages()) & 0x3FFFF) / 16;
  }

  const Arguments& args_;
  const Shared<T> shared_;
  const int warp_;
  uint32_t writer_barriers_;  // 0 in lanes with no CTA to tell
  Cursor next_, chunk_;
  uint32_t next_codes_ = first_codes();
  const float *token_scales_, *weight_scales_;
  int blocks_left_in_chunk_;
};

// Makes warpgroups with one buffer start their wgmmas in turn. Left alone they share the tensor cores, finish
// together, and leave them idle while both promote.
template <class T>
class Turns {
 public:
  __device__ __forceinline__ explicit Turns(int group)
      : own_(recomputed_from(kFirstBarrier + group)),
        next_(recomputed_from(kFirstBarrier + (group + 1) % T::kMathGroups)) {
    if (group == T::kMathGroups - 1) pass();
  }

  __device__ __forceinline__ void wait() const {
    if constexpr (kNeeded) asm volatile("bar.sync %0, 256;" ::"r"(own_) : "memory");
  }
  __device__ __forceinline__ void pass() const {
    if constexpr (kNeeded) asm volatile("bar.arrive %0, 256;" ::"r"(next_) : "memory");
  }
  // For slabs with no live rows.
  __device__ __forceinline__ void skip(int turns) const {
#pragma unroll
    for (int i = 0; i < turns; ++i) wait(), pass();
  }

 private:
  static constexpr bool kNeeded = T::kMathGroups > 1 && T::kBuffers == 1;
  static constexpr int kFirstBarrier = 2;  // after __syncthreads' and sync_math_warps'
  const int own_, next_;
};

template <class T>
class Mainloop {
 public:
  __device__ __forceinline__ Mainloop(const Arguments& args, int warp)
      : operands_(args, warp), first_row_(unsigned(warp) / 4 * kSlabRows), turns_(unsigned(warp) / 4) {}

  // Sums `blocks` stages, skipping the slabs past the tile's first `live_rows` on the 64-row side.
  __device__ __forceinline__ void run(Accumulator<T>& sum, int blocks, int live_rows) {
    static_assert(T::kSlabs <= 2);
#pragma unroll
    for (int i = 0; i < T::kSlabs * T::kFragments * 4; ++i)
      sum[i / (T::kFragments * 4)][i % (T::kFragments * 4)] = 0;
    operands_.acquire_chunk();
    if (T::kSwapped || first_row_ + T::mma_row(0, T::kSlabs - 1) < live_rows) {
      constexpr int kRound = ceil_div(T::kBuffers, T::kSlabs * T::kParts);  // blocks that use each buffer
      static_assert(kRound <= 2);
      if (kRound > 1 && blocks % 2 == 1) {
        multiply<T::kSlabs, 1>(sum, 1);
        if (blocks > 1) operands_.next_block_of_scales();
      }
      if (blocks >= kRound) multiply<T::kSlabs, kRound>(sum, unsigned(blocks) / kRound);
    } else if (T::kSlabs > 1 && first_row_ < live_rows) {
      multiply<1, 1>(sum, blocks);
    } else {
#pragma unroll 1
      for (int block = 0; block < blocks; ++block) {
        if (block > 0) operands_.next_block_of_scales();
        const int stage = operands_.acquire().index;
        turns_.skip(T::kSlabs);
        operands_.release(stage);
      }
    }
    operands_.release_chunk();
  }

 private:
  __device__ __forceinline__ void issue(float (&partial)[T::kFragments * 4], uint32_t tokens, int slab,
                                        int part) const {
    constexpr int kSteps = kBlockK / 32 / T::kParts, kRow = kBlockK / 16;
    const uint32_t weights = tokens + T::kTokenBytes / 16;
    const uint32_t rows = (T::kSwapped ? weights : tokens) +
                          ((T::kMathGroups > 1 ? first_row_ : 0) + T::mma_row(0, slab)) * kRow;
    pin(partial);
    turns_.wait();
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int along_k = 2 * (part * kSteps + step);
      wgmma<T::kMmaColumns>(partial, rows + along_k, (T::kSwapped ? tokens : weights) + along_k, step > 0);
    }
    cute::warpgroup_commit_batch();
    turns_.pass();
  }

  // Steps through the partial sums of `rounds` times kBlocks stages. Whatever a warpgroup does between one
  // wgmma's end and the next one's start is lost to the tensor cores, so the loop branches, and changes
  // chunks, while a wgmma runs. With two buffers the promotion happens then too. Every wait is for all
  // wgmmas: ptxas serializes a loop that leaves one running past a wait in its next iteration.
  template <int kLiveSlabs, int kBlocks>
  __device__ __forceinline__ void multiply(Accumulator<T>& sum, int rounds) {
    constexpr int kPerBlock = kLiveSlabs * T::kParts, kSteps = kBlocks * kPerBlock,
                  kBuffers = least(T::kBuffers, kSteps);
    static_assert(kSteps % kBuffers == 0 && (!T::kQuantizes || T::kBuffers > 1));
    float partials[kBuffers][T::kFragments * 4];
    PartialScales<T> scales;
    typename Operands<T>::Stage stage;

    const auto acquire = [&](int step) {
      if (step % kPerBlock == 0) stage = operands_.acquire();
    };
    const auto scales_of = [&](int step) {
      PartialScales<T> loaded;
      operands_.load_scales(loaded, stage.index, step % kLiveSlabs, step % kPerBlock / kLiveSlabs);
      return loaded;
    };
    const auto start = [&]<int kStep>(Constant<kStep>) {
      issue(partials[kStep % kBuffers], stage.codes, kStep % kLiveSlabs, kStep % kPerBlock / kLiveSlabs);
      turns_.skip(T::kSlabs - kLiveSlabs);
    };
    const auto await = [&]<int kStep>(Constant<kStep>) {
      cute::warpgroup_wait<0>();
      pin(partials[kStep % kBuffers]);
    };
    const auto promote = [&]<int kStep>(Constant<kStep>, const Factors<T>& factors, int its_stage) {
      if constexpr (kStep % kPerBlock == kPerBlock - 1) operands_.release(its_stage);
      factors.promote(sum[kStep % kLiveSlabs], partials[kStep % kBuffers]);
      pin(sum[kStep % kLiveSlabs]);
    };
    const auto advance = [&]<int kStep>(Constant<kStep> running) {
      constexpr Constant<(kStep + 1) % kSteps> next;
      const int running_stage = stage.index;
      const Factors<T> factors(scales);
      if constexpr (next % kPerBlock == 0) operands_.next_block_of_scales();
      if constexpr (kBuffers > 1) acquire(next);
      scales = scales_of(next);
      await(running);
      if constexpr (kBuffers > 1) {
        start(next), promote(running, factors, running_stage);
      } else {
        promote(running, factors, running_stage), acquire(next), start(next);
      }
    };

    acquire(0), scales = scales_of(0), start(Constant<0>{});
#pragma unroll 1
    for (; rounds > 1; --rounds) static_for<kSteps>(advance);
    static_for<kSteps - 1>(advance);
    const Factors<T> factors(scales);
    await(Constant<kSteps - 1>{}), promote(Constant<kSteps - 1>{}, factors, stage.index);
  }

  Operands<T> operands_;
  const int first_row_;
  const Turns<T> turns_;
};

}  // namespace fp8blk::sm90
