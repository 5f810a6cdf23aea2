// The thread that finds a CTA's tiles and loads their codes and scales.
#pragma once

#include "sm90/common/tma.cuh"
#include "sm90/weight_gradient/shared_memory.cuh"

namespace fp8blk::sm90::weight_gradient {

constexpr unsigned kRasterRows = 8;  // tiles in a column of a rasterization group

__device__ __forceinline__ Tile tile_of(const Arguments& args, unsigned item, int rank) {
  const bool is_cut = item >= args.whole_tiles;
  const unsigned index = is_cut ? (item + args.whole_tiles) / 2 : item;
  const unsigned in_matrix = args.row_tiles * args.column_tiles, in_group = kRasterRows * args.column_tiles;
  const unsigned place = index % in_matrix, top = place / in_group * kRasterRows;
  const unsigned height = min(kRasterRows, args.row_tiles - top);
  const int row =
      (top + place % in_group % height) * kRows + (is_cut ? (item + args.whole_tiles) % 2 * kHalfRows : 0);
  return {int(index / in_matrix), row, int(place % in_group / height * args.cluster + rank) * kColumns,
          args.params.blocks, is_cut || args.params.rows - row <= kHalfRows ? 1 : 2};
}

// Narrows the tile's blocks to its expert's, and gives the first of them.
__device__ __forceinline__ int find_blocks(const Params& params, Tile& tile) {
  if (params.offsets.data == nullptr) return 0;
  const auto end_of = [&](int expert) -> unsigned {
    return expert < 0 ? 0 : max(*reinterpret_cast<const int*>(params.offsets.at(0, 0, expert)), 0);
  };
  const unsigned start = end_of(tile.expert - 1), end = max(end_of(tile.expert), start);
  const int first = start / kBlockK + (params.spaced ? tile.expert : 0);
  tile.blocks = min(int(ceil_div(end - start, unsigned{kBlockK})), params.blocks - first);
  if (tile.blocks > 0) return first;
  tile.blocks = 1;  // an empty expert multiplies the zeros that TMA gives past the end
  return params.blocks;
}

__device__ __forceinline__ void feed(const Arguments& args, const TensorMaps& maps) {
  Shared& shared = Shared::get();
  const int rank = blockIdx.x & (args.cluster - 1);
  Cursor stage, scales;
  unsigned count = 0;
  for (unsigned item = blockIdx.x / args.cluster; item < args.items; item += gridDim.x / args.cluster) {
    Tile tile = tile_of(args, item, rank);
    int block = find_blocks(args.params, tile);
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
