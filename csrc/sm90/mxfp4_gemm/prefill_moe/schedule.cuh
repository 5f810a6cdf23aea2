// The scheduling warp of a pair's first CTA. The pairs claim items in one order: all of the first product's,
// and then all of the second's.
#pragma once

#include "common/global_memory.cuh"
#include "sm90/mxfp4_gemm/prefill_moe/shared_memory.cuh"

namespace fp8blk::sm90::mxfp4::prefill_moe {

// Waits only for items that were claimed earlier, by pairs that are running.
__device__ __forceinline__ Item find_item(const Arguments& args) {
  const int listed = __ldcg(args.agenda.counters + Agenda::kRowTiles);
  int claim = uniform(lane_index() == 0 ? atomicAdd(args.agenda.counters + Agenda::kClaims, 1) : 0);
  const int row_tiles = uniform(listed);
  const bool is_up = claim < row_tiles * args.up.items;
  if (!is_up) claim -= row_tiles * args.up.items;
  const Phase& phase = is_up ? args.up : args.down;
  const int row_tile = phase.by_items.divide(claim);
  if (row_tile >= row_tiles) return {};
  const RowTile* tile = args.agenda.row_tiles + row_tile;
  const int4 own = __ldcg(reinterpret_cast<const int4*>(tile));
  while (!is_up && uniform(load_acquire(&tile->activated)) < 2 * args.up.tiling.across) __nanosleep(200);
  return {is_up ? row_tile : -1, own.y, (claim - row_tile * phase.items) * phase.tiles_in_item,
          uint16_t(own.x), uint16_t(own.z)};
}

// Sends both CTAs their `count`-th item. A whole warp calls.
__device__ __forceinline__ void hand_out_item(const Arguments& args, unsigned count) {
  const Cursor slot{int(count % kItemSlots), count / kItemSlots % 2};
  slot.wait_free(shared().item_free);
  const Item item = find_item(args);
  if (const int rank = lane_index(); rank < 2) {
    const Barrier& full = shared().item_full[slot.index];
    full.arrive_and_expect_tx(sizeof(Item), rank);
    send(std::bit_cast<uint4>(item), address_in(rank, &shared().items[slot.index]), address_in(rank, &full));
  }
  __syncwarp();
}

}  // namespace fp8blk::sm90::mxfp4::prefill_moe
