// What the sm90 kernel is launched with.
#pragma once

#include <cuda.h>

#include "gemm/plan.h"

namespace fp8blk::sm90 {

// Which scale group each promoted part of K belongs to.
struct ScaleGroups {
  Divisor parts_in_group;
  uint32_t last;

  // Parts past the end of K hold zeros, and take the last group's scale.
  FP8BLK_HOST_DEVICE uint32_t of_part(uint32_t part) const {
    return least(parts_in_group.divide(part), last);
  }
};

struct Arguments {
  CUtensorMap a_map, w_map, out_map;
  GemmParams params;
  Plan plan;
  TileScheduler scheduler;
  SharedLayout layout;
  int split_points[kMaxCluster + 1];  // the first K block of each CTA that shares a tile
  int token_bytes, weight_bytes;      // what TMA brings into a stage
  ScaleGroups groups;
  Divisor block_n;
  int quads_in_share;  // of a split tile
  int out_box_rows;
  bool has_out_map;
  // a_scales are fp32 in dense columns: one for each promotion, or a single one.
  bool has_scale_columns, has_aligned_scale_columns;
};

using Kernel = void (*)(Arguments);

// The variants are spread over this many source files, which compile in parallel.
constexpr int kShards = 4;

template <int kShard>
Kernel kernel_in_shard(int variant);

}  // namespace fp8blk::sm90
