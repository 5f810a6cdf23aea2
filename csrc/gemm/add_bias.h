#pragma once

#include <cuda_runtime_api.h>

#include "common/view.h"

namespace fp8blk {

// out = sums + bias, rounded once, for products that end elsewhere than in our kernel. Either may be absent.
void launch_add_bias(int64_t batches, int64_t rows, int64_t columns, const View& sums, const View& bias,
                     const View& out, cudaStream_t stream);

}  // namespace fp8blk
