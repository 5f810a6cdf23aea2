// The arguments and buffers of the MXFP4 kernel for many rows (see kernel.cuh).
#pragma once

#include <cuda.h>

#include "common/launch.cuh"
#include "gemm/tile_scheduler.h"
#include "sm90/mxfp4_gemm/cluster.cuh"
#include "sm90/mxfp4_gemm/prefill/gemm.h"
#include "sm90/mxfp4_gemm/upconvert.cuh"

namespace fp8blk::sm90::mxfp4::prefill {

constexpr int kMathWarps = 8, kUpconvertingWarps = 4, kWarps = 16;
constexpr int kItemSlots = 4;
constexpr int kStoreRows = 16;  // of a box of out_map
constexpr int kScaleRun = 4;    // scales in the 16 bytes that TMA aligns to

struct Arguments {
  CUtensorMap weight_map, token_map, out_map;
  const ExponentRecord* records;
  const int* redo;
  View token_scales, bias, out;
  int n, m, blocks, tiles_across;
  bool has_token_batches;

  TileScheduler scheduler;  // if the routing is dense
  int dense_items, tile_rows;
  const RowTile* row_tiles;  // if not
  const int* listed;
  int* claims;
  int items_across;
  Divisor by_items_across;
};

// The tiles of a pair of CTAs, which have the same tokens.
struct alignas(16) Item {
  int batch, row;
  int rows;  // 0 once the work is done
  int column;
};

// The result either leaves through shared memory, or leaves that room to longer rings.
template <bool kStagesResult>
struct Traits {
  static constexpr bool kStaged = kStagesResult;
  static constexpr int kTokenStages = kStaged ? 3 : 4, kCodeStages = kStaged ? 3 : 4,
                       kPassSlots = kStaged ? 2 : 3;

  struct Shared {
    char tokens[kTokenStages][kTokens * kBlockK];
    char upconverted[kPassSlots][kWeights * kBlockK];
    char codes[kCodeStages][kWeights * kWeightBlockBytes];
    // For each half of the weights, a row for each token, with the 128-byte swizzle.
    char staged[2][kStaged ? kTokens : 1][2 * kHalfRows];
    float token_scales[kTokenStages][kTokens + kScaleRun];
    float4 factors[kPassSlots][8 * kMathWarps];  // of the four rows of each quad of math threads
    ExponentRecord records[kCodeStages];
    Item items[kItemSlots];
    alignas(16) int largest_in_warp[kUpconvertingWarps];
    int ends_block[kPassSlots];
    Barrier item_full[kItemSlots], item_free[kItemSlots];
    Barrier tokens_full[kTokenStages], tokens_free[kTokenStages];
    Barrier codes_full[kCodeStages], codes_free[kCodeStages];
    Barrier pass_full[kPassSlots], pass_free[kPassSlots];
    Barrier staged_full, staged_free;
  };
  static_assert(sizeof(Shared) <= kWholeSmBytes);

  static __device__ __forceinline__ Shared& shared() { return *reinterpret_cast<Shared*>(shared_bytes); }
};

// This CTA's first weight.
__device__ __forceinline__ int own_column(const Item& item) { return item.column + pair_rank() * kWeights; }

__device__ __forceinline__ int token_batch(const Arguments& args, const Item& item) {
  return args.has_token_batches ? item.batch : 0;
}

// Calls `f(item)` for each item that the pair's first scheduling warp hands out. A whole warp calls.
template <class T, class F>
__device__ __forceinline__ void for_each_item(F f) {
  auto& shared = T::shared();
#pragma unroll 1
  for (Cursor slot;; slot.advance(kItemSlots)) {
    slot.wait_full(shared.item_full);
    const Item& item = shared.items[slot.index];
    if (uniform(item.rows) == 0) return;
    f(item);
    __syncwarp();
    arrive_if(lane_index() == 0, address_in(0, &shared.item_free[slot.index]));
  }
}

}  // namespace fp8blk::sm90::mxfp4::prefill
