// Hopper's figures, which the kernels and their planners share. Plain C++.
#pragma once

#include "gemm/capacity.h"
#include "gemm/params.h"

namespace fp8blk::sm90 {

constexpr int kSlabRows = 64;  // rows of one wgmma
constexpr int kWholeSmBytes = 227 * 1024;
constexpr int kHalfSmBytes = 112 * 1024;      // two such CTAs and a quantizer's fit an SM
constexpr int64_t kPrefetchBytes = 20 << 20;  // inside one L2 partition

}  // namespace fp8blk::sm90
