// The scheduler warp: finds this CTA's tiles and hands them to the other warps, and stores them when they are
// done.
#pragma once

#include "sm90/fp8_gemm/epilogue.cuh"
#include "sm90/fp8_gemm/first_loads.cuh"
#include "sm90/fp8_gemm/prefetch_weights.cuh"
#include "sm90/fp8_gemm/tile_queue.cuh"

namespace fp8blk::sm90::fp8 {

template <class T>
__device__ __forceinline__ void schedule_tiles(const Arguments& args, const TensorMaps& maps,
                                               const ClusterRole& role) {
  Control& control = control_block();
  const Tile first = first_tile<T>(args, role);
  if (args.has_first_wave && lane_index() == 0) control.tiles[0] = first;
  __syncwarp();
  meet_cta<T>(args);
  WeightPrefetch<T> prefetch(args, role);
  if (args.has_first_wave) {
    warp_arrive(control.tile_full[0]);
    prefetch.start(first);
  }
  if (args.has_out_map && cute::elect_one_sync()) prefetch_descriptor(&maps.out);
  __syncwarp();
  meet_cluster(args);
  if (args.params.shape.routing != Routing::kDense && !args.params.rows_are_settled)
    wait_for_previous_kernel();
  if (args.params.rows_are_settled) __threadfence();  // as the wait would, drops what L1 holds of old rows
  TileQueue<T> queue(args, role);
  // The ring of slots doubles as the list of tiles that are yet to be stored.
  const bool stores = !T::kSwapAB && args.has_out_map;
  unsigned found = args.has_first_wave, stored = 0;
#pragma unroll 1
  for (bool more = true; more || (stores && stored < found);) {
    if (!T::kSwiglu && stores && (!more || found - stored == kTileSlots)) {
      store_staged_tile<T>(args, maps, Tile(control.tiles[stored % kTileSlots]), stored % 2,
                           !more && stored + 1 == found);
      ++stored;
      continue;
    }
    const Tile tile = queue.next();
    const Cursor slot{int(found % kTileSlots), found / kTileSlots % 2};
    slot.wait_free(control.tile_free);
    if (lane_index() == 0) control.tiles[slot.index] = tile;
    warp_arrive(control.tile_full[slot.index]);
    more = tile.exists();
    // Once, when the other warps have all the tiles that they can take.
    if (more ? found == kTileSlots - 1 : found < kTileSlots) prefetch.run(found + more);
    found += more;
  }
}

}  // namespace fp8blk::sm90::fp8
