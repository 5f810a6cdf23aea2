// A slab of 64 weights as wgmma's operand in registers. A warp upconverts 16 of them, a thread its group
// lane % 4 in two. The tokens are in the order of token_order.cuh.
#pragma once

#include "sm90/common/barriers.cuh"
#include "sm90/common/wgmma.cuh"
#include "sm90/mxfp4_gemm/token_order.cuh"
#include "sm90/mxfp4_gemm/upconvert.cuh"

namespace fp8blk::sm90::mxfp4 {

constexpr int kSteps = kBlockK / 32;       // wgmmas in a K block
constexpr int kFirstWarpgroupBarrier = 2;  // of four named barriers
using Operand = uint32_t[4];

// Four values for each fragment f: value i is of the thread's weight i / 2, and of the token
// 8 f + lane % 4 * 2 + i % 2.
template <int kWidth>
using Sums = float[kWidth / 2];

// partial (+)= 64 x 32 weights in registers times kWidth x 32 tokens, whose address is in units of 16 bytes.
template <int kWidth, class WeightCode = cutlass::float_e4m3_t>
__device__ __forceinline__ void wgmma_from_registers(Sums<kWidth>& partial, const uint32_t (&weights)[4],
                                                     uint32_t tokens, bool accumulate) {
  using Code = cutlass::float_e4m3_t;
  using Shape = cute::Shape<cute::_64, cute::Int<kWidth>, cute::_32>;
  using Mma = decltype(cute::SM90::GMMA::rs_op_selector<WeightCode, Code, float, Shape>());
  constexpr uint64_t kLayout = uint64_t{1} << 62 | uint64_t{8 * kBlockK / 16} << 32;
  [&]<int... kIndices>(std::integer_sequence<int, kIndices...>) {
    Mma::fma(weights[0], weights[1], weights[2], weights[3], kLayout | tokens, partial[kIndices]...,
             accumulate ? cute::SM90::GMMA::ScaleOut::One : cute::SM90::GMMA::ScaleOut::Zero);
  }(std::make_integer_sequence<int, kWidth / 2>{});
}

__device__ __forceinline__ void pin_operand(Operand& operand) {
#pragma unroll
  for (uint32_t& word : operand) cute::warpgroup_fence_operand(word);
}

// Starts the wgmmas of one K block. `group_at(i)` is the address of the thread's codes in its weight i.
template <int kWidth, class F>
__device__ __forceinline__ void start_slab(Sums<kWidth>& partial, const Table (&tables)[2], uint32_t tokens,
                                           F group_at) {
  Operand operands[kSteps];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const uint4 words = *reinterpret_cast<const uint4*>(group_at(i));
    const uint32_t codes[] = {words.x, words.y, words.z, words.w};
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      upconvert(codes[step], tables[i], operands[step][i], operands[step][2 + i]);
  }
#pragma unroll
  for (Operand& operand : operands) pin_operand(operand);
  pin(partial);
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kSteps; ++step)
    wgmma_from_registers<kWidth>(partial, operands[step], tokens + 2 * step, step > 0);
  cute::warpgroup_commit_batch();
}

// Undoes Tokens::shift.
__device__ __forceinline__ float4 unshifted(float4 scales, int shift) {
  const float factor = power_of_two(shift);
  return {scales.x * factor, scales.y * factor, scales.z * factor, scales.w * factor};
}

// `scales_at(first)` gives the scales of the lane's tokens among the 16 from `first` on, and `factor(weight,
// scale)` what multiplies a partial sum.
template <int kWidth, class Scales, class Factor>
__device__ __forceinline__ void promote(Sums<kWidth>& sums, Sums<kWidth>& partial, Scales scales_at,
                                        Factor factor) {
  pin(partial);
#pragma unroll
  for (int first = 0; first < kWidth; first += 16) {
    const float4 four = scales_at(first);
    const float scales[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < least(8, kWidth / 2); ++i) {
      float& sum = sums[first / 2 + i];
      sum = __fmaf_rn(factor(i / 2 % 2, scales[i / 4 * 2 + i % 2]), partial[first / 2 + i], sum);
    }
  }
}

template <int kWidth, class Scales>
__device__ __forceinline__ void promote_with_scales(Sums<kWidth>& sums, Sums<kWidth>& partial,
                                                    const float (&weight_scales)[2], Scales scales_at) {
  promote<kWidth>(sums, partial, scales_at,
                  [&](int weight, float scale) { return __fmul_rn(weight_scales[weight], scale); });
}

// The `threads` meet, and learn whether any of them says so.
__device__ __forceinline__ bool any_at_barrier(int barrier, int threads, bool own) {
  int any;
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.s32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"(barrier), "r"(threads), "r"(int{own})
               : "memory");
  return __any_sync(~0u, any);
}

// One weight's exponents in a K block, and what to upconvert them against.
struct BlockExponents {
  uint32_t word, top;
};

// Multiplies a K block and promotes with both scales: in one pass, or if some weight's exponents lie too far
// below its top, in a pass for each group. `start(partial, tables)` calls start_slab.
template <int kWidth, class ExponentsOf, class ScaleOf, class Start, class Scales>
__device__ __forceinline__ void multiply_any_exponents(Sums<kWidth>& sums, int warpgroup,
                                                       ExponentsOf exponents_of, ScaleOf scale_of,
                                                       Start start, Scales scales_at) {
  const int group = lane_index() % 4;
  const auto bits_of = [](BlockExponents own) { return drop_bits(drops_below(own.top, own.word)); };
  const bool is_scattered =
      any_at_barrier(kFirstWarpgroupBarrier + warpgroup, 128,
                     exceeds_drops(bits_of(exponents_of(0)) | bits_of(exponents_of(1))));
#pragma unroll 1
  for (int pass = 0; pass < (is_scattered ? 4 : 1); ++pass) {
    Table tables[2];
    float scales[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const BlockExponents own = exponents_of(i);  // again, since registers are scarce
      const uint32_t top = is_scattered ? byte_of(own.word, pass) : own.top;
      tables[i] =
          is_scattered && group != pass ? table_of_zeros() : table_for(top - byte_of(own.word, group));
      scales[i] = scale_of(top);
    }
    Sums<kWidth> partial;
    start(partial, tables);
    cute::warpgroup_wait<0>();
    promote_with_scales<kWidth>(sums, partial, scales, scales_at);
  }
}

}  // namespace fp8blk::sm90::mxfp4
