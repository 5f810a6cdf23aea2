// Where a product goes on an sm90 GPU if sm90::mxfp8::serves() it: MXFP8, and its like.
#pragma once

#include "ops/call.h"
#include "sm90/mxfp8_gemm/plan/plan.h"

namespace fp8blk::ops {

// No size is 0. `a` holds codes, or floats with any strides.
void run_mxfp8(Call& call, GemmParams params, const Options& options);

}  // namespace fp8blk::ops
