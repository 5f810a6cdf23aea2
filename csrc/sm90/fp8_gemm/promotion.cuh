// Adding a partial sum, times its two scales, to a tile's sum.
#pragma once

#include "sm90/common/wgmma.cuh"
#include "sm90/fp8_gemm/shared_memory.cuh"

namespace fp8blk::sm90::fp8 {

// The scales of a thread's share of one partial sum.
template <class T>
struct PartialScales {
  static constexpr int kRows = T::kSwapAB && T::kWeightsPerScale >= 16 ? 1 : 2;
  float rows[kRows];
  float columns[T::kSwapAB ? 2 * T::kFragments : T::kWeightScales];

  // Where a thread's first scales lie among a tile's.
  static __device__ __forceinline__ int first_token(int warp) {
    return T::kSwapAB ? lane_index() % 4 * 2 : T::mma_row(warp, 0) + lane_index() / 4;
  }
  static __device__ __forceinline__ int first_weight(int warp) {
    return !T::kSwapAB
               ? T::half_of(warp) * T::kWeightScaleSlots / 2
               : unsigned(warp * 16 + (T::kWeightsPerScale < 8 ? lane_index() / 4 : 0)) / T::kWeightsPerScale;
  }

  __device__ __forceinline__ uint32_t any_bits() const {
    uint32_t bits = 0;
#pragma unroll
    for (const float scale : rows) bits |= __float_as_uint(scale);
#pragma unroll
    for (const float scale : columns) bits |= __float_as_uint(scale);
    return bits;
  }

  __device__ __forceinline__ void load(const float* tokens, const float* weights, int slab) {
    const float* own =
        T::kSwapAB ? weights + T::mma_row(0, slab) / T::kWeightsPerScale : tokens + T::mma_row(0, slab);
#pragma unroll
    for (int i = 0; i < kRows; ++i) rows[i] = own[8 * i / (T::kSwapAB ? T::kWeightsPerScale : 1)];
    if constexpr (T::kSwapAB) {
#pragma unroll
      for (int f = 0; f < T::kFragments; ++f) {
        const float2 pair = reinterpret_cast<const float2*>(tokens)[4 * f];
        columns[2 * f] = pair.x, columns[2 * f + 1] = pair.y;
      }
    } else if constexpr (T::kSwiglu) {
      columns[0] = weights[slab];
    } else if constexpr (T::kWeightScales > 2) {
      static_for<ceil_div(T::kWeightScales, 4)>([&](auto quad) { load_quad<4 * quad>(weights); });
    } else {
#pragma unroll
      for (int i = 0; i < T::kWeightScales; ++i) columns[i] = weights[i];
    }
  }

 private:
  // In one instruction: the compiler would take a float4 apart.
  template <int kFirst>
  __device__ __forceinline__ void load_quad(const float* weights) {
    constexpr int kCount = least(T::kWeightScales - kFirst, 4);
    float quad[4];
    if constexpr (kCount == 1) {
      quad[0] = weights[kFirst];
    } else {
      asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(quad[0]), "=f"(quad[1]), "=f"(quad[2]), "=f"(quad[3])
                   : "r"(cute::cast_smem_ptr_to_uint(weights) + 4 * kFirst));
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) columns[kFirst + i] = quad[i];
  }
};

// What a partial sum is multiplied by. The products of the scales are made ahead of the promotion, unless
// every value has its own.
template <class T>
class Factors {
  using Scales = PartialScales<T>;
  static constexpr int kColumns = sizeof(Scales::columns) / sizeof(float);
  static constexpr bool kAhead = !T::kSwapAB || T::kWeightsPerScale > 1;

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
                column = T::kSwapAB ? i / 4 * 2 + i % 2 : i / 4 * 8 / T::kWeightsPerScale;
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

}  // namespace fp8blk::sm90::fp8
