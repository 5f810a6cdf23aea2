// The kernels' arguments and shared memory.
#pragma once

#include <cuda.h>

#include "sm90/chain/plan/plan.h"
#include "sm90/common/barriers.cuh"

namespace fp8blk::sm90::chain {

constexpr int kMathThreads = 256, kFinishThreads = 256;
constexpr int kFirstMathWarp = kFinishThreads / 32, kWeightWarp = kFirstMathWarp + kMathThreads / 32;
constexpr int kThreads = 32 * kWeightWarp + 128;
constexpr int kStages = 6, kUnitBoxes = kTileRows / kSlabRows, kBoxes = kStages * kUnitBoxes;

// One warpgroup's rows of a unit. TMA asks for them in this order, so that DRAM gets both K blocks of a row
// at nearly the same time, and reads 2 to 5% faster.
constexpr int kSwizzleRows = 8;
using Box = char[kSlabRows / kSwizzleRows][kUnitBlocks][kSwizzleRows][kBlockK];

struct Arguments {
  char* workspace;
  Plan plan;
  Params params;

  template <class T>
  __device__ __forceinline__ T* at(int offset) const {
    return reinterpret_cast<T*>(workspace + offset);
  }
};

struct TensorMaps {
  CUtensorMap weights[kSteps];
};

struct Shared {
  struct alignas(1024) Tokens : TokenUnit {};

  Box weights[kBoxes];
  Tokens tokens[kStages];
  float2 weight_scales[kMaxUnits];
  Barrier box_full[kBoxes], tokens_full[kStages], stage_free[kStages];
  bool is_last;
};

__device__ __forceinline__ Shared& shared_memory() { return *reinterpret_cast<Shared*>(shared_bytes); }

enum NamedBarrier { kMathWarpsMeet = 1, kSumsStored, kFinishWarpsMeet };

template <NamedBarrier kBarrier>
__device__ __forceinline__ void meet() {
  constexpr int kCount =
      (kBarrier == kFinishWarpsMeet ? 0 : kMathThreads) + (kBarrier == kMathWarpsMeet ? 0 : kFinishThreads);
  asm volatile("bar.sync %0, %1;" ::"n"(int{kBarrier}), "n"(kCount) : "memory");
}

// Goes through the CTA's segments, step after step.
class Segments {
 public:
  __device__ __forceinline__ explicit Segments(const Arguments& args) : args_(args) {}

  // False after the last.
  __device__ __forceinline__ bool advance() {
    for (unit += units; unit == run.end; unit = run.begin) {
      if (++index == kSteps) return false;
      run = step().run_of(blockIdx.x);
    }
    tile = step().by_depth.divide(unit), units = min((tile + 1) * step().depth, run.end) - unit;
    return true;
  }

  __device__ __forceinline__ const Step& step() const { return args_.plan.steps[index]; }

  int index = -1;  // of the step
  Run run{0, 0};
  int tile = 0, unit = 0, units = 0;

 private:
  const Arguments& args_;
};

}  // namespace fp8blk::sm90::chain
