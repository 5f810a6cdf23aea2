// The quantizers and their inverses. Sizes are at least 1, and each call launches on the current device.
#pragma once

#include <cuda_runtime_api.h>

#include "common/view.h"
#include "quantize/activation.h"

namespace fp8blk {

// Sizes of a batch of matrices, and of the blocks that share a scale.
struct BlockShape {
  int64_t batches = 1, rows = 0, columns = 0;
  int64_t block_rows = 1, block_columns = 128;

  FP8BLK_HOST_DEVICE int64_t groups() const { return ceil_div(columns, block_columns); }

  // Whether the kernels that give each thread a strip of 16 values can take it.
  bool suits_strips() const {
    return block_rows == 1 && (block_columns == 32 || block_columns == 64 || block_columns == 128);
  }
};

struct QuantizeParams {
  BlockShape shape;  // of `codes`
  View x;
  View codes;   // dense rows
  View scales;  // fp32, or packed exponents with a row for each row of codes
  ScaleFormat format = ScaleFormat::kFloat32;
  float eps = 0;
  // A GEMM follows, which may then start before this kernel's own wait. Were every quantizer to allow that, a
  // run of them would queue up on the SMs, and crowd each one's CTAs onto a few.
  bool before_gemm = false;
};

void launch_quantize(const QuantizeParams& params, cudaStream_t stream);

// Divides each matrix by the first value of its `scales`, of any type, and writes no scale.
void launch_quantize_with_scale(const QuantizeParams& params, cudaStream_t stream);

// Fills `scales` with the scale of a group of zeros; shape.columns counts groups.
void launch_scales_of_zeros(const QuantizeParams& params, cudaStream_t stream);

// Quantizes an activation of x, whose rows are gate and then up if it is gated. The shape suits strips, or
// has one group in a row.
struct SwigluQuantizeParams {
  QuantizeParams quantize;
  Activation activation;
  View live_rows;                      // optional: an int32 for each batch
  const int* settled_rows = nullptr;   // or one count that is final before the kernel can start
  const float* row_factors = nullptr;  // optional: multiply each row of x first
  View bias;                           // optional, a row for each expert: added after that
  const int* row_experts = nullptr;    // with a bias
  int experts = 0;
};

void launch_swiglu_quantize(const SwigluQuantizeParams& params, cudaStream_t stream);

// The shape suits strips.
struct RmsNormParams {
  QuantizeParams quantize;
  View weight;
  View residual;  // optional; of x's type
  View sum;       // x + residual, with dense rows
  float norm_eps = 0;
  View normed{};  // unless null, takes the values in x's type, with dense rows, and nothing is quantized
};

void launch_rms_norm_quantize(const RmsNormParams& params, cudaStream_t stream);

// `out` has dense rows; `scales` has a row for each block of rows.
void launch_dequantize(const BlockShape& shape, const View& codes, const View& scales, const View& out,
                       cudaStream_t stream);

// Copies scales into fp32 or packed exponents; shape.columns counts groups. Packing rounds up to a power of
// two, and sets *inexact, if given, when that changed a value.
void launch_convert_scales(const BlockShape& shape, const View& from, const View& to, int* inexact,
                           cudaStream_t stream);

}  // namespace fp8blk
