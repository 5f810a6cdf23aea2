#pragma once

#include "sm100/gemm.h"

namespace fp8blk::sm100 {

// Defined in launch_variant.cuh, and compiled for each variant in a file of its own.
template <Variant kVariant>
void launch_variant(const GemmParams& params, const Plan& plan, int expected_m, const Allocate& allocate,
                    cudaStream_t stream);

}  // namespace fp8blk::sm100
