// Writing a finished tile. Each math warp stages its own rows with no word to the others and goes on to the
// next tile, so one warpgroup's epilogue runs under the other's products. The scheduler warp stores them.
#pragma once

#include "common/elements.cuh"
#include "sm90/fp8_gemm/shared_memory.cuh"

namespace fp8blk::sm90::fp8 {

// The output element of a lane's value `i` in the fragment at `mma_row` and `mma_column`, within the tile.
template <class T>
__device__ __forceinline__ int2 token_and_weight(int mma_row, int mma_column, int i) {
  const int row = mma_row + lane_index() / 4 + i / 2 * 8, column = mma_column + lane_index() % 4 * 2 + i % 2;
  return T::kSwapAB ? int2{column, row} : int2{row, column};
}

// The columns from here on are not the tile's to store.
template <class T>
__device__ __forceinline__ int end_column(const Arguments& args, const Tile& tile) {
  const int n = args.params.shape.n;
  return T::kWeights < T::kSlabWeights ? min(tile.column + T::kWeights, n) : n;
}

// What is done to each column of a finished tile. Either may be missing.
template <class T>
struct Columns {
  const float *scales = nullptr, *bias = nullptr;

  __device__ __forceinline__ void scale(float* fragment, int mma_row, int mma_column) const {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      fragment[i] = __fmul_rn(fragment[i], scales[token_and_weight<T>(mma_row, mma_column, i).y]);
  }
  __device__ __forceinline__ void add_bias(float* fragment, int mma_row, int mma_column) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) fragment[i] += bias[token_and_weight<T>(mma_row, mma_column, i).y];
  }
};

template <class T, class F>
__device__ __forceinline__ void for_each_fragment(Accumulator<T>& sum, int warp, F f) {
#pragma unroll
  for (int i = 0; i < T::kSlabs * T::kFragments; ++i) {
    const int slab = i / T::kFragments, place = i % T::kFragments;
    f(sum[slab] + 4 * place, T::mma_row(warp, slab), T::half_of(warp) * T::kMmaColumns + 8 * place);
  }
}

// Stores fragments straight from the registers.
template <class T>
class TileOutput {
 public:
  __device__ __forceinline__ TileOutput(const Arguments& args, const Tile& tile)
      : out_(args.params.out),
        origin_(out_.at(token_batch(args, tile), tile.row, tile.column)),
        rows_(tile.row_end - tile.row),
        columns_(end_column<T>(args, tile) - tile.column),
        in_pairs_(!T::kSwapAB && args.params.shape.n % 2 == 0) {}

  __device__ __forceinline__ void store_floats(const float* fragment, int mma_row, int mma_column) const {
    store_live<float, 1>(mma_row, mma_column, [&](int i) { return fragment[i]; });
  }

  __device__ __forceinline__ void store(const float* fragment, int mma_row, int mma_column) const {
    if (out_.element == Element::kFloat32) {
      store_floats(fragment, mma_row, mma_column);
    } else if (in_pairs_) {
      store_live<uint32_t, 2>(mma_row, mma_column,
                              [&](int i) { return pack_pair(fragment[i], fragment[i + 1], out_.element); });
    } else {
      store_live<uint16_t, 1>(mma_row, mma_column,
                              [&](int i) { return pack_pair(fragment[i], 0, out_.element); });
    }
  }

 private:
  // Each Word holds kStep of the fragment's values.
  template <class Word, int kStep, class F>
  __device__ __forceinline__ void store_live(int mma_row, int mma_column, F word) const {
    constexpr int kBytes = sizeof(Word) / kStep;
    const int2 first = token_and_weight<T>(mma_row, mma_column, 0);
    char* corner = origin_ + first.x * out_.row_stride + first.y * kBytes;
#pragma unroll
    for (int i = 0; i < 4; i += kStep) {
      const int down = T::kSwapAB ? i % 2 : i / 2 * 8, across = T::kSwapAB ? i / 2 * 8 : i % 2;
      if (first.x + down < rows_ && first.y + across < columns_)
        *reinterpret_cast<Word*>(corner + down * out_.row_stride + across * kBytes) = word(i);
    }
  }

