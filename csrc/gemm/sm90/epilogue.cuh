// Writing a finished tile. Each math warp stores its own rows with no word to the others, so one
// warpgroup's epilogue runs under the other's products.
#pragma once

#include "common/elements.cuh"
#include "gemm/sm90/shared_memory.cuh"

namespace fp8blk::sm90 {

// The output element of a lane's value `i` in the fragment at `mma_row` and `mma_column`, within the tile.
template <class T>
__device__ __forceinline__ int2 token_and_weight(int mma_row, int mma_column, int i) {
  const int row = mma_row + lane_index() / 4 + i / 2 * 8, column = mma_column + lane_index() % 4 * 2 + i % 2;
  return T::kSwapped ? int2{column, row} : int2{row, column};
}

template <class T>
__device__ __forceinline__ void add_bias(float* fragment, const float* bias, int mma_row, int mma_column) {
#pragma unroll
  for (int i = 0; i < 4; ++i) fragment[i] += bias[token_and_weight<T>(mma_row, mma_column, i).y];
}

// Stores fragments straight from registers: any type, any alignment.
template <class T>
struct FragmentWriter {
  char* origin;
  int64_t row_stride;
  int rows, columns;

  __device__ __forceinline__ FragmentWriter(const Arguments& args, const Tile& tile)
      : origin(args.params.out.at(token_batch(args, tile), tile.row, tile.column)),
        row_stride(args.params.out.row_stride),
        rows(tile.row_end - tile.row),
        columns(args.params.shape.n - tile.column) {}

  __device__ __forceinline__ void store(const float* fragment, Element element, int mma_row,
                                        int mma_column) const {
    const bool in_pairs = !T::kSwapped && element != Element::kFloat32 && columns % 2 == 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto [token, weight] = token_and_weight<T>(mma_row, mma_column, i);
      if (token >= rows || weight >= columns) continue;
      char* address = origin + token * row_stride + weight * (element == Element::kFloat32 ? 4 : 2);
      if (!in_pairs) {
        store_float(address, element, fragment[i]);
      } else if (i % 2 == 0) {
        *reinterpret_cast<uint32_t*>(address) = pack_pair(fragment[i], fragment[i + 1], element);
      }
    }
  }
};

// A warp's share of one slab as 16-bit values in shared memory, a row for each token.
template <class T>
struct Patch {
  static constexpr int kRows = T::kSwapped ? T::kTokens : 16;
  static constexpr int kChunks = T::kSwapped ? 2 : T::kWeights / 8;  // of 16 bytes, in a row
  static constexpr int kBytes = kRows * kChunks * 16;
  static constexpr bool kSwizzled = kChunks % 8 == 0;  // then it is boxes of 128-byte rows
  char* data;

  __device__ __forceinline__ char* chunk(int row, int index) const {
    if constexpr (T::kSwapped) return data + row * 32 + (index ^ row / 4 % 2) * 16;
    if constexpr (kSwizzled) return data + (index / 8 * kRows + row) * 128 + (index % 8 ^ row % 8) * 16;
    return data + (row * kChunks + index) * 16;
  }

  template <Element kElement>
  __device__ __forceinline__ void fill(const float (&sum)[T::kFragments * 4]) const {
    const unsigned lane = lane_index();
#pragma unroll
    for (int f = 0; f < T::kFragments; f += 2) {
      const auto pair = [&](int i) { return pack_pair(sum[4 * f + i], sum[4 * f + i + 1], kElement); };
      if constexpr (T::kSwapped) {
        char* row = chunk(lane / 16 * 8 + lane % 8, lane / 8 % 2) + f * 8 * 32;
        cute::SM90_U16x8_STSM_T::copy(pair(0), pair(2), pair(4), pair(6),
                                      *reinterpret_cast<cute::uint128_t*>(row));
      } else {
        char* row = chunk(lane % 16, f % 8 + lane / 16) + f / 8 * (kSwizzled ? kRows * 128 : 128);
        cute::SM90_U32x4_STSM_N::copy(pair(0), pair(2), pair(4), pair(6),
                                      *reinterpret_cast<cute::uint128_t*>(row));
      }
    }
  }

