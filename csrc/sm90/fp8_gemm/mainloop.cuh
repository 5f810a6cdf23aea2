// The math warps' loop over K. The tensor cores sum at most 128 values of K; each such partial sum is
// then promoted, by one fp32 FMA with the product of its two scales, in the order of K. So all variants
// give the same bits, as long as K is not split.
#pragma once

#include "sm90/fp8_gemm/m_tail_sum.cuh"
#include "sm90/fp8_gemm/operands.cuh"

namespace fp8blk::sm90::fp8 {

// Ping-pong: makes warpgroups with one buffer start their wgmmas in turn. Left alone they share the tensor
// cores, finish together, and leave them idle while both promote. The largest tiles measure faster without.
template <class T>
class PingPong {
 public:
  __device__ __forceinline__ explicit PingPong(int group)
      : own_(recomputed_from(kFirstPingPongBarrier + group)),
        next_(recomputed_from(kFirstPingPongBarrier + (group + 1) % T::kMathGroups)) {
    if (group == T::kMathGroups - 1) pass();
  }

  __device__ __forceinline__ void wait() const {
    if constexpr (kNeeded) asm volatile("bar.sync %0, 256;" ::"r"(own_) : "memory");
  }
  __device__ __forceinline__ void pass() const {
    if constexpr (kNeeded) asm volatile("bar.arrive %0, 256;" ::"r"(next_) : "memory");
  }

 private:
  static constexpr bool kNeeded = T::kMathGroups > 1 && T::kBuffers == 1 && T::kSlabs == 1 && !T::kPaired;
  static_assert(kFirstPingPongBarrier + T::kMathGroups <= 16);
  const int own_, next_;
};

template <class T>
class Mainloop {
 public:
  __device__ __forceinline__ Mainloop(const Arguments& args, int warp)
      : operands_(args, warp), first_row_(unsigned(warp) / 4 * kSlabRows), ping_pong_(unsigned(warp) / 4) {}

  __device__ __forceinline__ void skip_token_scales(int count) { operands_.skip_token_scales(count); }

  // Sums `blocks` stages, skipping the slabs past the tile's first `live_rows` on the 64-row side.
  __device__ __forceinline__ void run(Accumulator<T>& sum, int blocks, int live_rows) {
    static_assert(T::kSlabs <= 2);
    begin_tile(sum);
    if (T::kSwapAB || T::kPaired || first_row_ + T::mma_row(0, T::kSlabs - 1) < live_rows) {
      multiply<T::kSlabs>(sum, blocks);
    } else if (T::kSlabs > 1 && !T::kSwiglu && first_row_ < live_rows) {
      multiply<1>(sum, blocks);
    } else {
#pragma unroll 1
      for (int block = 0; block < blocks; ++block) {
        if (block > 0 && block % T::kChunkBlocks == 0) operands_.release_chunk(), operands_.acquire_chunk();
        const uint32_t stage = operands_.acquire();
        for (int part = 0; part < T::kParts; ++part) ping_pong_.wait(), ping_pong_.pass();
        operands_.release(stage);
      }
    }
    operands_.release_chunk();
  }

  // The same for a whole tile, and its slice of the M tail.
  __device__ __forceinline__ void run_with_m_tail(Accumulator<T>& sum, MTailFragment& tail_sum, int blocks,
                                                  const MTailSlice& slice, int warp) {
    begin_tile(sum);
    if (first_row_ > 0 || slice.rows <= 0) {
      multiply<T::kSlabs>(sum, blocks);
    } else {
      multiply<T::kSlabs>(sum, blocks, MTailSum<T>(slice, warp, tail_sum));
    }
    operands_.release_chunk();
  }

 private:
  static constexpr int kPassAfter = 1;
  // With one buffer a warpgroup must get from its last wgmma to its next within the others' turn. Large tiles
  // then wait for the next stage while their own still run, though that holds this stage longer.
  static constexpr bool kAcquiresAhead =
      T::kBuffers == 1 && !T::kQuantizes && T::kMmaColumns >= 112 && T::kTokens * T::kWeights > 128 * 128;
  // ptxas puts the other buffer's promotion right after the first wgmma, where a long one holds up the rest.
  static constexpr bool kPromotesLast = T::kBuffers > 1 && T::kMmaColumns >= 112 && T::kParts == 1;

  __device__ __forceinline__ void begin_tile(Accumulator<T>& sum) const {
#pragma unroll
    for (int i = 0; i < T::kSlabs * T::kFragments * 4; ++i)
      sum[i / (T::kFragments * 4)][i % (T::kFragments * 4)] = 0;
    operands_.acquire_chunk();
  }

  template <bool kWithTail, class AnyTailSum>
  __device__ __forceinline__ void issue(float (&partial)[T::kFragments * 4], AnyTailSum& m_tail,
                                        uint32_t codes, int slab, int part) const {
    constexpr int kSteps = kBlockK / 32 / T::kParts, kRow = kBlockK / 16;
    const int half = T::kSwiglu ? slab : T::kPaired ? first_row_ / kSlabRows : 0;
    const uint32_t tokens = codes + T::kTokensAt / 16,
                   weights = codes + T::kWeightsAt / 16 + half * T::kMmaColumns * kRow;
    const uint32_t rows = (T::kSwapAB ? weights : tokens) +
                          ((T::kMathGroups > 1 && !T::kPaired ? first_row_ : 0) + T::mma_row(0, slab)) * kRow;
    pin(partial);
    if constexpr (kWithTail) m_tail.fence();
    ping_pong_.wait();
    cute::warpgroup_arrive();
    // First, or the other warpgroup's turn would have begun, and these would queue among its wgmmas.
    if constexpr (kWithTail) m_tail.issue(codes);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int along_k = 2 * (part * kSteps + step);
      wgmma<T::kMmaColumns>(partial, rows + along_k, (T::kSwapAB ? tokens : weights) + along_k, step > 0);
      // A wgmma is issued only as those before it end, so after the last it would be too late.
      if (step == least(kPassAfter, kSteps - 1)) ping_pong_.pass();
    }
    cute::warpgroup_commit_batch();
    if constexpr (kPromotesLast) operands_.end_basic_block();
  }