  const View& out_;
  char* const origin_;
  const int rows_, columns_;
  const bool in_pairs_;
};

// The tile's first rows, which TMA stores. It clips at the matrix's edge, but knows nothing of where an
// expert's rows end.
template <class T>
__device__ __forceinline__ int rows_for_tma(const Arguments& args, const Tile& tile) {
  const int live = min(tile.row_end - tile.row, T::kTokens);
  return args.params.shape.routing == Routing::kGrouped ? live & ~15 : live;
}

// A warp's share of one slab as 16-bit values in shared memory, a row for each token. Unless swap-AB, a
// tile's patches together are TMA's boxes.
template <class T>
struct Patch {
  static constexpr int kRows = T::kSwapAB ? T::kTokens : 16;
  static constexpr int kChunks = T::kSwapAB ? 2 : T::kMmaColumns / 8;  // of 16 bytes, in a row
  static constexpr bool kSwizzled = kChunks % 8 == 0;                  // then it is boxes of 128-byte rows
  static constexpr int kBoxColumns = kSwizzled ? 64 : T::kMmaColumns,
                       kBoxBytes = T::kTokens * kBoxColumns * 2;
  char* data;

  __device__ __forceinline__ Patch(const Arguments& args, int mma_row, int half = 0)
      : data(Shared<T>{args.layout}.staging() + half * T::kTokens * T::kMmaColumns * 2 +
             mma_row * (kSwizzled ? 128 : T::kMmaColumns * 2)) {}

  __device__ __forceinline__ char* chunk(int row, int index) const {
    if constexpr (T::kSwapAB) return data + row * 32 + (index ^ row / 4 % 2) * 16;
    if constexpr (kSwizzled) return data + index / 8 * kBoxBytes + row * 128 + (index % 8 ^ row % 8) * 16;
    return data + (row * kChunks + index) * 16;
  }

  template <Element kElement>
  __device__ __forceinline__ void fill(const float (&sum)[T::kFragments * 4]) const {
    const unsigned lane = lane_index();
#pragma unroll
    for (int f = 0; f < T::kFragments; f += 2) {
      const auto pair = [&](int i) { return pack_pair(sum[4 * f + i], sum[4 * f + i + 1], kElement); };
      if constexpr (T::kSwapAB) {
        char* row = chunk(lane / 16 * 8 + lane % 8, lane / 8 % 2) + f * 8 * 32;
        cute::SM90_U16x8_STSM_T::copy(pair(0), pair(2), pair(4), pair(6),
                                      *reinterpret_cast<cute::uint128_t*>(row));
      } else {
        char* row = chunk(lane % 16, f % 8 + lane / 16) + f / 8 * (kSwizzled ? kBoxBytes : 128);
        cute::SM90_U32x4_STSM_N::copy(pair(0), pair(2), pair(4), pair(6),
                                      *reinterpret_cast<cute::uint128_t*>(row));
      }
    }
  }

  __device__ __forceinline__ void store_by_lanes(const Arguments& args, int batch, int row, int column,
                                                 int live_rows, int end) const {
    const View& out = args.params.out;
    char* origin = out.row(batch, row);
    __syncwarp();
#pragma unroll 2
    for (unsigned i = lane_index(); i < min(live_rows, kRows) * kChunks; i += 32) {
      const int first = column + i % kChunks * 8;
      const char* from = chunk(i / kChunks, i % kChunks);
      auto* to = reinterpret_cast<uint16_t*>(origin + i / kChunks * out.row_stride) + first;
      if (args.params.shape.n % 8 == 0) {
        if (first < end) *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
      } else {
#pragma unroll 1
        for (int j = 0; j < min(8, end - first); ++j) to[j] = reinterpret_cast<const uint16_t*>(from)[j];
      }
    }
  }
};

