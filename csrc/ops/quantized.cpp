#include "ops/quantized.h"

#include "ops/block_shape.h"

namespace fp8blk::ops {

Tensor empty_scales(Call& call, Shape shape, ScaleFormat format, std::string_view layout) {
  require(layout == "tma" || layout == "column" || layout == "row");
  const Element element = format == ScaleFormat::kUe8m0 ? Element::kInt32 : Element::kFloat32;
  if (format == ScaleFormat::kUe8m0) shape.back() = ceil_div(shape.back(), 4);
  const int dims = shape.size();
  if (layout == "row" || dims == 1) return call.empty(shape, element);

  Shape strides(dims);
  strides[dims - 2] = 1;
  strides[dims - 1] = round_up(shape[dims - 2], layout == "tma" ? 4 : 1);
  int64_t stride = strides[dims - 1] * shape[dims - 1];
  for (int i = dims - 2; i-- > 0; stride *= shape[i]) strides[i] = stride;
  return Tensor::empty_strided(shape, strides, DType::of(element), call.device());
}

Quantized Quantized::of_activations(Call& call, Sizes sizes, BlockSide group, ScaleFormat format,
                                    std::string_view layout, float eps) {
  if (leading_count(sizes, 1) > 0) dimension(sizes.back(), "K");
  Tensor scales = empty_scales(call, with_last(sizes, group.count(sizes.back())), format, layout);
  return {call.empty(sizes, Element::kE4M3), std::move(scales), {BlockSide(1), group}, format, eps};
}

QuantizeParams Quantized::params(Call& call, const View& x) const {
  return {shape_of_blocks(codes.sizes(), block), x, call.view(codes), call.scales(scales), format, eps};
}

bool Quantized::finish_if_empty(Call& call) {
  if (codes.numel() > 0) return false;
  if (scales.numel() > 0) {
    const BlockShape shape = shape_of_matrices(scales.sizes(), block.columns.count(codes.size(-1)));
    launch_scales_of_zeros({shape, {}, {}, call.scales(scales), format, eps}, call.stream());
  }
  return true;
}

void Quantized::run_activation(Call& call, const View& gate_and_up, const Activation& activation,
                               const View& live_rows) const {
  // At decode the down projection follows, and gains most from an early start.
  constexpr int64_t kDecodeRows = 32;
  SwigluQuantizeParams swiglu{params(call, gate_and_up), activation, live_rows, nullptr, nullptr, {}};
  swiglu.quantize.before_gemm = leading_count(codes.sizes(), 1) <= kDecodeRows;
  launch_swiglu_quantize(swiglu, call.stream());
}

}  // namespace fp8blk::ops
