#pragma once

#include <cuda_runtime_api.h>

#include "sm90/chain/plan/plan.h"

namespace fp8blk::sm90::chain {

// `workspace` has `plan.bytes`, of any contents.
void launch_chain(const Params& params, const Plan& plan, char* workspace, cudaStream_t stream);

}  // namespace fp8blk::sm90::chain
