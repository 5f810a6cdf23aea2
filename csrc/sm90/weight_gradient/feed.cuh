// The thread that finds a CTA's tiles and loads their codes and scales.
#pragma once

#include "sm90/common/tma.cuh"
#include "sm90/weight_gradient/shared_memory.cuh"

namespace fp8blk::sm90::weight_gradient {

struct Blocks {
  int first, count;
};

__device__ __forceinline__ Blocks blocks_of(const Params& params, int expert) {
  if (params.offsets.data == nullptr) return {0, params.blocks};
  const auto end_of = [&](int expert) -> unsigned {
    return expert < 0 ? 0 : max(*reinterpret_cast<const int*>(params.offsets.at(0, 0, expert)), 0);
  };
  const unsigned start = end_of(expert - 1), end = max(end_of(expert), start);
  const int first = start / kBlockK + (params.spaced ? expert : 0);
  return {first, clamped(params.blocks - first, 0, int(ceil_div(end - start, unsigned{kBlockK})))};
}

// Where an item's operands lie.
struct Source {
  int row, column, halves;
  Blocks blocks;
};

// Also describes the item in `tile`.
__device__ __forceinline__ Source source_of(const Arguments& args, unsigned item, int rank, Tile& tile) {
  const Schedule& schedule = args.schedule;
  const bool is_last = item >= schedule.whole_tiles, is_cut = is_last && schedule.halves == 2;
  const unsigned piece = is_last ? item - schedule.whole_tiles : 0, split = schedule.in_split.divide(piece);
  const unsigned in_split = piece - split * schedule.last_tiles * schedule.halves;
  const unsigned last_tile = in_split >> is_cut, index = is_last ? schedule.whole_tiles + last_tile : item;
  const int below = is_cut ? in_split % 2 * kHalfRows : 0;
  const bool is_partial = tile.is_partial = is_last && schedule.splits > 1;
  if (is_partial) tile.to = {schedule.partial_tile(split, last_tile, rank), below, 0};

  Blocks blocks = blocks_of(args.params, schedule.in_matrix.divide(index));
  if (is_partial) {
    const int share = schedule.by_splits.divide(blocks.count + schedule.splits - 1), before = split * share;
    blocks = {blocks.first + before, min(share, blocks.count - before)};
  }
  if (blocks.count <= 0)
    blocks = {args.params.blocks, 1};  // multiplies the zeros that TMA gives past the end
  tile.blocks = blocks.count;

  Place place = schedule.place_of(index, rank);
  place.row += below;
  if (!is_partial) tile.to = place;
  const int halves = tile.halves = is_cut || args.params.rows - place.row <= kHalfRows ? 1 : 2;
  return {place.row, place.column, halves, blocks};
}

__device__ __forceinline__ void feed(const Arguments& args, const TensorMaps& maps) {
  Shared& shared = Shared::get();
  const int cluster = args.schedule.cluster, rank = blockIdx.x & (cluster - 1);
  Cursor stage, scales;
  unsigned count = 0;
  for (unsigned item = blockIdx.x / cluster; item < args.schedule.items; item += gridDim.x / cluster) {
    const Source source = source_of(args, item, rank, shared.tiles[count++ % kTileSlots]);
#pragma unroll 1
    for (int block = source.blocks.first, end = block + source.blocks.count; block < end; ++block) {
      stage.wait_free(shared.free);
      auto& [a, b] = shared.stages[stage.index];
      Barrier& full = shared.full[stage.index];
      full.arrive_and_expect_tx(source.halves * sizeof(a) / 2 + sizeof(b) + sizeof(shared.scales[0]));
#pragma unroll 1
      for (int row = rank * kSlabRows; row < source.halves * kHalfRows; row += kHalfRows) {
        if (cluster == 1) {
          load_box(maps.a, full, kKeepInL2, a[row], 0, source.row + row, block);
        } else {
          cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&maps.a, reinterpret_cast<uint64_t*>(&full), 0b11, kKeepInL2,
                                                 a[row], 0, source.row + row, block);
        }
      }
      load_box(maps.b, full, kKeepInL2, b, 0, source.column, block);
      load_box(maps.a_scales, full, kKeepInL2, shared.scales[scales.index].a, source.row, block);
      load_box(maps.b_scales, full, kKeepInL2, shared.scales[scales.index].b, source.column, block);
      stage.advance(kStages), scales.advance(kScaleSlots);
    }
  }
}

}  // namespace fp8blk::sm90::weight_gradient
