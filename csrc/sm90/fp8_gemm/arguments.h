// What the sm90 kernel is launched with.
#pragma once

#include <cuda.h>

#include "sm90/fp8_gemm/plan/first_wave.h"
#include "sm90/fp8_gemm/plan/pacing.h"

namespace fp8blk::sm90::fp8 {

// Which scale group each promoted part of K belongs to.
struct ScaleGroups {
  Divisor parts_in_group;
  uint32_t last;

  // Parts past the end of K hold zeros, and take the last group's scale.
  FP8BLK_HOST_DEVICE uint32_t of_part(uint32_t part) const {
    return least(parts_in_group.divide(part), last);
  }
};

// How TMA cuts an operand's rows into boxes. It fills rows past the matrix more slowly than it loads them, so
// the last box is only as high as the matrix reaches. The stage's other rows keep stale bytes, which reach no
// stored result.
struct Boxes {
  int last_row;  // where the last box starts; those past it load it again
  int whole_bytes, last_bytes;
};

struct Arguments {
  // What the first loads need comes first, in the line of the constant cache that a kernel reads anyway.
  FirstWave first_wave;
  Divisor cluster_size;
  int cluster_blocks;  // of K, that a cluster's CTAs multiply for one tile each
  bool has_first_wave, has_cluster, has_out_map, has_a_scales_map;
  bool has_scale_columns;  // a_scales are fp32 in dense columns: one for each promotion, or a single one
  bool scales_columns, has_columns;  // the second with a bias too
  bool has_one_token_scale;
  bool has_constant_scales;  // one for all tokens, and one for all weights
  Boxes a_boxes, w_boxes;
  Plan plan;
  SharedLayout layout;
  ScaleGroups groups;
  Divisor block_n;
  GemmParams params;  // its m leaves out the M tail
  unsigned units;     // with has_first_wave
  TileScheduler scheduler;
  TokenStream stream;
  StorePace store_pace;
  int trigger_chunk;
  int m_tail_end;
  bool deals_light_units_apart;  // see tile_queue.cuh
};

// An argument of their own, since their alignment would push the others out of that line.
struct TensorMaps {
  CUtensorMap a[2], w[2];  // for whole boxes, and for the last or the M tail's
  CUtensorMap out, a_scales;
};

using Kernel = void (*)(Arguments, TensorMaps);

}  // namespace fp8blk::sm90::fp8
