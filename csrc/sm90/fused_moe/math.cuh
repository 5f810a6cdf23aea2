// The fused experts' math warps. Their arithmetic is that of the GEMM, bit for bit.
#pragma once

#include "sm90/common/wgmma.cuh"
#include "sm90/fused_moe/epilogue.cuh"

namespace fp8blk::sm90::fused_moe {

// The scales of a thread's two rows of each half.
using WeightScales = float[2][2];

// Each lane has the scale of one of the warp's rows, as `scales_of_lane` says.
__device__ __forceinline__ void share_scales(float own, WeightScales& scales) {
#pragma unroll
  for (int i = 0; i < 4; ++i) scales[i / 2][i % 2] = __shfl_sync(~0u, own, 8 * i + lane_index() / 4);
}

// A row's only scale multiplies its finished sums.
template <int kValues>
__device__ __forceinline__ void scale_sums(float own, float (&sum)[2][kValues]) {
  WeightScales scales;
  share_scales(own, scales);
#pragma unroll
  for (int i = 0; i < 2 * kValues; ++i)
    sum[i / kValues][i % kValues] = __fmul_rn(sum[i / kValues][i % kValues], scales[i / kValues][i / 2 % 2]);
}

// Plain blocks' scales come with the stage.
struct StagedScales {
  static constexpr int kParts = 1;

  __device__ __forceinline__ StagedScales(const Phase&, const Item&, int) {}

  // Returns bits that depend on what it read from the stage.
  __device__ __forceinline__ uint32_t next(const StageScales& staged, WeightScales& scales) {
#pragma unroll
    for (int half = 0; half < 2; ++half) scales[half][0] = scales[half][1] = staged.weights[half];
    return __float_as_uint(scales[0][0]) | __float_as_uint(scales[1][0]);
  }

  template <int kValues>
  __device__ __forceinline__ void finish(float (&)[2][kValues]) const {}
};

// For weights that both have one scale a row, which nothing waits for until the sums are finished.
class FinalScales {
 public:
  static constexpr int kParts = 1;

  __device__ __forceinline__ FinalScales(const Phase& phase, const Item& item, int warp)
      : element_(phase.weight_scales.element) {
    with_bits_type(element_, [&]<class Bits>(Bits) {
      bits_ = *reinterpret_cast<const Bits*>(scales_of_lane(phase, item, warp));
    });
  }

  __device__ __forceinline__ uint32_t next(const StageScales&, WeightScales& scales) const {
    scales[0][0] = scales[0][1] = scales[1][0] = scales[1][1] = 1;
    return 0;
  }

  template <int kValues>
  __device__ __forceinline__ void finish(float (&sum)[2][kValues]) const {
    scale_sums(bits_to_float(bits_, element_), sum);
  }

 private:
  const Element element_;
  uint32_t bits_;
};

// Any others come from global memory, some promotions ahead of their use.
template <int kPromotions>
class RowScales {
 public:
  static constexpr int kParts = kPromotions;

  __device__ __forceinline__ RowScales(const Phase& phase, const Item& item, int warp)
      : phase_(phase), row_(scales_of_lane(phase, item, warp)) {
    load_ahead(0);
  }

  __device__ __forceinline__ uint32_t next(const StageScales&, WeightScales& scales) {
    if (step_ % kAhead == 0) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) ready_[i] = coming_[i];
      load_ahead(step_ + kAhead);
    } else {
#pragma unroll
      for (int i = 1; i < kAhead; ++i) ready_[i - 1] = ready_[i];
    }
    ++step_;
    share_scales(kParts == 1 && phase_.scales_columns ? 1 : own(), scales);
    return 0;
  }

  template <int kValues>
  __device__ __forceinline__ void finish(float (&sum)[2][kValues]) const {
    if (kParts == 1 && phase_.scales_columns) scale_sums(own(), sum);
  }

 private:
  static constexpr int kAhead = kParts == 1 ? 2 : 4;

  __device__ __forceinline__ float own() const {
    return bits_to_float(ready_[0], phase_.weight_scales.element);
  }

  __device__ __forceinline__ void load_ahead(int first) {
    const View& view = phase_.weight_scales;
    with_bits_type(view.element, [&]<class Bits>(Bits) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int group = phase_.by_block_k.divide(min((first + i) * (kBlockK / kParts), phase_.k - 1));
        coming_[i] = *reinterpret_cast<const Bits*>(row_ + view.scale_offset(group));
      }
    });
  }

  const Phase& phase_;
  const char* row_;
  unsigned step_ = 0;
  uint32_t ready_[kAhead], coming_[kAhead];
};

