// What the fused experts' kernel is launched with, and its buffers (see kernel.cu).
#pragma once

#include "common/launch.cuh"
#include "sm90/common/tma.cuh"
#include "sm90/fused_moe/fused_moe.h"

namespace fp8blk::sm90::fused_moe {

constexpr int kMathWarps = 8, kGatherThreads = 64, kThreads = 32 * (kMathWarps + 2) + kGatherThreads;
constexpr int kItemSlots = 4, kStages = 4;
constexpr int kHalfRows = 128, kHalfBytes = kHalfRows * kBlockK;
constexpr int kStagedPitch = 2 * 2 * kHalfRows + 16;  // the padding keeps stmatrix's rows in different banks

// One of the two products. The halves of the first's tiles are gate and up, and of the second's, neighbours.
struct Phase {
  CUtensorMap weights;
  View weight_scales, codes, scales;
  int n, blocks, tiles;
  int tile_step, half_step;  // in weight rows
  Divisor by_tiles, by_block_n, slots_in_row;
};

enum PhaseIndex { kUp, kDown, kDone };

struct Arguments {
  Phase phases[2];
  Agenda* agenda;
  int stage_bytes;
  View products;
  View routing_weights;  // unless null, they multiply gate and up
  int top_k;
  Activation activation;
};

// One tile of one product for one slot group.
struct Item {
  int phase, slot_group, expert, rows, tile;
  int slots[kMaxGroupSlots];
};

struct alignas(16) StageScales {
  float tokens[kMaxGroupSlots];
  float weights[2];
};

// After it come the stages, each two halves and then its tokens, and last the staged tile.
struct alignas(1024) Header {
  Barrier item_full[kItemSlots], item_free[kItemSlots];
  Barrier stage_full[kStages], stage_free[kStages];
  Item items[kItemSlots];
  StageScales scales[kStages];
};

__device__ __forceinline__ Header& header() { return *reinterpret_cast<Header*>(shared_bytes); }

__device__ __forceinline__ char* stage_codes(const Arguments& args, int stage) {
  return shared_bytes + sizeof(Header) + stage * args.stage_bytes;
}

__device__ __forceinline__ char* staged_tile(const Arguments& args) { return stage_codes(args, kStages); }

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
