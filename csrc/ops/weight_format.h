// The formats that a weight's codes come in, as python/fp8blk/_formats.py has them. Whatever differs between
// formats is asked of a WeightFormat, so a new one is an entry in weight_format.cpp and its kernels.
#pragma once

#include "ops/conditions.h"

namespace fp8blk {
struct GemmParams;
struct Layer;
}  // namespace fp8blk

namespace fp8blk::ops {

class Call;
struct Options;
struct Expectation;

// The kernels of a format that the FP8 kernels do not serve.
struct FormatKernels {
  // Throws Unsupported if they cannot take these scales, on this GPU or under these options.
  void (*require_support)(const Call&, const Tensor& scales, const Options&);
  // `params.a` holds codes, or floats to be quantized.
  void (*run_product)(Call&, const GemmParams& params, const Expectation&, const Options&);
  // Both products of a layer. Sets `down.out`, which then has a row for each of `layer.slots.rows`.
  void (*run_experts)(Call&, const Layer& layer, const GemmParams& up, GemmParams& down, const Options&);
};

struct WeightFormat {
  Element element;
  int codes_per_byte = 1;
  int64_t block_columns = 0;     // of its only block size, which has one row; 0 if it has any
  int64_t activation_group = 0;  // in which `linear` and `moe` quantize; 0 for the weight's own bk
  const FormatKernels* kernels = nullptr;
};

// Refuses a dtype that no format has.
const WeightFormat& format_of(const Tensor& w);

// `[..., N, K]`, counted in codes and not in bytes.
Shape weight_shape(const Tensor& w);

// The groups in which `linear` and `moe` quantize what they multiply by `w`.
BlockSide activation_group(const Tensor& w, BlockSize block);

// The groups of activations that come quantized: the weight's bk or, told by the number of scales in a row,
// the format's wider ones. A packed word does not say how many it holds, so packed scales are for groups of
// bk.
BlockSide given_group(const Tensor& a_scales, const Tensor& w, BlockSize block);

}  // namespace fp8blk::ops
