// What the sm90 kernel is launched with.
#pragma once

#include <cuda.h>

#include "gemm/plan.h"

namespace fp8blk::sm90 {

// Which scale group each promoted part of K belongs to, without a division.
struct ScaleGroups {
  uint32_t reciprocal;  // 2^31 / parts in a group, rounded up; 0 when there is one group
  uint32_t last;

  // Parts past the end of K hold zeros, and take the last group's scale.
  FP8BLK_HOST_DEVICE uint32_t of_part(uint32_t part) const {
    return least(uint32_t(uint64_t{2 * part} * reciprocal >> 32), last);
  }
};

struct Arguments {
  CUtensorMap a_map, w_map, out_map;
  CUtensorMap w_prefetch_map;  // several K blocks wide, so that DRAM sees long runs
  GemmParams params;
  Plan plan;
  TileScheduler scheduler;
  SharedLayout layout;
  int stage_bytes;  // what TMA brings into a stage
  ScaleGroups groups;
  unsigned long long* trace;  // EXPERIMENT
  bool has_out_map;
};

using Kernel = void (*)(Arguments);

// The variants are spread over this many source files, which compile in parallel.
constexpr int kShards = 4;

template <int kShard>
Kernel kernel_in_shard(int variant);

}  // namespace fp8blk::sm90
