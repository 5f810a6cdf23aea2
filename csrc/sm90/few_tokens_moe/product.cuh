// One product of a CTA. Each warp multiplies 16 weight rows by one token, with the GEMM's arithmetic, bit for
// bit. A warpgroup has a ring of stages, which its warps fill themselves:
//
//   buffer   is ready at                            is free at
//   stage    its barrier: each warp, and its bytes  a meeting of the warpgroup, after its wgmmas
//   tokens   a meeting of the CTA                   (written once)
#pragma once

#include "common/launch.cuh"
#include "quantize/encode.cuh"
#include "sm90/common/tma.cuh"
#include "sm90/common/wgmma.cuh"
#include "sm90/few_tokens_moe/few_tokens_moe.h"

namespace fp8blk::sm90::few_tokens_moe {

constexpr int kStageBlocks = 2, kBoxBytes = kWarpRows * kBlockK, kSlabBytes = 4 * kBoxBytes,
              kStageBytes = kStageBlocks * kSlabBytes;
constexpr int kMaxRing = 8, kMaxGroups = kMaxTopK / 4;

struct alignas(16) Control {
  Barrier full[kMaxGroups][kMaxRing];
  uint32_t largest[kMaxTopK];  // each token's largest magnitude, if it has one scale
  int experts[kMaxTopK];
  float weights[kMaxTopK], results[kMaxTopK][kWarpRows];
};

// Shared memory holds the warpgroups' rings, the tokens' codes, their scales, the warps' scales and Control.
//
// A warpgroup's tokens lie without a swizzle, in turns of 16 codes. wgmma always takes 8 tokens: in the place
// of those that are missing it reads later codes, which reach no result.
struct Product {
  CUtensorMap weights;
  View scales;
  int n, k, blocks, stages, ring;
  int steps;      // promotions in all stages
  int turn;       // tokens that take turns
  int box_warps;  // 4 if a warpgroup's rows are neighbours, which its first warp then loads; otherwise 1
  int group_lanes;
  int codes_at, scales_at, warp_scales_at, control_at;
  Divisor by_block_n, by_block_k, by_blocks;
  bool has_whole_rows, scales_columns;

  __device__ __forceinline__ Control& control() const {
    return *reinterpret_cast<Control*>(shared_bytes + control_at);
  }

  __device__ __forceinline__ char* codes(unsigned token) const {
    return shared_bytes + codes_at + token / 4 * turn * stages * kStageBlocks * kBlockK + token % 4 * kStrip;
  }

  __device__ __forceinline__ float* token_scales(int token) const {
    return reinterpret_cast<float*>(shared_bytes + scales_at) + token * steps;
  }

