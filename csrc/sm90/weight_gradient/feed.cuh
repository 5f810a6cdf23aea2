// The thread that finds a CTA's tiles and loads their codes and scales.
#pragma once

#include "sm90/common/tma.cuh"
#include "sm90/weight_gradient/shared_memory.cuh"

namespace fp8blk::sm90::weight_gradient {

constexpr unsigned kRasterRows = 8;  // tiles in a column of a rasterization group

struct Blocks {
  int first, count;
};

// Those of the matrix's expert and split.
__device__ __forceinline__ Blocks blocks_of(const Arguments& args, unsigned matrix) {
  const Params& params = args.params;
  const int split = args.experts.divide(matrix), expert = matrix - split * params.experts;
  int first = 0, count = params.blocks;
  if (params.offsets.data != nullptr) {
    const auto end_of = [&](int expert) -> unsigned {
      return expert < 0 ? 0 : max(*reinterpret_cast<const int*>(params.offsets.at(0, 0, expert)), 0);
    };
    const unsigned start = end_of(expert - 1), end = max(end_of(expert), start);
    first = start / kBlockK + (params.spaced ? expert : 0);
    count = clamped(params.blocks - first, 0, int(ceil_div(end - start, unsigned{kBlockK})));
  }
  const int share = args.splits.divide(count + params.splits - 1), before = split * share;
  // An empty tile multiplies the zeros that TMA gives past the end.
  return before < count ? Blocks{first + before, min(share, count - before)} : Blocks{params.blocks, 1};
}

// Also gives the tile's first block.
__device__ __forceinline__ Tile tile_of(const Arguments& args, unsigned item, int rank, int& first_block) {
  const bool is_cut = item >= args.whole_tiles;
  const unsigned index = is_cut ? (item + args.whole_tiles) / 2 : item;
  const unsigned in_matrix = args.row_tiles * args.column_tiles, in_group = kRasterRows * args.column_tiles;
  const unsigned matrix = args.in_matrix.divide(index);
  const Blocks blocks = blocks_of(args, matrix);
  first_block = blocks.first;
  const unsigned place = index - matrix * in_matrix, top = place / in_group * kRasterRows;
  const unsigned height = min(kRasterRows, args.row_tiles - top);
  const int row =
      (top + place % in_group % height) * kRows + (is_cut ? (item + args.whole_tiles) % 2 * kHalfRows : 0);
  return {int(matrix), row, int(place % in_group / height * args.cluster + rank) * kColumns, blocks.count,
          is_cut || args.params.rows - row <= kHalfRows ? 1 : 2};
}

__device__ __forceinline__ void feed(const Arguments& args, const TensorMaps& maps) {
  Shared& shared = Shared::get();
  const int rank = blockIdx.x & (args.cluster - 1);
  Cursor stage, scales;
  unsigned count = 0;
  for (unsigned item = blockIdx.x / args.cluster; item < args.items; item += gridDim.x / args.cluster) {
    int block;
    const Tile tile = tile_of(args, item, rank, block);
    shared.tiles[count++ % kTileSlots] = tile;
#pragma unroll 1
    for (const int end = block + tile.blocks; block < end; ++block) {
      stage.wait_free(shared.free);
      auto& [a, b] = shared.stages[stage.index];
      Barrier& full = shared.full[stage.index];
      full.arrive_and_expect_tx(tile.halves * sizeof(a) / 2 + sizeof(b) + sizeof(shared.scales[0]));
#pragma unroll 1
      for (int row = rank * kSlabRows; row < tile.halves * kHalfRows; row += kHalfRows) {
        if (args.cluster == 1) {
          load_box(maps.a, full, kKeepInL2, a[row], 0, tile.row + row, block);
        } else {
          cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&maps.a, reinterpret_cast<uint64_t*>(&full), 0b11, kKeepInL2,
                                                 a[row], 0, tile.row + row, block);
        }
      }
      load_box(maps.b, full, kKeepInL2, b, 0, tile.column, block);
      load_box(maps.a_scales, full, kKeepInL2, shared.scales[scales.index].a, tile.row, block);
      load_box(maps.b_scales, full, kKeepInL2, shared.scales[scales.index].b, tile.column, block);
      stage.advance(kStages), scales.advance(kScaleSlots);
    }
  }
}

}  // namespace fp8blk::sm90::weight_gradient
