// The launch before the fused experts.
#pragma once

#include "sm90/fused_moe/fused_moe.h"

namespace fp8blk::sm90::fused_moe {

// Writes the first product's quantized tokens, and the agenda and slots.rows. With a router it writes the
// logits first; where the fused experts route for themselves, it then only clears the agenda.
void launch_prepare(const Params& params, cudaStream_t stream);

}  // namespace fp8blk::sm90::fused_moe