template <class T>
__device__ __forceinline__ void store_tile(const Arguments& args, const Tile& tile, Accumulator<T>& sum,
                                           const Columns<T>& columns, int warp, uint32_t& staging_phase) {
  const Element element = args.params.out.element;
  if (__builtin_expect(columns.scales != nullptr, 0))
    for_each_fragment<T>(sum, warp, [&](auto... at) { columns.scale(at...); });
  if (__builtin_expect(columns.bias != nullptr, 0))
    for_each_fragment<T>(sum, warp, [&](auto... at) { columns.add_bias(at...); });
  if (__builtin_expect(element == Element::kFloat32, 0)) {
    const TileOutput<T> out(args, tile);
    return for_each_fragment<T>(sum, warp, [&](auto... at) { out.store_floats(at...); });
  }

  Control& control = control_block();
  const bool by_tma = !T::kSwapAB && args.has_out_map;
  if (by_tma) wait(control.staging_free, staging_phase ^= 1);
  __syncwarp();
  const auto fill = [&](auto type) {
#pragma unroll
    for (int slab = 0; slab < T::kSlabs; ++slab)
      Patch<T>(args, T::mma_row(warp, slab), T::half_of(warp))
          .template fill<decltype(type)::value>(sum[slab]);
  };
  if (__builtin_expect(element == Element::kBFloat16, 1)) {
    fill(std::integral_constant<Element, Element::kBFloat16>{});
  } else {
    fill(std::integral_constant<Element, Element::kFloat16>{});
  }
  if (by_tma) {
    cute::tma_store_fence();
    warp_arrive(control.staging_full);
    if (args.params.shape.routing != Routing::kGrouped) return;
  }
#pragma unroll 1
  for (int slab = 0; slab < T::kSlabs; ++slab) {
    const int mma_row = T::mma_row(warp, slab), row = tile.row + (T::kSwapAB ? 0 : mma_row);
    if (row >= tile.row_end || (by_tma && mma_row < rows_for_tma<T>(args, tile))) continue;
    Patch<T>(args, mma_row, T::half_of(warp))
        .store_by_lanes(args, token_batch(args, tile), row,
                        tile.column + (T::kSwapAB ? mma_row : T::half_of(warp) * T::kMmaColumns),
                        tile.row_end - row, end_column<T>(args, tile));
  }
}

// For the scheduler warp: issuing a TMA store stalls a warp for hundreds of cycles.
template <class T>
__device__ __forceinline__ void store_staged_tile(const Arguments& args, const TensorMaps& maps,
                                                  const Tile& tile, uint32_t phase, bool is_last) {
  Control& control = control_block();
  const int batch = token_batch(args, tile), rows = rows_for_tma<T>(args, tile);
  const StorePace& pace = args.store_pace;
  // Read ahead of the wait, since they may miss the constant cache.
  const int box_rows = recomputed_from(pace.box_rows);
  int until_pause = recomputed_from(is_last ? 0 : pace.boxes);
  wait(control.staging_full, phase);
  if (cute::elect_one_sync()) {
#pragma unroll 1
    for (int row = 0; row < rows; row += box_rows) {
#pragma unroll
      for (int box = 0; box < T::kWeights / Patch<T>::kBoxColumns; ++box) {
        cute::SM90_TMA_STORE_3D::copy(&maps.out, Patch<T>(args, row).data + box * Patch<T>::kBoxBytes,
                                      tile.column + box * Patch<T>::kBoxColumns, tile.row + row, batch);
        if (--until_pause != 0) continue;
        until_pause = pace.boxes;
        cute::tma_store_arrive();
        cute::tma_store_wait<0>();
        if (pace.nanoseconds > 0) __nanosleep(pace.nanoseconds);
      }
    }
    cute::tma_store_arrive();
    cute::tma_store_wait<0>();
    control.staging_free.arrive();
  }
  __syncwarp();
}

}  // namespace fp8blk::sm90::fp8
