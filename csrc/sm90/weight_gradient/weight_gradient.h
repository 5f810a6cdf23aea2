// The weight gradient: a product in which each row of both operands has its own scale in every K block.
#pragma once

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
  bool adds = false;       // to what `out` holds, which is then fp32
  View partial_sums = {};  // fp32 tiles, if the schedule splits any over their tokens
};

}  // namespace fp8blk::sm90::weight_gradient
