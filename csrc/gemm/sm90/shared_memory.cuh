// The kernel's buffers and the barriers that guard them (see kernel.cuh).
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "gemm/sm90/arguments.h"
#include "gemm/sm90/traits.cuh"

namespace fp8blk::sm90 {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

struct Control {
  Tile tiles[kTileSlots];
  Barrier stage_full[kMaxStages], stage_free[kMaxStages];
  Barrier tile_full[kTileSlots], bias_full[kTileSlots], tile_free[kTileSlots];
  Barrier partial_sums_full;
};
static_assert(sizeof(Control) <= kBarrierBytes);

extern __shared__ __align__(1024) char shared_bytes[];

template <class T>
struct Shared {
  const SharedLayout& layout;

  __device__ __forceinline__ char* tokens(int stage) const { return shared_bytes + stage * T::kCodeBytes; }
  __device__ __forceinline__ char* weights(int stage) const { return tokens(stage) + T::kTokens * kBlockK; }
  __device__ __forceinline__ float* token_scales(int stage, int part) const {
    return reinterpret_cast<float*>(shared_bytes + layout.scales) +
           (stage * T::kParts + part) * T::kScalesPerPart;
  }
  __device__ __forceinline__ float* weight_scales(int stage, int part) const {
    return token_scales(stage, part) + T::kTokens;
  }
  __device__ __forceinline__ float* bias(int slot) const {
    return reinterpret_cast<float*>(shared_bytes + layout.bias) + slot * T::kWeights;
  }
  __device__ __forceinline__ char* staging() const { return shared_bytes + layout.staging; }
  __device__ __forceinline__ Control& control() const {
    return *reinterpret_cast<Control*>(shared_bytes + layout.barriers);
  }
};

// A place in a ring of buffers. `phase` flips with each lap.
struct Cursor {
  int index = 0;
  uint32_t phase = 0;

  // By at most one lap.
  __device__ __forceinline__ void advance(int ring_size, int steps = 1) {
    index += steps;
    if (index >= ring_size) index -= ring_size, phase ^= 1;
  }
  __device__ __forceinline__ void wait_full(const Barrier* full) const { full[index].wait(phase); }
  // Passes at once in the first lap.
  __device__ __forceinline__ void wait_free(const Barrier* free) const { free[index].wait(phase ^ 1); }
};

// One arrival for the warp, after all that its lanes have done so far.
__device__ __forceinline__ void warp_arrive(const Barrier& barrier) {
  __syncwarp();
  if (lane_index() == 0) barrier.arrive();
}

// Calls `f(tile, slot)` for each tile that the scheduler warp hands out. A whole warp calls.
template <class F>
__device__ __forceinline__ void for_each_tile(Control& control, F f) {
  for (Cursor slot;; slot.advance(kTileSlots)) {
    slot.wait_full(control.tile_full);
    const Tile& tile = control.tiles[slot.index];
    if (!tile.exists()) return;
    f(tile, slot);
    warp_arrive(control.tile_free[slot.index]);
  }
}

// This CTA's place in its cluster, which shares either a tile's K or operands, never both.
struct ClusterRole {
  int cluster, split_rank, tile_rank;
  BlockRange blocks;

  __device__ __forceinline__ explicit ClusterRole(const Arguments& args) {
    const int rank = cute::block_rank_in_cluster();
    cluster = cute::cluster_id_in_grid().x;
    split_rank = args.plan.splits > 1 ? rank : 0;
    tile_rank = rank - split_rank;
    blocks = split_blocks(args.params.shape.k_blocks(), args.plan.splits, split_rank);
  }
};

// In a grouped product all experts' rows lie in one matrix.
__device__ __forceinline__ int token_batch(const Arguments& args, const Tile& tile) {
  return args.params.shape.routing == Routing::kGrouped ? 0 : tile.batch;
}

}  // namespace fp8blk::sm90
