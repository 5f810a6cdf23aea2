// What the host hands to the kernel.
#pragma once

#include <cuda.h>

#include "sm90/mxfp8_gemm/gemm.h"

namespace fp8blk::sm90::mxfp8 {

struct Arguments {
  CUtensorMap token_map, w_map, out_map;
  GemmParams params;
  Plan plan;
  TileScheduler scheduler;
  SharedLayout layout;
  Bf16Operand upconverted;
  TokenStream stream;
  unsigned units;
  int split_points[kMaxCluster + 1];
  Divisor block_n, splits;
  int stage_bytes;  // that TMA brings
  bool has_out_map;
};

using Kernel = void (*)(Arguments);

Kernel kernel_of(int variant);

}  // namespace fp8blk::sm90::mxfp8