  __device__ __forceinline__ void store_by_tma(const Arguments& args, int batch, int row, int column) const {
    cute::tma_store_fence();
    __syncwarp();
    if (lane_index() != 0) return;
#pragma unroll
    for (int box = 0; box < (kSwizzled ? kChunks / 8 : 1); ++box) {
      cute::SM90_TMA_STORE_3D::copy(&args.out_map, data + box * kRows * 128, column + box * 64, row, batch);
    }
    cute::tma_store_arrive();
  }

  __device__ __forceinline__ void store_by_lanes(const Arguments& args, int batch, int row, int column,
                                                 int live_rows) const {
    const View& out = args.params.out;
    const int n = args.params.shape.n;
    char* origin = out.row(batch, row);
    __syncwarp();
#pragma unroll 2
    for (unsigned i = lane_index(); i < min(live_rows, kRows) * kChunks; i += 32) {
      const int first = column + i % kChunks * 8;
      const char* from = chunk(i / kChunks, i % kChunks);
      auto* to = reinterpret_cast<uint16_t*>(origin + i / kChunks * out.row_stride) + first;
      if (n % 8 == 0) {
        if (first < n) *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
      } else {
#pragma unroll 1
        for (int j = 0; j < min(8, n - first); ++j) to[j] = reinterpret_cast<const uint16_t*>(from)[j];
      }
    }
  }
};

template <class T>
__device__ __forceinline__ void store_tile(const Arguments& args, const Tile& tile, Accumulator<T>& sum,
                                           const float* bias, int warp) {
  const Element element = args.params.out.element;
  if (bias != nullptr) {
#pragma unroll
    for (int slab = 0; slab < T::kSlabs; ++slab) {
#pragma unroll
      for (int f = 0; f < T::kFragments; ++f)
        add_bias<T>(sum[slab] + 4 * f, bias, T::mma_row(warp, slab), 8 * f);
    }
  }
  if (element == Element::kFloat32) {
    const FragmentWriter<T> writer(args, tile);
#pragma unroll
    for (int slab = 0; slab < T::kSlabs; ++slab) {
#pragma unroll
      for (int f = 0; f < T::kFragments; ++f) {
        writer.store(sum[slab] + 4 * f, Element::kFloat32, T::mma_row(warp, slab), 8 * f);
      }
    }
    return;
  }

  // The last tile must have left the patches.
  if (!T::kSwapped && lane_index() == 0) cute::tma_store_wait<0>();
  __syncwarp();
  const int batch = token_batch(args, tile);
#pragma unroll
  for (int slab = 0; slab < T::kSlabs; ++slab) {
    const int row = tile.row + (T::kSwapped ? 0 : T::mma_row(warp, slab));
    const int column = tile.column + (T::kSwapped ? T::mma_row(warp, slab) : 0);
    const int live_rows = tile.row_end - row;
    if (live_rows <= 0) break;
    const Patch<T> patch{Shared<T>{args.layout}.staging() + (warp * T::kSlabs + slab) * Patch<T>::kBytes};
    if (element == Element::kBFloat16) {
      patch.template fill<Element::kBFloat16>(sum[slab]);
    } else {
      patch.template fill<Element::kFloat16>(sum[slab]);
    }
    // TMA clips at the matrix's edge, but knows nothing of where an expert's rows end.
    if (!T::kSwapped && args.has_out_map &&
        (live_rows >= Patch<T>::kRows || tile.row_end == args.params.shape.m)) {
      patch.store_by_tma(args, batch, row, column);
    } else {
      patch.store_by_lanes(args, batch, row, column, live_rows);
    }
  }
}

}  // namespace fp8blk::sm90