// Weights fill wgmma's 64-row side, and a warpgroup takes a slab of each half. Leaves the rounded tile in
// shared memory, a row for each token.
template <int kTokens, class Scales>
__device__ __forceinline__ void multiply_and_stage(const Arguments& args, const Phase& phase,
                                                   const Item& item, int warp, Cursor& stage) {
  constexpr int kValues = kTokens / 2, kUnit = 16;  // wgmma's addresses count these bytes
  constexpr int kParts = Scales::kParts, kPartUnits = kBlockK / kParts / kUnit;
  Header& shared = header();
  const int lane = lane_index();
  const uint32_t first_codes = wgmma_address(stage_codes(args, 0));
  Scales source(phase, item, warp);
  float sum[2][kValues] = {}, partial[2][kValues];
#pragma unroll 1
  for (unsigned step = 0; step < phase.blocks * kParts; ++step) {
    const unsigned part = step % kParts;
    const uint32_t codes = first_codes + stage.index * (args.stage_bytes / kUnit) + part * kPartUnits;
    const uint32_t slab = codes + warp / 4 * (kSlabRows * kBlockK / kUnit),
                   tokens = codes + 2 * kHalfBytes / kUnit;
    if (part == 0) {
      stage.wait_full(shared.stage_full);
      cutlass::arch::fence_view_async_shared();  // cp.async wrote the tokens
    }
    const StageScales& scales = shared.scales[stage.index];
    WeightScales weight_scales;
    pin(partial[0]), pin(partial[1]);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kPartUnits; ++i) {
      const int half = i % 2, along_k = i / 2 * 32 / kUnit;
      wgmma<kTokens>(partial[half], slab + half * kHalfBytes / kUnit + along_k, tokens + along_k,
                     along_k > 0);
    }
    cute::warpgroup_commit_batch();

    uint32_t loaded = source.next(scales, weight_scales);
    float2 token_scales[kTokens / 8];
#pragma unroll
    for (int f = 0; f < kTokens / 8; ++f) {
      token_scales[f] = reinterpret_cast<const float2*>(scales.tokens[part])[4 * f + lane % 4];
      loaded |= __float_as_uint(token_scales[f].x) | __float_as_uint(token_scales[f].y);
    }
    cute::warpgroup_wait<0>();
    pin(partial[0]), pin(partial[1]);
    if (part == kParts - 1) warp_arrive_after(loaded, shared.stage_free[stage.index]), stage.advance(kStages);
#pragma unroll
    for (int i = 0; i < 2 * kValues; ++i) {
      const int half = i / kValues, value = i % kValues;
      const float2 pair = token_scales[value / 4];
      sum[half][value] = __fmaf_rn(__fmul_rn(weight_scales[half][value / 2 % 2], value % 2 ? pair.y : pair.x),
                                   partial[half][value], sum[half][value]);
    }
  }
  source.finish(sum);

  char* to = staged_tile(args) + lane % 8 * kStagedPitch +
             2 * (lane / 16 * kHalfRows + warp * 16 + lane / 8 % 2 * 8);
  meet_math_warps();  // the tile before has left
#pragma unroll
  for (int f = 0; f < kTokens / 8; ++f) {
    const auto pair = [&](int half, int i) {
      return pack_pair(sum[half][4 * f + i], sum[half][4 * f + i + 1], args.products.element);
    };
    cute::SM90_U16x8_STSM_T::copy(pair(0, 0), pair(0, 2), pair(1, 0), pair(1, 2),
                                  *reinterpret_cast<cute::uint128_t*>(to + f * 8 * kStagedPitch));
  }
  meet_math_warps();
}

template <class Scales>
__device__ __forceinline__ void compute_items(const Arguments& args, int warp) {
  constexpr bool kPlainBlocks = std::is_same_v<Scales, StagedScales>;
  Cursor stage;
  for_each_item([&](const Item& item) {
    // The shuffles show the compiler that the branches around wgmma are uniform.
    const int rows = __shfl_sync(~0u, item.rows, 0), phase_index = __shfl_sync(~0u, item.phase, 0);
    const Phase& phase = args.phases[phase_index];
    if (kPlainBlocks && rows <= 8) {
      if constexpr (kPlainBlocks) multiply_and_stage<8, Scales>(args, phase, item, warp, stage);
    } else if (rows <= 16) {
      multiply_and_stage<16, Scales>(args, phase, item, warp, stage);
    } else if (rows <= 32) {
      multiply_and_stage<32, Scales>(args, phase, item, warp, stage);
    } else {
      multiply_and_stage<kMaxGroupSlots, Scales>(args, phase, item, warp, stage);
    }
    if (phase_index == kDown) return store_products(args, item, warp);
    store_activations<Scales::kParts, kPlainBlocks>(args, item, warp);
  });
}

}  // namespace fp8blk::sm90::fused_moe
