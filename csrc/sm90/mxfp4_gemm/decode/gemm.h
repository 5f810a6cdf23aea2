// The host's side of the MXFP4 kernel for dense products of few rows (kernel.cuh). Every size is at least 1.
#pragma once

#include "sm90/mxfp4_gemm/gemm.h"
#include "sm90/mxfp4_gemm/plan/decode.h"

namespace fp8blk::sm90::mxfp4::decode {

// Two launches. The first makes `tokens` from `params.a`. They need room for whole tiles.
void launch_product(const GemmParams& params, Tokens tokens, const Plan& plan, cudaStream_t stream);

}  // namespace fp8blk::sm90::mxfp4::decode
