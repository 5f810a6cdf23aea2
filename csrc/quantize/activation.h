// The function between an MLP's two products.
#pragma once

#include <cmath>

#include "common/arithmetic.h"

namespace fp8blk {

struct Activation {
  enum class Kind : uint8_t { kSilu, kGelu, kGeluTanh, kRelu2 };

  Kind kind = Kind::kSilu;
  float limit = INFINITY, alpha = 1, beta = 0;  // SiLU's alone

  FP8BLK_HOST_DEVICE bool is_gated() const { return kind != Kind::kRelu2; }
  FP8BLK_HOST_DEVICE int inputs() const { return is_gated() ? 2 : 1; }
  FP8BLK_HOST_DEVICE bool is_plain_swiglu() const {
    return kind == Kind::kSilu && limit == INFINITY && alpha == 1 && beta == 0;
  }
};

}  // namespace fp8blk
