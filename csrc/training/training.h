// The quantizers of a training step. Each reads a tensor once, in tiles of 128 x 128, and writes its codes in
// both orientations. python/fp8blk/_ops/training.py describes the layouts. Sizes are at least 1.
#pragma once

#include <cuda_runtime_api.h>

#include "common/view.h"

namespace fp8blk::training {

constexpr int kTile = 128;

// Codes with dense rows, and their fp32 scales. Without data they are not made.
struct Codes {
  View codes = {}, scales = {};
};

// How rows are cut into blocks of 128 tokens.
struct TokenBlocks {
  int rows, blocks;
  int experts = 0;
  View offsets = {};  // optional, int32: each expert's end row
};

struct QuantizeBothParams {
  TokenBlocks tokens;
  int columns;
  View x;
  View index;  // optional, int64: each row's row of x
  int x_rows;
  Codes by_rows;     // [rows, columns] and [rows, groups]
  Codes by_columns;  // [blocks, columns, 128] and [blocks, columns]
  ScaleFormat format;
};

void launch_quantize_both(const QuantizeBothParams& params, cudaStream_t stream);

struct SwigluGradientParams {
  TokenBlocks tokens;
  int inner;     // a multiple of 128
  View h, grad;  // [rows, 2 inner] and [rows, inner], of one 16-bit type, with aligned rows
  View factors;  // fp32
  float limit, alpha, beta;
  Codes h_grad_by_rows, h_grad_by_columns, a_by_columns;
  View dots;  // fp32 [inner / 128, rows]
  ScaleFormat format;
};

void launch_swiglu_gradient(const SwigluGradientParams& params, cudaStream_t stream);

struct WeightParams {
  int batches, rows, columns;
  View w;  // floats; or codes, which are only transposed, and have no scales
  Codes plain, transposed;
  ScaleFormat format;
};

void launch_transpose_weight(const WeightParams& params, cudaStream_t stream);

}  // namespace fp8blk::training
