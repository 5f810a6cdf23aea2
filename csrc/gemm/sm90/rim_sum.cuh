// A tile's piece of the rim (rim.h). The first math warpgroup multiplies it, with its operands swapped, in
// one batch with its last slab. It is promoted as the tile is, so a row has the same bits in either.
#pragma once

#include "gemm/sm90/epilogue.cuh"
#include "gemm/sm90/wgmma.cuh"

namespace fp8blk::sm90 {

using RimFragment = float[kRimRows / 2];

struct NoRimSum {
  __device__ __forceinline__ void fence() {}
  __device__ __forceinline__ void issue(uint32_t) {}
  __device__ __forceinline__ void load_scales(const float*, int) {}
  __device__ __forceinline__ uint32_t make_factors() { return 0; }
  __device__ __forceinline__ void promote() {}
};

template <class T>
class RimSum {
 public:
  __device__ __forceinline__ RimSum(const RimPiece& piece, int warp, RimFragment& sum)
      : sum_(sum),
        weights_at_((T::kWeightsAt + piece.first_weight * kBlockK) / 16),
        weight_scale_at_(weight_scale_of(piece.first_weight, warp)) {}

  __device__ __forceinline__ void fence() { pin(partial_); }

  __device__ __forceinline__ void issue(uint32_t codes) {
#pragma unroll
    for (int step = 0; step < kBlockK / 32; ++step)
      wgmma<kRimRows>(partial_, codes + weights_at_ + 2 * step, codes + T::kRimAt / 16 + 2 * step, step > 0);
  }

  // `weight_scales` are a chunk's, which the rim's follow.
  __device__ __forceinline__ void load_scales(const float* weight_scales, int block) {
    const float* rim_scales = weight_scales + T::kRimScalesAt + block * kRimRows;
    weight_scale_ = weight_scales[block * T::kWeightScaleSlots + weight_scale_at_];
    token_scales_ = reinterpret_cast<const float2*>(rim_scales)[lane_index() % 4];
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
    for (int i = 0; i < kRimRows / 2; ++i) sum_[i] = __fmaf_rn(factors_[i % 2], partial_[i], sum_[i]);
    pin(sum_);
  }

 private:
  static_assert(kRimRows == 8);  // one fragment

  // A constant where it can be, which saves a register.
  static __device__ __forceinline__ uint32_t weight_scale_of(unsigned first_weight, int warp) {
    if constexpr (T::kWeightScales == 1) return 0;
    return (first_weight + 16 * warp) / T::kWeightsPerScale;
  }

  RimFragment& sum_;
  const uint32_t weights_at_, weight_scale_at_;
  RimFragment partial_;
  float2 token_scales_;
  float weight_scale_, factors_[2];
};

// How the epilogue sees a piece.
struct RimTraits {
  static constexpr bool kSwapped = true;
  static constexpr int kWeights = kSlabRows, kSlabWeights = kSlabRows;
};

template <class T>
__device__ __forceinline__ void store_rim(const Arguments& args, const Tile& tile, RimFragment& sum,
                                          const Columns<T>& tile_columns, int warp) {
  const RimPiece piece = rim_piece<T>(args, tile.row);
  const int weight = piece.first_weight + 16 * warp;
  if (warp >= 4 || piece.rows <= 0 || weight < piece.own_weight) return;
  const Columns<RimTraits> columns{tile_columns.scales, tile_columns.bias};
  if (columns.scales != nullptr) columns.scale(sum, weight, 0);
  if (columns.bias != nullptr) columns.add_bias(sum, weight, 0);
  TileOutput<RimTraits>(args, {0, piece.row, piece.row + piece.rows, tile.column}).store(sum, weight, 0);
}

}  // namespace fp8blk::sm90
