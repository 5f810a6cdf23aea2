// The ops that make codes and scales. Each reads: check, allocate, return early if empty, launch.
#include "gemm/params.h"
#include "ops/activation.h"
#include "ops/block_shape.h"
#include "ops/boxing.h"
#include "ops/dense_ops.h"
#include "ops/quantized.h"

namespace fp8blk::ops {
namespace {

using std::string_view;

Quantized quantized_activations(Call& call, const Tensor& x, int halves, BlockSide group,
                                string_view format_name, string_view layout, double eps) {
  require(x.dtype().is_float() && x.dim() >= 1 && x.size(-1) % halves == 0);
  const ScaleFormat format = parse_scale_format(format_name);
  return Quantized::of_activations(call, with_last(x.sizes(), x.size(-1) / halves), group, format, layout,
                                   parse_epsilon(eps));
}

std::array<Tensor, 2> quantize(Call& call, const Tensor& x, BlockSide group, string_view format,
                               string_view layout, double eps) {
  Quantized q = quantized_activations(call, x, 1, group, format, layout, eps);
  if (!q.finish_if_empty(call)) launch_quantize(q.params(call, call.view(x)), call.stream());
  return {std::move(q.codes), std::move(q.scales)};
}

std::array<Tensor, 2> quantize_weight(Call& call, const Tensor& w, BlockSize block, string_view format_name) {
  require(w.dtype().is_float() && (w.dim() == 2 || w.dim() == 3));
  const ScaleFormat format = parse_scale_format(format_name);
  if (w.numel() > 0) dimension(w.size(-1), "K");
  Shape shape = with_last(w.sizes(), block.columns.count(w.size(-1)));
  if (format != ScaleFormat::kUe8m0) shape[w.dim() - 2] = block.rows.count(w.size(-2));
  Quantized q{call.empty(w.sizes(), Element::kE4M3), empty_scales(call, shape, format, "row"), block, format,
              kDefaultEps};
  if (!q.finish_if_empty(call)) launch_quantize(q.params(call, call.view(w)), call.stream());
  return {std::move(q.codes), std::move(q.scales)};
}

std::array<Tensor, 2> silu_mul_quantize(Call& call, const Tensor& x, BlockSide group,
                                        const std::optional<Tensor>& masked_m, string_view format,
                                        string_view layout, double eps, string_view activation_name,
                                        std::optional<double> swiglu_limit, double swiglu_alpha,
                                        double swiglu_beta) {
  const Activation activation = parse_activation(activation_name, swiglu_limit, swiglu_alpha, swiglu_beta);
  if (masked_m) {
    require(x.dim() == 3);
    require_per_expert(*masked_m, x);
  }
  Quantized q = quantized_activations(call, x, activation.inputs(), group, format, layout, eps);
  require_activation_group(group, "group_size");
  if (!q.finish_if_empty(call)) q.run_activation(call, call.view(x), activation, call.view(masked_m));
  return {std::move(q.codes), std::move(q.scales)};
}

void require_norm(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& residual) {
  require(x.dtype().is_float() && x.dim() >= 1 && weight.dtype().is_float());
  require_shape(weight, x.sizes().last(1));
  if (residual) {
    require(residual->dtype().is(x.element()));
    require_shape(*residual, x.sizes());
  }
  if (x.numel() > 0) dimension(leading_count(x.sizes(), 1), "the number of rows"), dimension(x.size(-1), "K");
}

std::array<Tensor, 2> _rms_norm(Call& call, const Tensor& x, const Tensor& weight,
                                const std::optional<Tensor>& residual, double norm_eps) {
  require_norm(x, weight, residual);
  const float norm_floor = parse_epsilon(norm_eps);
  Tensor normed = call.empty(x.sizes(), x.element()), sum = call.empty(x.sizes(), x.element());
  if (x.numel() > 0) {
    const QuantizeParams input{
        shape_of_blocks(x.sizes(), {BlockSide(1), BlockSide(kBlockK)}), call.view(x), {}, {}};
    launch_rms_norm_quantize(
        {input, call.view(weight), call.view(residual), call.view(sum), norm_floor, call.view(normed)},
        call.stream());
  }
  return {std::move(normed), std::move(sum)};
}

}  // namespace

std::array<Tensor, 3> rms_norm_quantize(Call& call, const Tensor& x, const Tensor& weight,
                                        const std::optional<Tensor>& residual, double norm_eps,
                                        BlockSide group, string_view format, string_view layout, double eps) {
  require_norm(x, weight, residual);
  Quantized q = quantized_activations(call, x, 1, group, format, layout, eps);
  const float norm_floor = parse_epsilon(norm_eps);
  require_strip_group(group, "group_size");
  Tensor sum = call.empty(x.sizes(), x.element());
  if (!q.finish_if_empty(call)) {
    launch_rms_norm_quantize(
        {q.params(call, call.view(x)), call.view(weight), call.view(residual), call.view(sum), norm_floor},
        call.stream());
  }
  return {std::move(q.codes), std::move(q.scales), std::move(sum)};
}

STABLE_TORCH_LIBRARY_IMPL(fp8blk, CUDA, library) {
  FP8BLK_IMPLEMENT(library, quantize);
  FP8BLK_IMPLEMENT(library, quantize_weight);
  FP8BLK_IMPLEMENT(library, silu_mul_quantize);
  FP8BLK_IMPLEMENT(library, rms_norm_quantize);
  FP8BLK_IMPLEMENT(library, _rms_norm);
}

}  // namespace fp8blk::ops
