// CUTLASS's blockwise GEMM: the second opinion behind config(backend="cutlass").
#pragma once

#include <cuda_runtime_api.h>

#include "gemm/capacity.h"
#include "gemm/params.h"

namespace fp8blk::sm90::stock {

// A dense product with one weight, in blocks of (128, 128) or (1, 128), whose scales are fp32 with any
// strides. m, n, k and `sms`, the most SMs to use, are at least 1. One launch, with no workspace.
void launch_gemm(const GemmParams& params, const Capacity& capacity, int sms, cudaStream_t stream);

// The kernel for weight blocks of (kBlockRows, 128), in clusters of kCtas that share their tokens. Pairs need
// the tokens' scales in the "tma" layout. Each kernel is compiled in a file of its own.
template <int kBlockRows, int kCtas>
void launch_kernel(const GemmParams& params, int clusters, cudaStream_t stream);

}  // namespace fp8blk::sm90::stock
