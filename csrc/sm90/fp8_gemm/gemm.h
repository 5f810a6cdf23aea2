// The host's side of the sm90 GEMM. Both functions work on the current device.
#pragma once

#include <cuda_runtime_api.h>

#include "sm90/fp8_gemm/plan/plan.h"

namespace fp8blk::sm90::fp8 {

// m, n, k and batches are at least 1. One launch, with no workspace and no synchronization. Tokens that the
// caller has quantized are a sign of `in_fused_layer`, where a small kernel and another product come before.
void launch_gemm(const GemmParams& params, const Plan& plan, cudaStream_t stream,
                 bool in_fused_layer = false);

// Starts making `params.a` and its scales from the bf16 or fp16 tokens `x`, which have aligned rows. Comes
// just before the launch_gemm of a plan with quantizer_sms.
void launch_token_stream(const View& x, const GemmParams& params, const Plan& plan, cudaStream_t stream);

}  // namespace fp8blk::sm90::fp8
