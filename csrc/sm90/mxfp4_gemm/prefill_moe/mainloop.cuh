// The math warps' loop over K. A warpgroup has a slab of 64 weights. For each K block it upconverts them into
// registers once, and then multiplies and promotes the tile's tokens in up to three runs.
//
// The codes become e5m2, whose range lets one top serve all of a weight's K. So promotion multiplies only by
// the tokens' scales. A slab with a scattered weight takes a pass for each group instead.
#pragma once

#include "sm90/mxfp4_gemm/prefill_moe/shared_memory.cuh"
#include "sm90/mxfp4_gemm/slab.cuh"

namespace fp8blk::sm90::mxfp4::prefill_moe {

using Operands = Operand[kSteps];
using TileSums = Sums<kMostTokens>;

// As table_for(), in e5m2.
__device__ __forceinline__ Table wide_table_for(uint32_t drop) {
  return {0xF2F0EC80 - drop * 0x04040400, 0xFAF8F6F4 - drop * 0x04040404};
}

// A branch that is never taken. ptxas moves nothing across it.
__device__ __forceinline__ void end_basic_block(int nonzero) {
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %0, 0; AGAIN: @p nanosleep.u32 1; @p bra.uni AGAIN; }" ::"r"(nonzero)
      : "memory");
}

template <bool kGathers>
class Mainloop {
 public:
  __device__ __forceinline__ Mainloop(const Arguments& args, int warp)
      : args_(args), warpgroup_(warp / 4), stage_free_(address_in(lane_index() % 2, shared().stage_free)) {
    if (warpgroup_ == 1) pass_turn();
  }

  // Gives what the sums of the thread's two weights are yet to be multiplied by.
  __device__ __forceinline__ float2 run(TileSums& sums, int blocks, int width, bool is_up) {
    is_up_ = is_up;
    cursor_.wait_full(shared().stage_full);
    const uint8_t* tops = stage().tops;
    const uchar2 two = reinterpret_cast<const uchar2*>(tops)[threadIdx.x / 128 * 32 + lane_index()];
    tops_[0] = tops[first_weight()], tops_[1] = tops[first_weight() + 8];
    load_groups();
    if (__any_sync(~0u, two.x == kScattered || two.y == kScattered)) {
      multiply_by_groups(sums, blocks, width);
      return {1, 1};
    }
    multiply_in_width<1, kTokens / kRowMultiple>(sums, blocks, width / kRowMultiple);
    const auto scale = [](uint32_t top) { return __uint_as_float((top - kRaise + kScaleShift) << 23); };
    return {scale(tops_[0]), scale(tops_[1])};
  }

  // After run(), which has waited for the first. The storing warp frees them.
  __device__ __forceinline__ ResultStages take_stages_for_results() {
    Stage* first = &stage();
    cursor_.advance(args_.stages);
    Stage* second = &stage();
    cursor_.wait_full(shared().stage_full);
    cursor_.advance(args_.stages);
    return {first, second};
  }

 private:
  static constexpr int kTokens = most_tile_rows(kGathers);

  // The codes and exponents of the thread's group in its two weights.
  struct Groups {
    uint4 codes[2];
    uint32_t exponents[2];
  };

  static __device__ __forceinline__ int first_weight() { return threadIdx.x / 32 * 16 + lane_index() / 4; }

  __device__ __forceinline__ Stage& stage() const { return stage_at(args_, cursor_.index); }

  __device__ __forceinline__ void fence_gathered_tokens() const {
    if (kGathers && is_up_) cutlass::arch::fence_view_async_shared();  // cp.async wrote them
  }

  // Ping-pong: in each K block the warpgroups start their wgmmas in turn. Wide tiles measure faster without.
  __device__ __forceinline__ void wait_for_turn() const {
    if constexpr (kGathers)
      asm volatile("bar.sync %0, 256;" ::"r"(kFirstPingPongBarrier + warpgroup_) : "memory");
  }
  __device__ __forceinline__ void pass_turn() const {
    if constexpr (kGathers)
      asm volatile("bar.arrive %0, 256;" ::"r"(kFirstPingPongBarrier + 1 - warpgroup_) : "memory");
  }

  static __device__ constexpr int runs_of(int width) { return width <= 144 ? 1 : width <= 256 ? 2 : 3; }

  __device__ __forceinline__ void load_groups() {
    const int group = threadIdx.x / 32 * 64 + lane_index();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      groups_.codes[i] = reinterpret_cast<const uint4*>(stage().codes)[group + 32 * i];
      groups_.exponents[i] = stage().exponents[group + 32 * i];
    }
  }

  // After a tile's last K block comes a stage for results, of which this reads leftovers.
  __device__ __forceinline__ void load_next_groups() {
    cursor_.advance(args_.stages);
    cursor_.wait_full(shared().stage_full);
    load_groups();
  }

  __device__ __forceinline__ void upconvert_groups(Operands& operands, const Table (&tables)[2]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint4& codes = groups_.codes[i];
      const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        upconvert(words[step], tables[i], operands[step][i], operands[step][2 + i]);
    }