  // The whole CTA calls.
  template <class Arguments>
  __device__ __forceinline__ void set_up(const Arguments& args) const {
    if (threadIdx.x < kMaxGroups * kMaxRing) {
      control().full[threadIdx.x / kMaxRing][threadIdx.x % kMaxRing].init(4 / box_warps);
      cutlass::arch::fence_barrier_init();
    } else if (threadIdx.x - 64 < kMaxTopK) {
      control().largest[threadIdx.x - 64] = 0;
      if (threadIdx.x == 64) prefetch_descriptor(&weights);
    } else if (threadIdx.x >= 96 && (threadIdx.x - 96) * 64 < sizeof(Arguments)) {
      // The first use of each line of the arguments misses the constant cache.
      *reinterpret_cast<volatile int*>(control().results) =
          reinterpret_cast<const int*>(&args)[(threadIdx.x - 96) * 16];
    }
    __syncthreads();
  }
};

// Quantizes the first `blocks` K blocks of the CTA's tokens, of which `load(token, column, values)` makes a
// strip. The whole CTA calls.
template <int kParts, class Load>
__device__ __forceinline__ void quantize_tokens(const Product& product, int blocks, ScaleFormat format,
                                                Load load) {
  constexpr int kLanes = kBlockK / kStrip, kPartLanes = kLanes / kParts;
  const bool has_whole_rows = kParts == 1 && product.has_whole_rows;
#pragma unroll 1
  for (int measuring = has_whole_rows; measuring >= 0; --measuring) {
#pragma unroll 1
    for (unsigned first = threadIdx.x / 32 * 32; first < blocks * kLanes; first += blockDim.x) {
      const unsigned block = min((first + lane_index()) / kLanes, blocks - 1u),
                     token = product.by_blocks.divide(block);
      const unsigned strip = (block - token * product.blocks) * kLanes + threadIdx.x % kLanes;
      Strip values;
      load(token, strip * kStrip, values);
      float amax = 0;
#pragma unroll
      for (const float value : values) amax = max_or_nan(amax, fabsf(value));
      amax = max_over_lanes(amax, kParts == 1 ? kLanes : product.group_lanes);
      uint32_t& largest = product.control().largest[token];
      if (measuring) {
        if (strip % kLanes == 0) atomicMax(&largest, __float_as_uint(amax));
        continue;
      }
      const float scale = scale_for</*kTinyScales=*/false>(has_whole_rows ? __uint_as_float(largest) : amax,
                                                           kDefaultEps, format);
      const uint4 codes = encode_strip</*kTinyScales=*/false>(values, scale);
      if (first + lane_index() >= blocks * kLanes) continue;
      reinterpret_cast<uint4*>(product.codes(token))[strip * product.turn] = codes;
      if (strip % kPartLanes == 0) product.token_scales(token)[strip / kPartLanes] = scale;
    }
    cutlass::arch::fence_view_async_shared();
    __syncthreads();
  }
}

// A warp's 16 rows, from `row` on, of an expert's weight. With a negative expert it only keeps the others
// company.
template <int kParts>
class WarpRows {
 public:
  // Starts the loads.
  __device__ __forceinline__ WarpRows(const Product& product, int warp, int expert, int row,
                                      bool multiplies = true)
      : product_(product), warp_(warp), expert_(expert), row_(row) {
    // First, or it would queue behind the weights.
    if (expert >= 0) own_bits_ = scale_bits(lane_index());
    if (multiplies && (warp & (product.box_warps - 1)) == 0 && cute::elect_one_sync()) {
#pragma unroll 1
      for (int stage = 0; stage < product.ring; ++stage) request(stage, stage);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void stage_scales() const {
    if (expert_ >= 0) {
#pragma unroll 1
      for (int step = lane_index(); step < product_.steps; step += 32) {
        warp_scales()[step] =
            product_.scales_columns
                ? 1
                : bits_to_float(step < 32 ? own_bits_ : scale_bits(step), product_.scales.element);
      }
    }
    __syncwarp();
  }

  // Lane l gets the sum for row l % 16.
  __device__ __forceinline__ float multiply(int token) const {
    using Code = cutlass::float_e4m3_t;
    using Mma = decltype(cute::SM90::GMMA::ss_op_selector<Code, Code, float,
                                                          cute::Shape<cute::_64, cute::_8, cute::_32>>());
    using Scale = cute::SM90::GMMA::ScaleOut;
    constexpr int kUnit = 16, kSteps = kStageBlocks * kParts, kMmas = kBlockK / 32 / kParts;
    constexpr uint64_t kSwizzled = uint64_t{1} << 62 | uint64_t{8 * kBlockK / kUnit} << 32;
    const Product& product = product_;
    uint64_t tokens =
        uint64_t(product.turn) << 32 | product.turn << 16 | wgmma_address(product.codes(token & ~3));
    const float *token_scales = product.token_scales(token), *weight_scales = warp_scales();
    float upper = 0, lower = 0;
    Cursor slot;
#pragma unroll 1
    for (int stage = 0; stage < product.stages; ++stage, slot.advance(product.ring)) {
      const uint64_t slabs = kSwizzled | wgmma_address(stage_codes(slot.index));
      float partials[kSteps][4];
      slot.wait_full(product.control().full[warp_ / 4]);
#pragma unroll
      for (auto& partial : partials) pin(partial);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < kSteps * kMmas; ++i) {
        const int step = i % kSteps, along_k = step * kMmas + i / kSteps;  // in 32 codes
        float (&partial)[4] = partials[step];
        Mma::fma(slabs + (along_k / 4 * kSlabBytes + along_k % 4 * 32) / kUnit,
                 tokens + 2 * along_k * product.turn, partial[0], partial[1], partial[2], partial[3],
                 i < kSteps ? Scale::Zero : Scale::One);
      }
      cute::warpgroup_commit_batch();
      tokens += kStageBlocks * kBlockK / kUnit * product.turn;
      float factors[kSteps];
#pragma unroll
      for (float& factor : factors) factor = __fmul_rn(*weight_scales++, *token_scales++);
      cute::warpgroup_wait<0>();
#pragma unroll
      for (auto& partial : partials) pin(partial);
      if (stage + product.ring < product.stages) {
        asm volatile("bar.sync %0, 128;" ::"r"(1 + warp_ / 4) : "memory");
        if ((warp_ & (product.box_warps - 1)) == 0 && cute::elect_one_sync())
          request(stage + product.ring, slot.index);
        __syncwarp();
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (stage * kStageBlocks + step / kParts >= product.blocks) continue;
        upper = __fmaf_rn(factors[step], token % 2 ? partials[step][1] : partials[step][0], upper);
        lower = __fmaf_rn(factors[step], token % 2 ? partials[step][3] : partials[step][2], lower);
      }
    }
    const int holder = lane_index() % 8 * 4 + token % 4 / 2;
    upper = __shfl_sync(~0u, upper, holder), lower = __shfl_sync(~0u, lower, holder);
    const float sum = lane_index() % kWarpRows < 8 ? upper : lower;
    return product.scales_columns ? __fmul_rn(sum, bits_to_float(own_bits_, product.scales.element)) : sum;
  }

 private:
  __device__ __forceinline__ char* stage_codes(int slot) const {
    return shared_bytes + (warp_ / 4 * product_.ring + slot) * kStageBytes;
  }

  __device__ __forceinline__ float* warp_scales() const {
    return reinterpret_cast<float*>(shared_bytes + product_.warp_scales_at) + warp_ * product_.steps;
  }

  // Of the lane's row.
  __device__ __forceinline__ uint32_t scale_bits(int step) const {
    const View& view = product_.scales;
    const int group = product_.by_block_k.divide(min(step * (kBlockK / kParts), product_.k - 1));
    const char* from = view.row(expert_, product_.by_block_n.divide(row_ + lane_index() % kWarpRows)) +
                       view.scale_offset(group);
    uint32_t bits;
    with_bits_type(view.element,
                   [&]<class Bits>(Bits) { bits = __ldcg(reinterpret_cast<const Bits*>(from)); });
    return bits;
  }

  __device__ __forceinline__ void request(int stage, int slot) const {
    const Barrier& full = product_.control().full[warp_ / 4][slot];
    const int first = stage * kStageBlocks,
              blocks = expert_ < 0 ? 0 : min(product_.blocks - first, kStageBlocks);
#pragma unroll
    for (int i = 0; i < kStageBlocks; ++i) {
      char* to = stage_codes(slot) + i * kSlabBytes + warp_ % 4 * kBoxBytes;
      if (i < blocks) load_box(product_.weights, full, kDropFromL2, to, (first + i) * kBlockK, row_, expert_);
    }
    full.arrive_and_expect_tx(blocks * kBoxBytes * product_.box_warps);
  }

  const Product& product_;
  const int warp_, expert_, row_;
  uint32_t own_bits_ = 0;
};

}  // namespace fp8blk::sm90::few_tokens_moe
