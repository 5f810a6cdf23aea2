// What the sm90 kernel is launched with.
#pragma once

#include <cuda.h>

#include "gemm/first_wave.h"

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
  CUtensorMap a_map, w_map, out_map, a_scales_map;
  // What the first loads need lies together, in few lines of the constant cache.
  BlockRange blocks[kMaxCluster];  // for each CTA of a cluster
  FirstWave first_wave;
  uint64_t weight_hint;           // for L2
  int token_bytes, weight_bytes;  // what TMA brings into a stage
  bool has_first_wave, has_cluster, has_out_map, has_a_scales_map;
  bool has_scale_columns;  // a_scales are fp32 in dense columns: one for each promotion, or a single one
  bool scales_columns, has_columns;  // the second with a bias too
  Plan plan;
  SharedLayout layout;
  ScaleGroups groups;
  Divisor block_n, splits;
  GemmParams params;
  TileScheduler scheduler;
  TokenStream stream;
  int out_box_rows;
};

using Kernel = void (*)(Arguments);

// The variants are spread over this many source files, which compile in parallel.
constexpr int kShards = 4;

template <int kShard>
Kernel kernel_in_shard(int variant);

}  // namespace fp8blk::sm90
