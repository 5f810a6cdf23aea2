// Where a large dense product goes on an sm90 GPU if its blocks are (1, 128): to the weight gradient's
// kernel, which is faster on those and gives the bits of the FP8 kernel without split-K.
#pragma once

#include "gemm/params.h"
#include "ops/call.h"

namespace fp8blk::ops {

// Does not look at `a`.
bool suits_weight_gradient_kernel(const GemmParams& params);

// `a` holds codes.
void run_weight_gradient_kernel(Call& call, const GemmParams& params, const Options& options);

}  // namespace fp8blk::ops
