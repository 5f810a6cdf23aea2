// What the fused experts' kernel is launched with, and its buffers (see kernel.cu).
#pragma once

#include "common/launch.cuh"
#include "sm90/common/tma.cuh"
#include "sm90/fused_moe/fused_moe.h"

namespace fp8blk::sm90::fused_moe {

constexpr int kMathWarps = 8, kGatherThreads = 64, kThreads = 32 * (kMathWarps + 2) + kGatherThreads;
constexpr int kItemSlots = 4, kStages = 4;
constexpr int kHalfRows = kTileRows / 2, kHalfBytes = kHalfRows * kBlockK;
constexpr int kStagedPitch = 2 * 2 * kHalfRows + 16;  // the padding keeps stmatrix's rows in different banks

// One of the two products. The halves of the first's tiles are gate and up if it has both, and otherwise
// neighbours.
struct Phase {
  CUtensorMap weights;
  View weight_scales, codes, scales;
  int n, k, blocks, tiles;
  int tile_step, half_step;  // in weight rows
  Divisor by_tiles, by_block_n, by_block_k, slots_in_row;
  bool scales_columns;  // as in GemmShape
};

enum PhaseIndex { kUp, kDown, kDone };

struct Arguments {
  Phase phases[2];
  Agenda* agenda;
  int guessed_items;  // the first ones, whose weights may be loaded before the wait
  int stage_bytes;
  int group_lanes;  // strips in a group of activations, or in a K block of one
  View products, unscaled;
  Layer layer;
  RouteParams route;  // unless it has no tokens, every CTA routes them
};

// One tile of one product for one slot group.
struct Item {
  int phase, slot_group, expert, rows, tile;
  int slots[kMaxGroupSlots];
};

struct alignas(16) StageScales {
  float tokens[kMaxParts][kMaxGroupSlots];
  float weights[2];
};

// What a CTA that routes for itself has in the place of the agenda's slot groups.
struct Choices {
  uint32_t chosen[32];  // a bit for each id that some live slot has
  int16_t ids[kMaxSelfRoutedSlots], experts[kMaxSelfRoutedSlots];  // -1 unless the slot is live
};

// After it come the stages, each two halves and then its tokens, and last the staged tile.
struct alignas(1024) Header {
  Barrier item_full[kItemSlots], item_free[kItemSlots];
  Barrier stage_full[kStages], stage_free[kStages];
  Barrier guess_full[kStages];
  Item items[kItemSlots];
  StageScales scales[kStages];
  Choices choices;
  bool is_last;  // this CTA finished its slot group's first product
};

__device__ __forceinline__ Header& header() { return *reinterpret_cast<Header*>(shared_bytes); }

__device__ __forceinline__ char* stage_codes(const Arguments& args, int stage) {
  return shared_bytes + sizeof(Header) + stage * args.stage_bytes;
}

__device__ __forceinline__ char* staged_tile(const Arguments& args) { return stage_codes(args, kStages); }

// A math warp multiplies 16 weight rows of each half, and each of its lanes looks after the scales of one.
__device__ __forceinline__ const char* scales_of_lane(const Phase& phase, const Item& item, int warp) {
  const int row =
      item.tile * phase.tile_step + lane_index() / 16 * phase.half_step + 16 * warp + lane_index() % 16;
  return phase.weight_scales.row(item.expert, phase.by_block_n.divide(min(row, phase.n - 1)));
}

__device__ __forceinline__ void meet_math_warps() {
  asm volatile("bar.sync 1, %0;" ::"n"(32 * kMathWarps) : "memory");
}

// Calls `f(item)` for each item that the claiming warp hands out. A whole warp calls.
template <class F>
__device__ __forceinline__ void for_each_item(F f) {
  for (Cursor slot;; slot.advance(kItemSlots)) {
    slot.wait_full(header().item_full);
    const Item& item = header().items[slot.index];
    if (__shfl_sync(~0u, item.phase, 0) == kDone) return;
    f(item);
    warp_arrive(header().item_free[slot.index]);
  }
}

}  // namespace fp8blk::sm90::fused_moe
