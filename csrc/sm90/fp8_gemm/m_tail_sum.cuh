// A tile's slice of the M tail (m_tail.h). The first math warpgroup multiplies it, in swap-AB form, in
// one batch with its last slab. It is promoted as the tile is, so a row has the same bits in either.
#pragma once

#include "sm90/common/wgmma.cuh"
#include "sm90/fp8_gemm/epilogue.cuh"

namespace fp8blk::sm90::fp8 {

using MTailFragment = float[kMTailRows / 2];

struct NoMTailSum {
  __device__ __forceinline__ void fence() {}
  __device__ __forceinline__ void issue(uint32_t) {}
  __device__ __forceinline__ void load_scales(const float*, int) {}
  __device__ __forceinline__ uint32_t make_factors() { return 0; }
  __device__ __forceinline__ void promote() {}
};

template <class T>
class MTailSum {
 public:
  __device__ __forceinline__ MTailSum(const MTailSlice& slice, int warp, MTailFragment& sum)
      : sum_(sum),
        weights_at_((T::kWeightsAt + slice.first_weight * kBlockK) / 16),
        weight_scale_at_(weight_scale_of(slice.first_weight, warp)) {}

  __device__ __forceinline__ void fence() { pin(partial_); }

  __device__ __forceinline__ void issue(uint32_t codes) {
#pragma unroll
    for (int step = 0; step < kBlockK / 32; ++step)
      wgmma<kMTailRows>(partial_, codes + weights_at_ + 2 * step, codes + T::kMTailAt / 16 + 2 * step,
                        step > 0);
  }

  // `weight_scales` are a chunk's, which the M tail's follow.
  __device__ __forceinline__ void load_scales(const float* weight_scales, int block) {
    const float* m_tail_scales = weight_scales + T::kMTailScalesAt + block * kMTailRows;
    weight_scale_ = weight_scales[block * T::kWeightScaleSlots + weight_scale_at_];
    token_scales_ = reinterpret_cast<const float2*>(m_tail_scales)[lane_index() % 4];
  }

  // Gives bits that depend on all the scales that were loaded.
  __device__ __forceinline__ uint32_t make_factors() {
    factors_[0] = __fmul_rn(token_scales_.x, weight_scale_);
    factors_[1] = __fmul_rn(token_scales_.y, weight_scale_);
    pin(factors_);
    return __float_as_uint(factors_[0]);
  }

  __device__ __forceinline__ void promote() {
    pin(partial_);
#pragma unroll
    for (int i = 0; i < kMTailRows / 2; ++i) sum_[i] = __fmaf_rn(factors_[i % 2], partial_[i], sum_[i]);
    pin(sum_);
  }

 private:
  static_assert(kMTailRows == 8);  // one fragment

  // A constant where it can be, which saves a register.
  static __device__ __forceinline__ uint32_t weight_scale_of(unsigned first_weight, int warp) {
    if constexpr (T::kWeightScales == 1) return 0;
    return (first_weight + 16 * warp) / T::kWeightsPerScale;
  }

  MTailFragment& sum_;
  const uint32_t weights_at_, weight_scale_at_;
  MTailFragment partial_;
  float2 token_scales_;
  float weight_scale_, factors_[2];
};

// How the epilogue sees a slice.
struct MTailTraits {
  static constexpr bool kSwapAB = true;
  static constexpr int kWeights = kSlabRows, kSlabWeights = kSlabRows;
};

template <class T>
__device__ __forceinline__ void store_m_tail(const Arguments& args, const Tile& tile, MTailFragment& sum,
                                             const Columns<T>& tile_columns, int warp) {
  const MTailSlice slice = m_tail_slice<T>(args, tile.row);
  const int weight = slice.first_weight + 16 * warp;
  if (warp >= 4 || slice.rows <= 0 || weight < slice.own_weight) return;
  const Columns<MTailTraits> columns{tile_columns.scales, tile_columns.bias};
  if (columns.scales != nullptr) columns.scale(sum, weight, 0);
  if (columns.bias != nullptr) columns.add_bias(sum, weight, 0);
  TileOutput<MTailTraits>(args, {0, slice.row, slice.row + slice.rows, tile.column}).store(sum, weight, 0);
}

}  // namespace fp8blk::sm90::fp8
