// The arguments and buffers of the kernel for MXFP4 experts with many rows (see kernel.cuh).
#pragma once

#include <cuda.h>

#include "common/launch.cuh"
#include "sm90/mxfp4_gemm/cluster.cuh"
#include "sm90/mxfp4_gemm/prefill_moe/blocked_tokens.cuh"

namespace fp8blk::sm90::mxfp4::prefill_moe {

constexpr int kMathWarps = 8, kGatheringWarps = 2, kWarps = 12;
constexpr int kMostTokens = most_tile_rows(/*gathers=*/false);
constexpr int kItemSlots = 2;
constexpr int kMostStages = 10;
constexpr int kStagedSlots = 4;  // a tile takes at least three stages, so no more can be in the ring
constexpr int kRoundRows = 8 * kMathWarps;   // that are activated at once, each by four lanes
constexpr int kLongBox = 32, kShortBox = 8;  // rows of the two maps of the result
constexpr int kMathBarrier = 1, kFeedBarrier = 2, kFirstPingPongBarrier = 3;  // named

template <bool kGathers>
constexpr int kMathRegisters = kGathers ? 216 : 240;  // the gathering warps hold their rows' addresses
template <bool kGathers>
constexpr int kStageArrivals = 1 + kGathers * kGatheringWarps;

struct Phase {
  CUtensorMap weight_map;
  BlockedTokens tokens;
  const char* records;
  Tiling tiling;
  int blocks;
  int tiles_in_item;  // for each CTA
  int items;          // of a row tile
  Divisor by_items;
};

// The usual cases have code of their own: branches around the others would keep their steps from overlapping.
enum class ActivationCase { kPlainBFloat16, kSiluBFloat16, kAny };

struct Arguments {
  Phase up, down;
  CUtensorMap long_out_map, short_out_map;
  Agenda agenda;
  const int* row_tokens;  // if the first product gathers
  int stages, stage_bytes;
  Divisor by_stages;
  View bias;                 // of the first product, optional
  const float* row_weights;  // optional
  Activation activation;
  ActivationCase activation_case;
  ScaleFormat format;
  Element element;  // of both products' results
};

// Neighbouring tiles of a row tile, for a pair of CTAs.
struct alignas(16) Item {
  int row_tile;  // negative in the second product
  int row;
  int first;  // pair of tiles
  uint16_t expert;
  uint16_t rows;  // 0 once the work is done
};

// A K block of a tile. Two more stages follow a tile's last, and take a slab of its results each.
struct alignas(1024) Stage {
  char codes[kWeights * kWeightBlockBytes];
  uint8_t tops[kTopsBytes];  // in a tile's first stage
  uint8_t exponents[kExponentsBytes];
  union {
    float scales[kMostTokens];
    float bias[kSlabRows];  // with results
  };

  // They follow. A row of results is as long as one of codes, and has the same swizzle.
  __device__ __forceinline__ char* rows() { return reinterpret_cast<char*>(this + 1); }
};

struct ResultStages {
  Stage *first, *second;
};

constexpr int stage_bytes_for(int rows) { return sizeof(Stage) + rows * kBlockK; }

struct Shared {
  char ring[5 * stage_bytes_for(kMostTokens)];
  float partner_amaxes[2][kRoundRows][ceil_div(kMostTokens, kRoundRows)];
  Item items[kItemSlots];
  Barrier item_full[kItemSlots], item_free[kItemSlots];
  Barrier stage_full[kMostStages], stage_free[kMostStages];
  Barrier staged[kStagedSlots], amaxes_full[2][kMathWarps];
};
static_assert(sizeof(Shared) <= kWholeSmBytes);

__device__ __forceinline__ Shared& shared() { return *reinterpret_cast<Shared*>(shared_bytes); }

__device__ __forceinline__ Stage& stage_at(const Arguments& args, int index) {
  return *reinterpret_cast<Stage*>(shared().ring + index * args.stage_bytes);
}

__device__ __forceinline__ void meet_feeding_warps() {
  asm volatile("bar.sync %0, %1;" ::"n"(kFeedBarrier), "n"(32 * (1 + kGatheringWarps)) : "memory");
}

// `barrier` may be in either CTA.
__device__ __forceinline__ void arrive_many(uint32_t barrier, int count) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}

__device__ __forceinline__ void skip_stages(const Arguments& args, Cursor& cursor, int count) {
  const int laps = args.by_stages.divide(cursor.index += count);
  cursor.index -= laps * args.stages, cursor.phase ^= laps & 1;
}

// Calls `f(item, phase, first, end)` for each item, with its pairs of tiles. A whole warp calls.
template <class F>
__device__ __forceinline__ void for_each_item(const Arguments& args, F f) {
#pragma unroll 1
  for (Cursor slot;; slot.advance(kItemSlots)) {
    slot.wait_full(shared().item_full);
    const Item& item = shared().items[slot.index];
    if (uniform<int>(item.rows) == 0) return;
    const Phase& phase = uniform(item.row_tile) >= 0 ? args.up : args.down;
    const int first = uniform(item.first);
    f(item, phase, first, min(first + phase.tiles_in_item, phase.tiling.across));
    __syncwarp();
    arrive_if(lane_index() == 0, address_in(0, &shared().item_free[slot.index]));
  }
}

// Calls `f(item, phase, tile)` for each of this CTA's tiles.
template <class F>
__device__ __forceinline__ void for_each_tile(const Arguments& args, F f) {
  for_each_item(args,
                [&](const Item& item, const Phase& phase, int first, int end) __attribute__((always_inline)) {
#pragma unroll 1
                  for (int pair = first; pair < end; ++pair) f(item, phase, 2 * pair + pair_rank());
                });
}

}  // namespace fp8blk::sm90::mxfp4::prefill_moe
