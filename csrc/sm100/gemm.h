// The host's side of the sm100 GEMM.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

#include "sm100/plan.h"

namespace fp8blk::sm100 {

// Gives that many bytes, at a multiple of 128, which stay the caller's until the launches are in the stream.
using Allocate = std::function<char*(int64_t)>;

// m, n, k and batches are at least 1, and `a` holds codes. Two launches, with no synchronization.
void launch_gemm(const GemmParams& params, const Request& request, const Allocate& allocate,
                 cudaStream_t stream);

std::string describe_gemm(const Request& request, cudaStream_t stream);

}  // namespace fp8blk::sm100
