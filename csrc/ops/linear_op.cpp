// `linear`: quantizes the tokens, inside the GEMM or in a launch of its own, and multiplies.
#include "ops/boxing.h"
#include "ops/dense_ops.h"
#include "ops/product.h"
#include "quantize/quantize.h"

namespace fp8blk::ops {
namespace {

// Makes the product's `a` from the tokens, in a launch of its own, and `a_scales` unless it is given.
void quantize_tokens(Call& call, Product& product) {
  const GemmParams& params = product.params;
  const GemmShape& shape = params.shape;
  const BlockShape blocks{shape.batches, shape.m, shape.k, 1, shape.block_k};
  const View x = params.a;
  const bool scale_is_given = params.a_scales.data != nullptr;
  product.allocate_quantized_tokens();
  (scale_is_given ? launch_quantize_with_scale : launch_quantize)(
      {blocks, x, params.a, params.a_scales, params.scale_format, kDefaultEps, /*before_gemm=*/true},
      call.stream());
}

}  // namespace

Tensor linear(Call& call, const Tensor& x, const Tensor& w, const Tensor& w_scales,
              const std::optional<Tensor>& bias, BlockSize block, std::string_view format_name,
              const std::optional<Tensor>& input_scale, Options options) {
  require(x.dtype().is_float() && x.dim() >= 1);
  const bool stacked = w.dim() == 3;
  require(stacked ? x.dim() == 3 && x.size(1) == w.size(0) : w.dim() == 2);
  require_weight(w, w_scales, x, block);
  require_bias(bias, w);
  const bool exact_scales = parse_scale_format(format_name) == ScaleFormat::kFloat32;
  require(!input_scale || (input_scale->dtype().is_float() && input_scale->numel() == 1 && exact_scales));
  Product product(call, Routing::kDense, stacked ? x.size(0) : leading_count(x.sizes(), 1), w, w_scales,
                  block, options);
  Tensor out = call.empty(with_last(x.sizes(), w.size(-2)), x.element());
  if (out.numel() == 0) return out;

  GemmParams& params = product.params;
  const auto tokens_of = [&](const Tensor& t) {
    return stacked ? interleaved(call.view(t)) : call.view(t, t.dim());
  };
  params.out = tokens_of(out);
  params.bias = bias_view(call, bias, w);
  params.scale_format = exact_scales ? ScaleFormat::kFloat32 : ScaleFormat::kPowerOfTwo;
  if (x.numel() > 0) {
    params.a = tokens_of(x);
    if (input_scale) params.a_scales = {call.view(*input_scale).data, 0, 0, 0, input_scale->element()};
    if (!product.quantizes(params.a, input_scale.has_value())) quantize_tokens(call, product);
  }
  product.run();
  return out;
}

STABLE_TORCH_LIBRARY_IMPL(fp8blk, CUDA, library) { FP8BLK_IMPLEMENT(library, linear); }

}  // namespace fp8blk::ops
