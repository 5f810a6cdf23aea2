// Where a product goes on an sm90 GPU if sm90::widened::serves() it: MXFP8, and its like.
#pragma once

#include "gemm/widened_plan.h"
#include "ops/call.h"

namespace fp8blk::ops {

// No size is 0. `a` holds codes, or floats with any strides.
void run_widened(Call& call, GemmParams params, const Options& options);

}  // namespace fp8blk::ops
