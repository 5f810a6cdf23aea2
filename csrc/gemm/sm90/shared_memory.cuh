// The kernel's buffers and the barriers that guard them (see kernel.cuh).
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "gemm/sm90/arguments.h"
#include "gemm/sm90/barriers.cuh"
#include "gemm/sm90/traits.cuh"

namespace fp8blk::sm90 {

struct Control {
  Tile tiles[kTileSlots];
  Barrier tokens_full[kMaxStages], stage_full[kMaxStages], stage_free[kMaxStages];
  Barrier chunk_full[kChunkSlots], chunk_free[kChunkSlots];
  Barrier tile_full[kTileSlots], bias_full[kTileSlots], tile_free[kTileSlots];
  Barrier staging_full, staging_free;
  Barrier inboxes_ready, inbox_full, mail_delivered;
  Barrier previous_kernel_done;
  volatile uint32_t sinks[16];  // one for each warp: keeps a load whose value nobody needs
};
static_assert(sizeof(Control) <= kControlBytes);

extern __shared__ __align__(1024) char shared_bytes[];

__device__ __forceinline__ Control& control_block() { return *reinterpret_cast<Control*>(shared_bytes); }
__device__ __forceinline__ char* stages() { return shared_bytes + kControlBytes; }

template <class T>
struct Shared {
  const SharedLayout& layout;

  __device__ __forceinline__ char* tokens(int stage) const { return stages() + stage * T::kCodeBytes; }
  __device__ __forceinline__ char* weights(int stage) const { return tokens(stage) + T::kTokenBytes; }
  // A chunk holds its token scales, part by part, and then its weight scales.
  __device__ __forceinline__ float* token_scales(int chunk) const {
    return reinterpret_cast<float*>(stages() + layout.scales) + chunk * T::kChunkFloats;
  }
  __device__ __forceinline__ float* weight_scales(int chunk) const {
    return token_scales(chunk) + T::kChunkBlocks * T::kParts * T::kTokens;
  }
  // The token scales that the quantizer warps made.
  __device__ __forceinline__ float* made_scales(int stage) const {
    return reinterpret_cast<float*>(stages() + layout.made_scales) + stage * T::kTokens;
  }
  __device__ __forceinline__ float* bias(int slot) const {
    return reinterpret_cast<float*>(stages() + layout.bias) + slot * T::kWeights;
  }
  __device__ __forceinline__ char* staging() const { return stages() + layout.staging; }
};

template <class T>
__device__ __forceinline__ void sync_math_warps() {
  asm volatile("bar.sync 1, %0;" ::"n"(32 * T::kMathWarps) : "memory");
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
    blocks = {args.split_points[split_rank], args.split_points[split_rank + 1]};
  }
};

// In a grouped product all experts' rows lie in one matrix.
__device__ __forceinline__ int token_batch(const Arguments& args, const Tile& tile) {
  return args.params.shape.routing == Routing::kGrouped ? 0 : tile.batch;
}

}  // namespace fp8blk::sm90
