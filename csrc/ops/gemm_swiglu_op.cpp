// `gemm_silu_mul_quantize`: in the product's epilogue where that is faster, and otherwise in a second launch.
#include "ops/activation.h"
#include "ops/boxing.h"
#include "ops/dense_ops.h"
#include "ops/product.h"
#include "ops/quantized.h"

namespace fp8blk::ops {

std::array<Tensor, 2> gemm_silu_mul_quantize(Call& call, const Tensor& a, const Tensor& a_scales,
                                             const Tensor& w, const Tensor& w_scales,
                                             const std::optional<Tensor>& bias, BlockSize block,
                                             DType product_dtype, std::string_view format_name,
                                             std::string_view layout, std::string_view activation_name,
                                             std::optional<double> swiglu_limit, double swiglu_alpha,
                                             double swiglu_beta, Options options) {
  const Activation activation = parse_activation(activation_name, swiglu_limit, swiglu_alpha, swiglu_beta);
  require(a.dim() == 2 && w.dim() == 2 && a.dtype().is(Element::kE4M3) && product_dtype.is_float());
  require_weight(w, w_scales, a, block);
  require_activation_scales(a_scales, a, given_group(a_scales, w, block));
  require_bias(bias, w);
  require(w.size(0) % activation.inputs() == 0);
  const ScaleFormat format = parse_scale_format(format_name);
  Product product(call, Routing::kDense, a.size(0), w, w_scales, block, options, &a_scales);
  Quantized q = Quantized::of_activations(call, std::array{a.size(0), w.size(0) / activation.inputs()},
                                          block.columns, format, layout, kDefaultEps);
  require_activation_group(block.columns, "block_size[1]");
  if (q.finish_if_empty(call)) return {std::move(q.codes), std::move(q.scales)};

  GemmParams& params = product.params;
  if (a.numel() > 0) params.a = call.codes_for_tma(a), params.a_scales = call.scales_for_gemm(a_scales);
  const Element element = *product_dtype.element();
  if (!bias && activation.is_gated() && format != ScaleFormat::kUe8m0 && block.columns.given() == kBlockK &&
      product.take_swiglu(element)) {
    params.out = call.view(q.codes), params.swiglu.scales = call.scales(q.scales);
    params.swiglu.format = format, params.swiglu.activation = activation;
    product.run();
  } else {
    params.bias = bias_view(call, bias, w);
    params.out = call.temporary(params.shape.m, params.shape.n, element, /*dense=*/true);
    product.run();
    q.run_activation(call, params.out, activation);
  }
  return {std::move(q.codes), std::move(q.scales)};
}

STABLE_TORCH_LIBRARY_IMPL(fp8blk, CUDA, library) { FP8BLK_IMPLEMENT(library, gemm_silu_mul_quantize); }

}  // namespace fp8blk::ops
