// Takes a tile's sums to global memory. 16-bit results pass through shared memory, where they are transposed.
#pragma once

#include "sm90/mxfp4_gemm/mainloop.cuh"

namespace fp8blk::sm90::mxfp4 {

template <class T>
__device__ __forceinline__ char* staged_at(int token, unsigned weight) {
  return T::shared().staged[weight / kSlabRows][token] + (weight % kSlabRows * 2 ^ token % 8u * 16);
}

template <class T, int kWidth>
__device__ __forceinline__ void add_bias(const Phase& phase, const Item& item, int warp,
                                         Sums<kWidth> (&sums)[T::kSlabs]) {
  float bias[T::kSlabs][2];
#pragma unroll
  for (int i = 0; i < 2 * T::kSlabs; ++i) {
    const int column = min(item.column + first_row<T>(warp) + i / 2 * kSlabRows + i % 2 * 8, phase.n - 1);
    bias[i / 2][i % 2] = load_float(phase.bias.at(item.weight_batch, 0, column), phase.bias.element);
  }
#pragma unroll
  for (int slab = 0; slab < T::kSlabs; ++slab) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) sums[slab][i] += bias[slab][i / 2 % 2];
  }
}

template <class T, int kWidth>
__device__ __forceinline__ void store_floats(const Phase& phase, const Item& item, int warp,
                                             Sums<kWidth> (&sums)[T::kSlabs]) {
  const int column = item.column + first_row<T>(warp), first_token = lane_index() % 4 * 2;
  const int columns = phase.n - column, tokens = item.rows - first_token;
  char* to = phase.out.row(item.token_batch, item.row + first_token) + int64_t{column} * 4;
#pragma unroll
  for (int j = 0; j < kWidth / 4; to += (j++ % 2 ? 7 : 1) * phase.out.row_stride) {
#pragma unroll
    for (int i = 0; i < 2 * T::kSlabs; ++i) {
      const int offset = i / 2 * kSlabRows + i % 2 * 8;
      if (j / 2 * 8 + j % 2 < tokens && offset < columns)
        reinterpret_cast<float*>(to)[offset] = sums[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2];
    }
  }
}

// Rounds the warpgroup's slabs into shared memory.
template <class T, int kWidth>
__device__ __forceinline__ void stage_tile(Element element, int warp, Sums<kWidth> (&sums)[T::kSlabs]) {
  const int lane = lane_index();
  char* to = staged_at<T>(lane % 8, (warp / 4 * T::kSlabs + lane / 16 % T::kSlabs) * kSlabRows +
                                        warp % 4 * 16 + lane / 8 % 2 * 8);
  if (T::kTokens > 64) cute::tma_store_wait<0>();
  meet_warpgroup(warp / 4);  // the tile before has left
  const auto stage_as = [&](Element known) {
#pragma unroll
    for (int f = 0; f < kWidth / 8; ++f) {
      const auto pair = [&](int slab, int i) {
        return pack_pair(sums[slab][4 * f + i], sums[slab][4 * f + i + 1], known);
      };
      auto& row = *reinterpret_cast<cute::uint128_t*>(to + f * 8 * 2 * kSlabRows);
      if constexpr (T::kSlabs == 2) {
        cute::SM90_U16x8_STSM_T::copy(pair(0, 0), pair(0, 2), pair(1, 0), pair(1, 2), row);
      } else {
        cute::SM90_U16x4_STSM_T::copy(pair(0, 0), pair(0, 2), row);
      }
    }
  };
  element == Element::kBFloat16 ? stage_as(Element::kBFloat16) : stage_as(Element::kFloat16);
}

// Stores the warpgroup's staged slabs. Whole boxes of a large tile leave in the background.
template <class T>
__device__ __forceinline__ void store_staged(const Phase& phase, const Item& item, int warp) {
  constexpr int kOwn = T::kSlabs * kSlabRows, kPiece = 8, kPieces = kOwn / kPiece;
  const int first = warp / 4 * kOwn, column = item.column + first, rows = item.rows,
            thread = threadIdx.x % 128;
  const int boxed_rows = T::kTokens > 64 && phase.has_out_map ? rows / kStoreRows * kStoreRows : 0;
  if (boxed_rows > 0) cutlass::arch::fence_view_async_shared();
  meet_warpgroup(warp / 4);
  if (boxed_rows > 0 && cute::elect_one_sync()) {
#pragma unroll 1
    for (int row = warp % 4 * kStoreRows; row < boxed_rows; row += 4 * kStoreRows) {
#pragma unroll
      for (int offset = 0; offset < kOwn; offset += kSlabRows) {
        cute::SM90_TMA_STORE_3D::copy(&phase.out_map, staged_at<T>(row, first + offset), column + offset,
                                      item.row + row, item.token_batch);
      }
    }
    cute::tma_store_arrive();
  }
  __syncwarp();
  const int offset = thread % kPieces * kPiece, count = phase.n - column - offset;
#pragma unroll 1
  for (int row = boxed_rows + thread / kPieces; row < rows; row += 128 / kPieces) {
    const char* from = staged_at<T>(row, first + offset);
    char* to = phase.out.row(item.token_batch, item.row + row) + int64_t{column + offset} * 2;
    if (count >= kPiece && reinterpret_cast<uintptr_t>(to) % 16 == 0) {
      *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
      continue;
    }
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      if (i < count) reinterpret_cast<uint16_t*>(to)[i] = reinterpret_cast<const uint16_t*>(from)[i];
    }
  }
}

}  // namespace fp8blk::sm90::mxfp4
