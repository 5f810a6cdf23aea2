// A quantizer's results, and the parameters that say where they go.
#pragma once

#include <string_view>

#include "ops/call.h"
#include "quantize/quantize.h"

namespace fp8blk::ops {

// `shape` counts groups, even where they are packed.
Tensor empty_scales(Call& call, Shape shape, ScaleFormat format, std::string_view layout);

struct Quantized {
  Tensor codes, scales;
  BlockSize block;
  ScaleFormat format;
  float eps;

  static Quantized of_activations(Call& call, Sizes sizes, BlockSide group, ScaleFormat format,
                                  std::string_view layout, float eps);

  QuantizeParams params(Call& call, const View& x) const;

  // With no codes there is nothing to read, but a group of -1 still has its one scale.
  bool finish_if_empty(Call& call);

  void run_activation(Call& call, const View& gate_and_up, const Activation& activation,
                      const View& live_rows = {}) const;
};

}  // namespace fp8blk::ops
