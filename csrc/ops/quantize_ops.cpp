// The ops that make codes and scales. Each reads: check, allocate, return early if empty, launch.
#include "gemm/params.h"
#include "ops/block_shape.h"
#include "ops/boxing.h"

namespace fp8blk::ops {
namespace {

using std::string_view;

Tensor empty_scales(Call& call, Shape shape, ScaleFormat format, string_view layout) {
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

// A quantizer's results, and the parameters that say where they go.
struct Quantized {
  Tensor codes, scales;
  BlockSize block;
  ScaleFormat format;
  float eps;

  QuantizeParams params(Call& call, const Tensor& x) const {
    const BlockShape shape = shape_of_blocks(codes.sizes(), block);
    return {shape, call.view(x), call.view(codes), call.scales(scales), format, eps};
  }

  // With no codes there is nothing to read, but a group of -1 still has its one scale.
  bool finish_if_empty(Call& call) {
    if (codes.numel() > 0) return false;
    if (scales.numel() > 0) {
      const BlockShape shape = shape_of_matrices(scales.sizes(), block.columns.count(codes.size(-1)));
      launch_scales_of_zeros({shape, {}, {}, call.scales(scales), format, eps}, call.stream());
    }
    return true;
  }
};

Quantized quantized_activations(Call& call, const Tensor& x, int halves, BlockSide group,
                                string_view format_name, string_view layout, double eps) {
  require(x.dtype().is_float() && x.dim() >= 1 && x.size(-1) % halves == 0);
  const ScaleFormat format = parse_scale_format(format_name);
  const float floor = parse_epsilon(eps);
  const int64_t columns = x.size(-1) / halves;
  if (x.numel() > 0) dimension(columns, "K");
  Tensor scales = empty_scales(call, with_last(x.sizes(), group.count(columns)), format, layout);
  return {call.empty(with_last(x.sizes(), columns), Element::kCode),
          std::move(scales),
          {BlockSide(1), group},
          format,
          floor};
}

std::array<Tensor, 2> quantize(Call& call, const Tensor& x, BlockSide group, string_view format,
                               string_view layout, double eps) {
  Quantized q = quantized_activations(call, x, 1, group, format, layout, eps);
  if (!q.finish_if_empty(call)) launch_quantize(q.params(call, x), call.stream());
  return {std::move(q.codes), std::move(q.scales)};
}

std::array<Tensor, 2> quantize_weight(Call& call, const Tensor& w, BlockSize block, string_view format_name) {
  require(w.dtype().is_float() && (w.dim() == 2 || w.dim() == 3));
  const ScaleFormat format = parse_scale_format(format_name);
  if (w.numel() > 0) dimension(w.size(-1), "K");
  Shape shape = with_last(w.sizes(), block.columns.count(w.size(-1)));
  if (format != ScaleFormat::kUe8m0) shape[w.dim() - 2] = block.rows.count(w.size(-2));
  Quantized q{call.empty(w.sizes(), Element::kCode), empty_scales(call, shape, format, "row"), block, format,
              kDefaultEps};
  if (!q.finish_if_empty(call)) launch_quantize(q.params(call, w), call.stream());
  return {std::move(q.codes), std::move(q.scales)};
}

std::array<Tensor, 2> silu_mul_quantize(Call& call, const Tensor& x, BlockSide group,
                                        const std::optional<Tensor>& masked_m, string_view format,
                                        string_view layout, double eps) {
  if (masked_m) {
    require(x.dim() == 3);
    require_per_expert(*masked_m, x);
  }
  Quantized q = quantized_activations(call, x, 2, group, format, layout, eps);
  require_strip_group(group, "group_size");
  if (!q.finish_if_empty(call)) {
    // At decode the down projection follows, and gains most from an early start.
    constexpr int64_t kDecodeRows = 32;
    GatedParams params{q.params(call, x), Activation::kSilu, call.view(masked_m)};
    params.quantize.before_gemm = leading_count(x.sizes(), 1) <= kDecodeRows;
    launch_gated_quantize(params, call.stream());
  }
  return {std::move(q.codes), std::move(q.scales)};
}

std::array<Tensor, 3> rms_norm_quantize(Call& call, const Tensor& x, const Tensor& weight,
                                        const std::optional<Tensor>& residual, double norm_eps,
                                        BlockSide group, string_view format, string_view layout, double eps) {
  if (x.dim() >= 1 && x.numel() > 0) dimension(leading_count(x.sizes(), 1), "the number of rows");
  Quantized q = quantized_activations(call, x, 1, group, format, layout, eps);
  require(weight.dtype().is_float());
  require_shape(weight, x.sizes().last(1));
  if (residual) {
    require(residual->dtype().is(x.element()));
    require_shape(*residual, x.sizes());
  }
  const float norm_floor = parse_epsilon(norm_eps);
  require_strip_group(group, "group_size");
  Tensor sum = call.empty(x.sizes(), x.element());
  if (!q.finish_if_empty(call)) {
    launch_rms_norm_quantize(
        {q.params(call, x), call.view(weight), call.view(residual), call.view(sum), norm_floor},
        call.stream());
  }
  return {std::move(q.codes), std::move(q.scales), std::move(sum)};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8blk, CUDA, library) {
  FP8BLK_IMPLEMENT(library, quantize);
  FP8BLK_IMPLEMENT(library, quantize_weight);
  FP8BLK_IMPLEMENT(library, silu_mul_quantize);
  FP8BLK_IMPLEMENT(library, rms_norm_quantize);
}

}  // namespace fp8blk::ops
