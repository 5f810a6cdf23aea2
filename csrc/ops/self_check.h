// Kernels that their authors could not run must first agree with the reference on the user's GPU.
#pragma once

#include "ops/call.h"

namespace fp8blk::ops {

// Throws if they do not. Checks each device once, at its first call outside graph capture.
void require_self_check(Call& call);

}  // namespace fp8blk::ops
