#include "ops/weight_format.h"

#include "ops/product_mxfp4.h"

namespace fp8blk::ops {
namespace {

constexpr WeightFormat kE4M3{Element::kE4M3};
constexpr WeightFormat kMxfp4{.element = Element::kE2M1,
                              .codes_per_byte = 2,
                              .block_columns = 32,
                              .activation_group = 128,
                              .kernels = &kMxfp4Kernels};

}  // namespace

const WeightFormat& format_of(const Tensor& w) {
  if (w.dtype().is(Element::kE4M3)) return kE4M3;
  require(w.dtype().is(Element::kE2M1) || w.dtype().id == aoti_torch_dtype_uint8());
  return kMxfp4;
}

Shape weight_shape(const Tensor& w) { return with_last(w.sizes(), w.size(-1) * format_of(w).codes_per_byte); }

BlockSide activation_group(const Tensor& w, BlockSize block) {
  const int64_t group = format_of(w).activation_group;
  return group > 0 ? BlockSide(group) : block.columns;
}

BlockSide given_group(const Tensor& a_scales, const Tensor& w, BlockSize block) {
  const WeightFormat& format = format_of(w);
  if (format.activation_group == 0 || a_scales.dim() == 0 || a_scales.dtype().is(Element::kInt32))
    return block.columns;
  const BlockSide wide(format.activation_group);
  return a_scales.size(-1) == wide.count(w.size(-1) * format.codes_per_byte) ? wide : block.columns;
}

}  // namespace fp8blk::ops
