// The arguments that choose an activation, as python/fp8blk/_ops/activation.py checks them.
#pragma once

#include <algorithm>
#include <array>
#include <cfloat>

#include "ops/conditions.h"
#include "quantize/activation.h"

namespace fp8blk::ops {

inline Activation parse_activation(std::string_view name, std::optional<double> limit, double alpha,
                                   double beta) {
  constexpr std::array<std::string_view, 4> kNames{"silu", "gelu", "gelu_tanh", "relu2"};  // as Kind has them
  const auto found = std::ranges::find(kNames, name);
  require(found != kNames.end() && limit.value_or(1) > 0);
  require(std::abs(alpha) <= FLT_MAX && std::abs(beta) <= FLT_MAX);
  require(name == "silu" || (!limit && alpha == 1 && beta == 0));
  return {Activation::Kind(found - kNames.begin()), limit && *limit <= FLT_MAX ? float(*limit) : INFINITY,
          float(alpha), float(beta)};
}

// The activations' kernels take the groups of the other fused quantizers, and whole rows.
inline void require_activation_group(BlockSide group, const char* argument) {
  if (group.given() != -1) require_strip_group(group, argument);
}

}  // namespace fp8blk::ops
