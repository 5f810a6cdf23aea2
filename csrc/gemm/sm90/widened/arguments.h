// What the host hands to the kernel.
#pragma once

#include <cuda.h>

#include "gemm/sm90/widened/gemm.h"

namespace fp8blk::sm90::widened {

struct Arguments {
  CUtensorMap token_map, w_map, out_map;
  GemmParams params;
  Plan plan;
  TileScheduler scheduler;
  SharedLayout layout;
  WideOperand wide;
  TokenStream stream;
  unsigned units;
  int split_points[kMaxCluster + 1];
  Divisor block_n, splits;
  int stage_bytes;  // that TMA brings
  bool has_out_map;
};

using Kernel = void (*)(Arguments);

Kernel kernel_of(int variant);

}  // namespace fp8blk::sm90::widened
