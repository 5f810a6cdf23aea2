// The scheduler warp: finds this CTA's tiles and hands them to the other warps, and stores them when they are
// done.
#pragma once

#include "sm90/fp8_gemm/epilogue.cuh"
#include "sm90/fp8_gemm/first_loads.cuh"
#include "sm90/fp8_gemm/prefetch_weights.cuh"

namespace fp8blk::sm90::fp8 {

// Each lane counts the work in a 32nd of the batches, so that finding a unit walks only that span.
class BatchIndex {
 public:
  __device__ __forceinline__ explicit BatchIndex(const Arguments& args) {
    if (args.has_first_wave) return;
    const int batches = args.scheduler.batches(), lane = lane_index();
    span_ = ceil_div(batches, 32);
    if (batches <= 1) {
      end_ = args.scheduler.count_units(0, batches);
      return;
    }
    end_ = args.scheduler.count_units(lane * span_, min((lane + 1) * span_, batches));
    for (int distance = 1; distance < min(batches, 32); distance *= 2) {
      const int64_t before = __shfl_up_sync(~0u, end_, distance);
      if (lane >= distance) end_ += before;
    }
  }

  __device__ __forceinline__ Tile find(const Arguments& args, int64_t unit, int rank) const {
    if (args.has_first_wave)
      return unsigned(unit) < args.units ? args.scheduler.locate_dense(unit, rank) : Tile{-1, 0, 0, 0};
    const int owner = __ffs(__ballot_sync(~0u, unit < end_)) - 1;
    if (owner < 0) return {-1, 0, 0, 0};
    const int64_t before = owner > 0 ? __shfl_sync(~0u, end_, owner - 1) : 0;
    return args.scheduler.locate(owner * span_, unit - before, rank);
  }

 private:
  int span_ = 0;
  int64_t end_ = 0;  // units up to the end of this lane's span; no more than that in lanes with no batch
};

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
  if (args.has_out_map && cute::elect_one_sync()) cute::prefetch_tma_descriptor(&maps.out);
  __syncwarp();
  meet_cluster(args);
  if (args.params.shape.routing != Routing::kDense && !args.params.rows_are_settled)
    wait_for_previous_kernel();
  if (args.params.rows_are_settled) __threadfence();  // as the wait would, drops what L1 holds of old rows
  const BatchIndex index(args);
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
    const Tile tile = index.find(args, role.cluster + int64_t{found} * args.plan.clusters, role.tile_rank);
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
