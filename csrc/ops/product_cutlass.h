#pragma once

#include "gemm/params.h"
#include "ops/call.h"

namespace fp8blk::ops {

// backend="cutlass" on sm90.
void run_cutlass(Call& call, GemmParams params, const Options& options);

}  // namespace fp8blk::ops
