// The weight gradient: a product in which each row of both operands has its own scale in every K block.
#pragma once

#include <cuda_runtime_api.h>

#include "common/view.h"

namespace fp8blk::sm90::weight_gradient {

// Sizes are at least 1, and every view has aligned rows.
struct Params {
  int rows, columns, blocks;
  int experts = 1;
  View a, b;                // codes, [blocks, rows, 128] and [blocks, columns, 128]
  View a_scales, b_scales;  // fp32, [blocks, rows] and [blocks, columns]
  View out;                 // [experts, rows, columns]
  // Optional, int32 and not aligned: each expert's end token. An expert starts at the block that holds its
  // first token, plus its own number if they are `spaced`.
  View offsets;
  bool spaced = true;
  bool adds = false;  // to what `out` holds, which is then fp32
  // Each expert's blocks may be split among several CTAs. A second kernel then adds their sums.
  int splits = 1;
  View partial_sums = {};  // fp32, [splits * experts, rows, columns]
};

// `pairs` is how many clusters of two CTAs can run at once.
void launch_product(const Params& params, int sms, int pairs, cudaStream_t stream);

}  // namespace fp8blk::sm90::weight_gradient
