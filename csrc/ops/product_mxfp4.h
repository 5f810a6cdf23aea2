// Products and experts with MXFP4 weights, on sm90.
#pragma once

#include "ops/weight_format.h"

namespace fp8blk::ops {

extern const FormatKernels kMxfp4Kernels;

}  // namespace fp8blk::ops
