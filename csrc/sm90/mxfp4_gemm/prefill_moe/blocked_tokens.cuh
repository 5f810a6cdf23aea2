// Writes the rows of BlockedTokens.
#pragma once

#include "quantize/encode.cuh"
#include "sm90/mxfp4_gemm/prefill_moe/moe.h"
#include "sm90/mxfp4_gemm/token_order.cuh"
#include "sm90/mxfp4_gemm/upconvert.cuh"

namespace fp8blk::sm90::mxfp4::prefill_moe {

// `strip` counts those of the reordered block.
__device__ __forceinline__ uint4* strip_in(const BlockedTokens& tokens, int block, int row, int strip) {
  return reinterpret_cast<uint4*>(tokens.codes + tokens.index(block, row) * kBlockK) + (strip ^ (row & 7));
}

__device__ __forceinline__ float* scale_in(const BlockedTokens& tokens, int block, int row) {
  return tokens.scales + tokens.index(block, scale_place(row));
}

__device__ __forceinline__ float shifted(float scale) { return scale * power_of_two(-kScaleShift); }

}  // namespace fp8blk::sm90::mxfp4::prefill_moe
