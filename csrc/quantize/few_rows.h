// The usual quantizers for a decode's few rows.
#pragma once

#include "quantize/quantize.h"

namespace fp8blk {

// Quantizes x, or with `swiglu` the plain SwiGLU of its halves. False, with no launch, if it does not suit.
bool launch_few_rows(const QuantizeParams& params, bool swiglu, cudaStream_t stream);

}  // namespace fp8blk
