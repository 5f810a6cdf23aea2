// Where a product goes on an sm100 GPU, under every native backend.
#pragma once

#include <string>

#include "gemm/params.h"
#include "ops/call.h"

namespace fp8blk::ops {

// No size is 0, and `a` holds codes: these kernels never quantize.
void run_on_sm100(Call& call, const GemmParams& params, int expected_m, const Options& options);

// The kernel for a dense product with fp32 scales, or with UE8M0 ones if its blocks are (1, 32).
std::string describe_on_sm100(Call& call, const GemmShape& shape, const Options& options);

}  // namespace fp8blk::ops
