// Each math warp stores its own sums through a box of its own, so that no warp waits for another. Room for a
// whole tile would cost a stage, which is worth more.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "common/elements.cuh"
#include "sm90/weight_gradient/mainloop.cuh"

namespace fp8blk::sm90::weight_gradient {

__device__ __forceinline__ uint32_t swizzled(int row, int byte) {
  return row * kBoxBytes + (byte ^ row % 8 * 16);
}

template <Element kElement>
__device__ __forceinline__ void fill_box(char* box, const float* values, int lane) {
  constexpr int kValues = kBoxBytes / bytes_of(kElement) / 2;
  if constexpr (kElement == Element::kFloat32) {
#pragma unroll
    for (int i = 0; i < kValues; i += 2) {
      char* place = box + swizzled(lane / 4 + i % 4 * 4, i / 4 * 32 + lane % 4 * 8);
      *reinterpret_cast<float2*>(place) = {values[i], values[i + 1]};
    }
  } else {
#pragma unroll
    for (int i = 0; i < kValues; i += 8) {
      const auto pair = [&](int j) { return pack_pair(values[i + j], values[i + j + 1], kElement); };
      char* place = box + swizzled(lane % 16, 4 * i + lane / 16 * 16);
      cute::SM90_U32x4_STSM_N::copy(pair(0), pair(2), pair(4), pair(6),
                                    *reinterpret_cast<cute::uint128_t*>(place));
    }
  }
}

template <Element kElement>
__device__ __forceinline__ void store_sums(const Sum& sum, const Tile& tile, const CUtensorMap& map,
                                           bool adds, int warp) {
  constexpr int kBoxColumns = kBoxBytes / bytes_of(kElement), kInHalf = kColumns / kBoxColumns;
  const int lane = recomputed_from(lane_index());
  char* box = Shared::get().boxes[warp];
  static_for<2 * kInHalf>([&](auto each) {
    constexpr int kHalf = each / kInHalf, kColumn = each % kInHalf * kBoxColumns;
    if (kHalf >= tile.halves) return;
    cute::tma_store_wait<0>();
    __syncwarp();
    fill_box<kElement>(box, sum[kHalf] + kColumn / 2, lane);
    cute::tma_store_fence();
    __syncwarp();
    if (lane == 0) {
      const int row = tile.to.row + kHalf * kHalfRows + warp * kBoxRows;
      if (kElement == Element::kFloat32 && adds) {
        cute::SM90_TMA_REDUCE_ADD_3D::copy(&map, box, tile.to.column + kColumn, row, tile.to.matrix);
      } else {
        cute::SM90_TMA_STORE_3D::copy(&map, box, tile.to.column + kColumn, row, tile.to.matrix);
      }
      cute::tma_store_arrive();
    }
    __syncwarp();
  });
}

}  // namespace fp8blk::sm90::weight_gradient