#pragma unroll
    for (Operand& operand : operands) pin_operand(operand);
  }

  template <int kWidth, bool kTakesTurn>
  __device__ __forceinline__ void start(Sums<kWidth>& partial, const Operands& operands, Stage& stage,
                                        int first) const {
    const uint32_t tokens = wgmma_address(stage.rows()) + first * (kBlockK / 16);
    pin(partial);
    if constexpr (kTakesTurn) wait_for_turn();
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      wgmma_from_registers<kWidth, cutlass::float_e5m2_t>(partial, operands[step], tokens + 2 * step,
                                                          step > 0);
      if (kTakesTurn && step == 1) pass_turn();
    }
    cute::warpgroup_commit_batch();
  }

  // An arrival can overtake loads (see warp_arrive_after). So a stage is freed only past the loop's branch,
  // by when promotion has used the scales that came from it.
  __device__ __forceinline__ void release(int index) const {
    __syncwarp();
    arrive_if(lane_index() < 2 && index >= 0, stage_free_ + index * sizeof(Barrier));
  }

  // The scales of the lane's tokens among the 16 from `first` on.
  static __device__ __forceinline__ float4 scales_of(const Stage& stage, int first) {
    return reinterpret_cast<const float4*>(stage.scales + first)[lane_index() % 4];
  }

  template <int kLeast, int kMost>
  __device__ __forceinline__ void multiply_in_width(TileSums& sums, int blocks, int units) {
    constexpr int kMiddle = (kLeast + kMost) / 2;
    if constexpr (kLeast == kMost) {
      multiply<kLeast * kRowMultiple>(sums, blocks);
    } else if (units <= kMiddle) {
      multiply_in_width<kLeast, kMiddle>(sums, blocks, units);
    } else {
      multiply_in_width<kMiddle + 1, kMost>(sums, blocks, units);
    }
  }

  template <int kWidth>
  __device__ __forceinline__ void multiply(TileSums& sums, int blocks) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) sums[i] = 0;
    int held = -1;  // the stage that is yet to be freed
#pragma unroll 1
    do {
      Operands operands;
      upconvert_groups(operands, {wide_table_for(tops_[0] - groups_.exponents[0]),
                                  wide_table_for(tops_[1] - groups_.exponents[1])});
      fence_gathered_tokens();
      const int index = cursor_.index;
      multiply_runs<kWidth, 0, runs_of(kWidth)>(sums, operands, stage(), held);
      held = index;
    } while (--blocks > 0);
    release(held);
#pragma unroll
    for (int i = kWidth / 2; i < kTokens / 2; ++i) sums[i] = 0;  // left unset, they would count as live
  }

  // As a local constant, kRunWidth crashes nvcc 12.4.
  template <int kWidth, int kFirst, int kRuns,
            int kRunWidth = round_up(ceil_div(kWidth - kFirst, kRuns), kRowMultiple)>
  __device__ __forceinline__ void multiply_runs(TileSums& sums, const Operands& operands, Stage& stage,
                                                int held) {
    constexpr bool kIsLast = kRuns == 1;
    // As many of the scales as registers allow are loaded while the wgmmas run.
    constexpr int kOtherRegisters = kIsLast ? 44 : 36;  // operands, addresses, and the next groups
    constexpr int kEarly =
        clamped((kMathRegisters<kGathers> - kOtherRegisters - (kWidth + kRunWidth) / 2) / 4, 2, 8);
    Sums<kRunWidth> partial;
    start<kRunWidth, /*kTakesTurn=*/kFirst == 0>(partial, operands, stage, kFirst);
    if constexpr (kFirst == 0) release(held);
    float4 early[kEarly];
#pragma unroll
    for (int i = 0; i < least(kEarly, kRunWidth / 16); ++i) early[i] = scales_of(stage, kFirst + 16 * i);
    if constexpr (kIsLast) load_next_groups();
    cute::warpgroup_wait<0>();
    auto& own = reinterpret_cast<Sums<kRunWidth>&>(sums[kFirst / 2]);
    promote<kRunWidth>(
        own, partial,
        [&](int first) {
          return first / 16 < kEarly ? early[first / 16 % kEarly] : scales_of(stage, kFirst + first);
        },
        [](int, float scale) { return scale; });
    pin(own);
    if constexpr (!kIsLast) {
      end_basic_block(args_.stages);  // or the next run would start with a second buffer of partial sums
      multiply_runs<kWidth, kFirst + kRunWidth, kRuns - 1>(sums, operands, stage, held);
    }
  }

  // For any exponents. In each pass the other groups are zeros.
  __device__ __forceinline__ void multiply_by_groups(TileSums& sums, int blocks, int width) {
#pragma unroll
    for (float& sum : sums) sum = 0;
#pragma unroll 1
    do {
      fence_gathered_tokens();
      wait_for_turn(), pass_turn();
#pragma unroll 1
      for (int pass = 0; pass < 4; ++pass) {
        const Table table = lane_index() % 4 == pass ? wide_table_for(kRaise) : table_of_zeros();
        Operands operands;
        upconvert_groups(operands, {table, table});
        const auto scale_of = [&](int i) {
          // The huge exponent of a group of zeros must not make the factor overflow.
          const bool counts = groups_.exponents[i] == 255 || !holds_zeros(groups_.codes[i]);
          return __shfl_sync(~0u, counts ? exponent_to_float(groups_.exponents[i]) : 0, pass, 4);
        };
        const float weight_scales[] = {scale_of(0), scale_of(1)};
#pragma unroll
        for (int first = 0; first < kTokens; first += kRowMultiple) {
          if (first >= width) break;
          Sums<kRowMultiple> partial;
          start<kRowMultiple, /*kTakesTurn=*/false>(partial, operands, stage(), first);
          cute::warpgroup_wait<0>();
          promote_with_scales<kRowMultiple>(
              reinterpret_cast<Sums<kRowMultiple>&>(sums[first / 2]), partial, weight_scales,
              [&](int) { return unshifted(scales_of(stage(), first), kScaleShift); });
        }
      }
      release(cursor_.index);
      load_next_groups();
    } while (--blocks > 0);
  }

  const Arguments& args_;
  const int warpgroup_;
  const uint32_t stage_free_;  // in the CTA that the lane tells
  Cursor cursor_;
  bool is_up_;
  Groups groups_;
  uint32_t tops_[2];
};

}  // namespace fp8blk::sm90::mxfp4::prefill_moe
