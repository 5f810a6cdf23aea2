// The kernel's shape, its arguments and its buffers.
#pragma once

#include <cuda.h>

#include "sm90/common/barriers.cuh"
#include "sm90/common/hardware.h"
#include "sm90/weight_gradient/schedule.h"

namespace fp8blk::sm90::weight_gradient {

constexpr int kMathWarps = 8, kThreads = 384, kMathRegisters = 240, kFeedRegisters = 24;
// A tile has two halves, in each of which a warpgroup has one slab.
constexpr int kHalfRows = 2 * kSlabRows;
static_assert(kRows == 2 * kHalfRows);
constexpr int kStages = 4, kScaleSlots = kStages + 1, kTileSlots = 8;
constexpr int kBoxRows = 16, kBoxBytes = 128;  // of one warp's sums, on their way out

struct Arguments {
  Params params;
  Schedule schedule;
};

struct TensorMaps {
  CUtensorMap a, b, a_scales, b_scales, out, partial_sums;
};

// What the math warps need of an item.
struct Tile {
  Place to;  // in `out`, or if it is partial in `partial_sums`
  int blocks, halves;
  bool is_partial;
};

struct Shared {
  struct Stage {
    char a[kRows][kBlockK], b[kColumns][kBlockK];
  };
  struct Scales {
    float a[kRows], b[kColumns];
  };

  Stage stages[kStages];
  char boxes[kMathWarps][kBoxRows * kBoxBytes];
  Scales scales[kScaleSlots];
  Tile tiles[kTileSlots];
  Barrier full[kStages], free[kStages];

  static __device__ __forceinline__ Shared& get() { return *reinterpret_cast<Shared*>(shared_bytes); }
};
static_assert(sizeof(Shared) <= kWholeSmBytes);

}  // namespace fp8blk::sm90::weight_gradient
