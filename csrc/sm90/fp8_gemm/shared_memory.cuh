// The kernel's buffers and the barriers that guard them (see kernel.cuh).
#pragma once

#include "common/launch.cuh"
#include "sm90/common/tma.cuh"
#include "sm90/fp8_gemm/specialized_arguments.h"
#include "sm90/fp8_gemm/traits.cuh"

namespace fp8blk::sm90::fp8 {

struct Control {
  Tile tiles[kTileSlots];
  Barrier stage_full[kMaxStages], stage_free[kMaxStages];
  // These take one arrival each, and are set up as one more run of kMaxStages.
  Barrier tile_full[kTileSlots], columns_full[kTileSlots], chunk_full[kChunkSlots];
  Barrier chunk_made[kChunkSlots], staging_free, inputs_ready;
  Barrier tokens_full[kMaxStages];
  Barrier tile_free[kTileSlots], chunk_free[kChunkSlots];
  Barrier staging_full, inboxes_ready, inbox_full;
  volatile uint32_t sink;  // keeps a load whose value nobody needs
};
static_assert(offsetof(Control, tokens_full) - offsetof(Control, tile_full) == kMaxStages * sizeof(Barrier));
static_assert(sizeof(Control) <= kControlBytes);

__device__ __forceinline__ Control& control_block() { return *reinterpret_cast<Control*>(shared_bytes); }
__device__ __forceinline__ char* stages() { return shared_bytes + kControlBytes; }

template <class T>
struct Shared {
  const SharedLayout& layout;

  __device__ __forceinline__ char* tokens(int stage) const {
    return stages() + stage * T::kCodeBytes + T::kTokensAt;
  }
  __device__ __forceinline__ char* weights(int stage) const {
    return stages() + stage * T::kCodeBytes + T::kWeightsAt;
  }
  __device__ __forceinline__ char* m_tail(int stage) const {
    return stages() + stage * T::kCodeBytes + T::kMTailAt;
  }
  // A chunk holds its token scales, part by part, then its weight scales, and then the M tail's.
  __device__ __forceinline__ float* token_scales(int chunk) const {
    return reinterpret_cast<float*>(stages() + layout.scales) + chunk * T::kChunkFloats;
  }
  __device__ __forceinline__ float* weight_scales(int chunk) const {
    return token_scales(chunk) + T::kChunkBlocks * T::kParts * T::kTokenScalePitch;
  }
  __device__ __forceinline__ float* m_tail_scales(int chunk) const {
    return weight_scales(chunk) + T::kMTailScalesAt;
  }
  // The token scales that the quantizer warps made, part by part.
  __device__ __forceinline__ float* made_scales(int stage) const {
    return reinterpret_cast<float*>(stages() + layout.made_scales) + stage * T::kParts * T::kTokens;
  }
  __device__ __forceinline__ float* bias(int slot) const {
    return reinterpret_cast<float*>(stages() + layout.columns) + slot * 2 * T::kSlabWeights;
  }
  __device__ __forceinline__ float* column_scales(int slot) const { return bias(slot) + T::kSlabWeights; }
  __device__ __forceinline__ char* staging() const { return stages() + layout.staging; }
};

template <class T>
__device__ __forceinline__ void sync_math_warps() {
  asm volatile("bar.sync 1, %0;" ::"n"(32 * T::kMathWarps) : "memory");
}

// This CTA's place in its cluster, which shares either a tile's K or operands, never both.
struct ClusterRole {
  int cluster, rank, split_rank, tile_rank;
  BlockRange blocks;

