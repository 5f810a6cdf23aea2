// The launch before the fused experts.
#pragma once

#include "sm90/fused_moe/fused_moe.h"

namespace fp8blk::sm90::fused_moe {

// Writes the agenda, slots.rows and the first product's quantized tokens.
void launch_prepare(const Params& params, cudaStream_t stream);

}  // namespace fp8blk::sm90::fused_moe
