// A chain: four products of a few tokens, each taking the result of the one before, in one kernel.
#pragma once

#include "common/view.h"

namespace fp8blk::sm90::chain {

constexpr int kSteps = 4;

// With 128 x 128 blocks and fp32 scales.
struct Product {
  View w, w_scales;
  int n, k;
  bool is_gated;  // its rows are gate and then up, and SwiGLU follows
  // Unless null, as in the first product, its input is added to `residual`, written to `total` and
  // normalized.
  View norm_weight, residual;
};

// All values are bf16 or all fp16, and every view but the scales has aligned rows.
struct Params {
  int tokens;
  Product products[kSteps];
  float norm_eps;
  View x, bias{}, out{}, total{};  // the bias is the last product's
};

}  // namespace fp8blk::sm90::chain