  __device__ __forceinline__ explicit ClusterRole(const Arguments& args) {
    rank = cute::block_rank_in_cluster();
    cluster = args.cluster_size.divide(blockIdx.x);
    split_rank = args.plan.splits > 1 ? rank : 0;
    tile_rank = rank - split_rank;
    blocks = {split_point(args.cluster_blocks, args.cluster_size, split_rank),
              split_point(args.cluster_blocks, args.cluster_size, split_rank + 1)};
  }
};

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

template <class T>
__device__ __forceinline__ TileGrid tile_grid(const Arguments& args) {
  return {T::kTokens, T::kWeights, args.plan.cluster_rows, args.plan.cluster_columns};
}

template <class T>
__device__ __forceinline__ MTailSlice m_tail_slice(const Arguments& args, int tile_row) {
  if constexpr (!T::kMTail) return {};
  return MTail{args.params.shape.m, args.m_tail_end}.slice(T::kTokens, T::kWeights, tile_row);
}

// With args.has_first_wave, the warps that start the first loads find their tile while the barriers are being
// set up.
template <class T>
__device__ __forceinline__ Tile first_tile(const Arguments& args, const ClusterRole& role) {
  Tile tile = args.first_wave.tile(tile_grid<T>(args), role.cluster, role.tile_rank);
  asm volatile("" : "+r"(tile.row), "+r"(tile.column));  // here, and not after the barrier
  return tile;
}

// Each warp meets the math warps that set the barriers up, once. After that it may use this CTA's barriers.
// The TMA warp must wait for nobody else, and the scale warps have much to work out first, so each of these
// three meets them alone.
constexpr int kSetUpWarps = 4;
enum LoneWarp { kTmaWarp = 4, kFirstScaleWarp, kSecondScaleWarp };  // the barrier that it takes
constexpr int kQuantizerBarrier = kSecondScaleWarp + 1, kFirstPingPongBarrier = kQuantizerBarrier + 1;

__device__ __forceinline__ void release_lone_warps() {
#pragma unroll
  for (int barrier = kTmaWarp; barrier <= kSecondScaleWarp; ++barrier)
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(32 * (kSetUpWarps + 1)) : "memory");
}
template <LoneWarp kWarp>
__device__ __forceinline__ void meet_set_up_warps() {
  asm volatile("bar.sync %0, %1;" ::"n"(int{kWarp}), "n"(32 * (kSetUpWarps + 1)) : "memory");
}

__device__ __forceinline__ void sync_quantizer_warps() {
  __syncwarp();
  asm volatile("bar.sync %0, 128;" ::"n"(kQuantizerBarrier) : "memory");
}

// Once a warp has called both, it may use its peers' barriers too.
__device__ __forceinline__ void arrive_in_cluster(const Arguments& args) {
  if (args.has_cluster) cute::cluster_arrive_relaxed();
}
__device__ __forceinline__ void meet_cluster(const Arguments& args) {
  if (args.has_cluster) cute::cluster_wait();
}

// For all but the lone warps.
template <class T>
__device__ __forceinline__ void meet_cta(const Arguments& args) {
  asm volatile("bar.sync 0, %0;" ::"n"(T::kThreads - 3 * 32) : "memory");
  arrive_in_cluster(args);
}

// The streaming quantizer has done this waiting before it let this kernel start.
__device__ __forceinline__ void wait_for_inputs(const Arguments& args) {
  if (args.params.token_flags == nullptr) wait_for_previous_kernel();
}

// The row of the weight that is a tile's `i`-th.
template <class T>
__device__ __forceinline__ int weight_row(const Arguments& args, const Tile& tile, int i) {
  if constexpr (!T::kSwiglu) return tile.column + i;
  return tile.column / 2 + i % T::kMmaColumns + (i < T::kMmaColumns ? 0 : args.params.shape.n / 2);
}

// The first row of the weight that a tile's `slot`-th scale is for.
template <class T>
__device__ __forceinline__ int scaled_row(const Arguments& args, const Tile& tile, int slot) {
  constexpr int kInHalf = T::kWeightScaleSlots / 2;
  const int skipped = T::kPaired && slot >= kInHalf ? kInHalf - T::kWeightScales : 0;
  return weight_row<T>(args, tile, (slot - skipped) * T::kWeightsPerScale);
}

// The rows ahead of a tile whose token scales TMA loads along with its own.
template <class T>
__device__ __forceinline__ int scales_before(const Arguments& args, const Tile& tile) {
  return T::kTokenScalePitch > T::kTokens && args.has_a_scales_map ? tile.row & 3 : 0;
}

// In a grouped product all experts' rows lie in one matrix.
__device__ __forceinline__ int token_batch(const Arguments& args, const Tile& tile) {
  return args.params.shape.routing == Routing::kGrouped ? 0 : tile.batch;
}

}  // namespace fp8blk::sm90::fp8