  // Steps through the partial sums of `blocks` stages, unrolled over a chunk of scales. A step is one slab's
  // wgmmas over one part of a K block, and its promotion:
  //
  //   acquire(0), load_scales(0), start(0)
  //   for each step but the last:
  //     factors = products of the step's scales;  load_scales(next)
  //     one buffer:   await(step), promote(step), acquire(next), start(next)   under the other groups' wgmmas
  //     two buffers:  acquire(next), await(step), start(next), promote(step)   under this group's own
  //   await(last), promote(last)
  //
  // Every wait is for all wgmmas: ptxas serializes a loop that leaves one running past a wait in its next
  // iteration.
  template <int kLiveSlabs, class AnyTailSum = NoMTailSum>
  __device__ __forceinline__ void multiply(Accumulator<T>& sum, int blocks, AnyTailSum m_tail = {}) {
    constexpr int kPerBlock = kLiveSlabs * T::kParts, kSteps = T::kChunkBlocks * kPerBlock,
                  kBuffers = T::kBuffers;
    constexpr bool kScalesLast = kBuffers == 1 && T::kQuantizes;  // they come with the stage
    static_assert(kSteps % kBuffers == 0);
    constexpr int kTailSlab = kLiveSlabs - 1;
    float partials[kBuffers][T::kFragments * 4];
    PartialScales<T> scales;
    uint32_t stage;

    const auto acquire = [&](int step) {
      if (step % kPerBlock == 0) stage = operands_.acquire();
    };
    const auto load_scales = [&](int step, int first_block) {
      scales = operands_.scales(stage, step % kLiveSlabs, first_block * T::kParts + step / kLiveSlabs);
      if (step % kLiveSlabs == kTailSlab)
        m_tail.load_scales(operands_.weight_scales(), first_block + step / kLiveSlabs);
    };
    const auto start = [&]<int kStep>(Constant<kStep>) {
      issue<kStep % kLiveSlabs == kTailSlab>(partials[kStep % kBuffers], m_tail, operands_.codes(stage),
                                             kStep % kLiveSlabs, kStep % kPerBlock / kLiveSlabs);
    };
    const auto await = [&]<int kStep>(Constant<kStep>) {
      cute::warpgroup_wait<0>();
      pin(partials[kStep % kBuffers]);
      if constexpr (kStep % kLiveSlabs == kTailSlab) m_tail.promote();
    };
    const auto promote = [&]<int kStep>(Constant<kStep>, const Factors<T>& factors, uint32_t its_stage) {
      if constexpr (kStep % kPerBlock == kPerBlock - 1) operands_.release(its_stage);
      factors.promote(sum[kStep % kLiveSlabs], partials[kStep % kBuffers]);
      pin(sum[kStep % kLiveSlabs]);
    };
    // Ends the running step and starts the next. Steps count from the chunk's block `first_block`.
    const auto advance = [&]<int kStep>(Constant<kStep> running, int first_block, bool whole_chunk) {
      constexpr Constant<kStep + 1> next;
      const uint32_t running_stage = stage;
      if constexpr (kAcquiresAhead) acquire(next);
      const Factors<T> factors(scales);
      const uint32_t tail_bits = kStep % kLiveSlabs == kTailSlab ? m_tail.make_factors() : 0;
      const bool ends_chunk = whole_chunk && next == kSteps;
      if (ends_chunk) operands_.release_chunk_after(scales.any_bits() | tail_bits), operands_.acquire_chunk();
      if constexpr (kBuffers > 1) acquire(next);
      if constexpr (!kScalesLast) load_scales(ends_chunk ? 0 : next, first_block);
      await(running);
      if constexpr (kBuffers > 1) {
        start(next), promote(running, factors, running_stage);
      } else if constexpr (kAcquiresAhead) {
        promote(running, factors, running_stage), start(next);
      } else {
        promote(running, factors, running_stage), acquire(next), start(next);
      }
      if constexpr (kScalesLast) load_scales(ends_chunk ? 0 : next, first_block);
    };
    const auto finish = [&]<int kBlocks>(Constant<kBlocks>, int first_block) {
      constexpr Constant<kBlocks * kPerBlock - 1> last;
      static_for<last>([&](auto step) { advance(step, first_block, false); });
      const Factors<T> factors(scales);
      m_tail.make_factors();
      await(last), promote(last, factors, stage);
    };

    acquire(0), load_scales(0, 0), start(Constant<0>{});
#pragma unroll 1
    for (; blocks > T::kChunkBlocks; blocks -= T::kChunkBlocks)
      static_for<kSteps>([&](auto step) { advance(step, 0, true); });

    constexpr int kRound = ceil_div(kBuffers, kPerBlock);  // blocks that use each buffer once
    int block = 0;
    if constexpr (T::kChunkBlocks > kRound) {
#pragma unroll 1
      for (; block + kRound < blocks; block += kRound)
        static_for<kRound * kPerBlock>([&](auto step) { advance(step, block, false); });
    }
    if (kRound == 1 || block + kRound == blocks) return finish(Constant<kRound>{}, block);
    finish(Constant<1>{}, block);
  }

  Operands<T> operands_;
  const int first_row_;
  const PingPong<T> ping_pong_;
};

}  // namespace fp8blk::sm90::fp8
