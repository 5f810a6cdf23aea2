// The MXFP4 kernel's buffers (see kernel.cuh).
#pragma once

#include "common/launch.cuh"
#include "sm90/mxfp4_gemm/arguments.h"
#include "sm90/mxfp4_gemm/cluster.cuh"
#include "sm90/mxfp4_gemm/exponents.cuh"
#include "sm90/mxfp4_gemm/slab.cuh"

namespace fp8blk::sm90::mxfp4 {

constexpr int kItemSlots = 8;
constexpr int kChunkSlots = 4, kChunkBlocks = 4;

// One part of one tile.
struct alignas(64) Item {
  int phase, weight_batch, token_batch;
  int row, rows;  // of the tokens
  int column;     // the first half's first weight
  int first_block, blocks;
  int part;
  int split_tile;  // its place in the exchange
  int slot_group;
  int shares_weights;  // with other tiles
};

template <int kIndex>
struct Traits {
  static constexpr Variant kVariant = kVariants[kIndex];
  static constexpr int kSlabs = kVariant.slabs, kTokens = kVariant.tokens, kStages = kVariant.stages;
  static constexpr int kWeights = kVariant.weights(), kHalfRows = kWeights / 2;
  static constexpr int kMathWarps = 4 * kVariant.warpgroups, kMathThreads = 32 * kMathWarps;
  static constexpr int kThreads = kMathThreads + 128;
  static constexpr int kRegisters = kVariant.registers;
  static constexpr int kMathRegisters = greatest(kVariant.math_registers, kRegisters);
  static constexpr int kFeedRegisters = kRegisters - (kMathRegisters - kRegisters) * kVariant.warpgroups;
  static constexpr bool kFineGroups = kVariant.fine_groups, kServesExperts = kVariant.serves_experts(),
                        kGathers = kVariant.gathers();
  static constexpr int kTokenGroups = kFineGroups ? kBlockK / kGroup : 1;

  struct alignas(1024) Stage {
    char tokens[kTokens * kBlockK];
    char weights[kWeights * kWeightBlockBytes];
  };

  struct Chunk {
    // A word for each weight: its drops below its reference, or for fine groups its exponents. The padding
    // keeps the K blocks in different banks.
    uint32_t exponents[kChunkBlocks][kWeights + 8];
    alignas(16) uint32_t strays[kWeights / kSlabRows];  // not 0 if the slab has a drop that no table serves
  };

  struct Shared {
    Stage stages[kStages];
    // The rounded tile: for each slab, a row for each token, with the 128-byte swizzle.
    char staged[kWeights / kSlabRows][kTokens][2 * kSlabRows];
    Chunk chunks[kChunkSlots];
    uint8_t references[kItemSlots][kWeights];
    alignas(16) float token_scales[kStages][kTokenGroups][kTokens];  // in the order of scale_place()
    Item items[kItemSlots];
    Barrier item_full[kItemSlots], item_free[kItemSlots];
    Barrier stage_full[kStages], stage_free[kStages];
    Barrier chunk_full[kChunkSlots], chunk_free[kChunkSlots];
  };
  static_assert(sizeof(Shared) <= kWholeSmBytes);

  static __device__ __forceinline__ Shared& shared() { return *reinterpret_cast<Shared*>(shared_bytes); }
};

// The exponents that the item's weights are upconverted against. They come with its first chunk.
template <class T>
__device__ __forceinline__ uint8_t* references_of(const Item& item) {
  return T::shared().references[uint32_t(&item - T::shared().items)];
}

// A math thread's first weight in the tile.
template <class T>
__device__ __forceinline__ int first_row(int warp) {
  return warp / 4 * T::kSlabs * kSlabRows + warp % 4 * 16 + lane_index() / 4;
}

template <class T>
__device__ __forceinline__ void meet_math_warps() {
  asm volatile("bar.sync 1, %0;" ::"n"(T::kMathThreads) : "memory");
}

__device__ __forceinline__ void meet_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, 128;" ::"r"(kFirstWarpgroupBarrier + warpgroup) : "memory");
}

// Calls `f(item, phase)` for each item that the scheduling warp hands out. A whole warp calls.
template <class T, class F>
__device__ __forceinline__ void for_each_item(const Arguments& args, F f) {
  auto& shared = T::shared();
  for (Cursor slot;; slot.advance(kItemSlots)) {
    slot.wait_full(shared.item_full);
    const Item& item = shared.items[slot.index];
    const int phase = uniform(item.phase);
    if (phase == kDone) return;
    f(item, args.phases[T::kServesExperts ? phase : kFirst]);
    warp_arrive(shared.item_free[slot.index]);
  }
}

}  // namespace fp8blk::sm90::mxfp4
