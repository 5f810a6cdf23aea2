// The scheduler warp: finds this CTA's tiles and hands them, with their bias, to the other warps.
#pragma once

#include "common/elements.cuh"
#include "common/launch.cuh"
#include "gemm/sm90/shared_memory.cuh"

namespace fp8blk::sm90 {

// Each lane counts the work in a 32nd of the batches, so that finding a unit walks only that span.
class BatchIndex {
 public:
  __device__ __forceinline__ explicit BatchIndex(const Arguments& args) {
    const int batches = args.params.shape.batches, lane = lane_index();
    span_ = ceil_div(batches, 32);
    end_ = args.scheduler.count_units(lane * span_, min((lane + 1) * span_, batches));
    for (int distance = 1; distance < min(batches, 32); distance *= 2) {
      const int64_t before = __shfl_up_sync(~0u, end_, distance);
      if (lane >= distance) end_ += before;
    }
  }

  __device__ __forceinline__ Tile find(const Arguments& args, int64_t unit, int rank) const {
    const int owner = __ffs(__ballot_sync(~0u, unit < end_)) - 1;
    if (owner < 0) return {-1, 0, 0, 0};
    const int64_t before = owner > 0 ? __shfl_sync(~0u, end_, owner - 1) : 0;
    return args.scheduler.locate(owner * span_, unit - before, rank);
  }

 private:
  int span_;
  int64_t end_;  // units up to the end of this lane's span; no more than that in lanes with no batch
};

// Reading weights before the previous kernel has finished would be a race. Moving them into L2 is not.
template <class T>
__device__ __forceinline__ int prefetch_weights(const Arguments& args, const Tile& tile, BlockRange blocks,
                                                int budget) {
  const GemmShape& shape = args.params.shape;
  const int end = min(blocks.end, blocks.begin + budget);
  if (tile.row == 0 && tile.column < shape.n) {
    const View& scales = args.params.w_scales;
    const int row = tile.column + lane_index() * T::kWeights / 32;
    const int part = (blocks.begin + lane_index() * (blocks.end - blocks.begin) / 32) * T::kParts;
    const char* scale = scales.row(tile.batch, min(row, shape.n - 1) / shape.block_n) +
                        scales.scale_offset(args.groups.of_part(part));
    asm volatile("prefetch.global.L2 [%0];" ::"l"(scale));
    if (cute::elect_one_sync()) {
      for (int block = blocks.begin; block < end; block += args.plan.wide_blocks) {
        cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&args.w_prefetch_map, block * (kBlockK / 4), tile.column,
                                               tile.batch);
      }
    }
    __syncwarp();
  }
  return end - blocks.begin;
}

template <class T>
__device__ __forceinline__ void schedule_tiles(const Arguments& args, const ClusterRole& role) {
  const Shared<T> shared{args.layout};
  Control& control = shared.control();
  const GemmParams& params = args.params;
  if (params.shape.routing != Routing::kDense) wait_for_previous_kernel();
  const BatchIndex index(args);

  int budget = args.plan.prefetch_blocks;
  int64_t unit = role.cluster;
  for (Cursor slot;; slot.advance(kTileSlots), unit += args.plan.clusters) {
    const Tile tile = index.find(args, unit, role.tile_rank);
    slot.wait_free(control.tile_free);
    if (lane_index() == 0) control.tiles[slot.index] = tile;
    warp_arrive(control.tile_full[slot.index]);
    if (!tile.exists()) return;
    if (budget > 0) budget -= prefetch_weights<T>(args, tile, role.blocks, budget);
    if (params.bias.data == nullptr) continue;

    wait_for_previous_kernel();
    for (int i = lane_index(); i < T::kWeights; i += 32) {
      const int column = min(tile.column + i, params.shape.n - 1);
      shared.bias(slot.index)[i] = load_float(params.bias.at(tile.batch, 0, column), params.bias.element);
    }
    warp_arrive(control.bias_full[slot.index]);
  }
}

}  // namespace fp8blk::sm90
