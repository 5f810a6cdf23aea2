// The products. Each reads: check, allocate, return early if empty, describe the operands, run.
#include "ops/boxing.h"
#include "ops/product.h"
#include "quantize/quantize.h"

namespace fp8blk::ops {
namespace {

using OptionalTensor = std::optional<Tensor>;

void require_bias(const OptionalTensor& bias, const Tensor& w) {
  if (!bias) return;
  require(bias->dtype().is_float());
  require_shape(*bias, w.sizes().first(1));
}

// The ops that take quantized activations. `finish` checks nothing, and adds what is the op's own.
template <class Finish>
Tensor multiply_codes(Call& call, Routing routing, const Tensor& a, const Tensor& a_scales, const Tensor& w,
                      const Tensor& w_scales, BlockSize block, DType out_dtype, Options options,
                      Finish finish) {
  require(a.dtype().is(Element::kCode) && a.dim() == (routing == Routing::kMasked ? 3 : 2) &&
          out_dtype.is_float());
  require_weight(w, w_scales, routing == Routing::kDense ? 2 : 3, a, block);
  require_activation_scales(a_scales, a, block.columns);
  Product product(call, routing, a.size(-2), w, w_scales, block, options);
  Tensor out = call.empty(with_last(a.sizes(), w.size(-2)), *out_dtype.element());
  if (out.numel() == 0 || product.params.shape.batches == 0) return out;
  if (a.numel() > 0)
    product.params.a = call.codes_for_tma(a), product.params.a_scales = call.scales(a_scales);
  product.params.out = call.view(out);
  finish(product);
  product.run();
  return out;
}

Tensor gemm(Call& call, const Tensor& a, const Tensor& a_scales, const Tensor& w, const Tensor& w_scales,
            const OptionalTensor& bias, BlockSize block, DType out_dtype, Options options) {
  require(w.dim() == 2);
  require_bias(bias, w);
  return multiply_codes(call, Routing::kDense, a, a_scales, w, w_scales, block, out_dtype, options,
                        [&](Product& product) { product.params.bias = call.view(bias); });
}

Tensor grouped_gemm(Call& call, const Tensor& a, const Tensor& a_scales, const Tensor& w,
                    const Tensor& w_scales, const Tensor& offsets, BlockSize block, DType out_dtype,
                    Options options) {
  require(w.dim() == 3);
  require_per_expert(offsets, w);
  return multiply_codes(call, Routing::kGrouped, a, a_scales, w, w_scales, block, out_dtype, options,
                        [&](Product& product) {
                          product.params.rows = call.view(offsets);
                          product.expect(a.size(0), ceil_div(a.size(0), w.size(0)));
                        });
}

Tensor masked_gemm(Call& call, const Tensor& a, const Tensor& a_scales, const Tensor& w,
                   const Tensor& w_scales, const Tensor& masked_m, std::optional<int64_t> expected_m,
                   BlockSize block, DType out_dtype, Options options) {
  require(w.dim() == 3 && a.dim() == 3 && a.size(0) == w.size(0) && expected_m.value_or(0) >= 0);
  require_per_expert(masked_m, w);
  return multiply_codes(call, Routing::kMasked, a, a_scales, w, w_scales, block, out_dtype, options,
                        [&](Product& product) {
                          product.params.rows = call.view(masked_m);
                          // Without a hint, a middling tile: it runs near the memory's speed on few rows, and
                          // passably on many.
                          constexpr int64_t kRowsWithoutHint = 64;
                          product.expect(w.size(0), expected_m.value_or(kRowsWithoutHint));
                        });
}

// Makes the product's `a` and `a_scales` from the tokens, in a launch of its own.
void quantize_tokens(Call& call, GemmParams& params, const View& x, const OptionalTensor& input_scale) {
  const GemmShape& shape = params.shape;
  const BlockShape blocks{1, shape.m, shape.k, 1, shape.block_k};
  params.a = call.temporary(shape.m, shape.k, Element::kCode);
  params.a_scales = input_scale ? call.view(*input_scale) : call.temporary_scales(shape.m, blocks.groups());
  const QuantizeParams quantize{blocks, x, params.a, params.a_scales, params.scale_format, kDefaultEps};
  if (!input_scale) return launch_quantize(quantize, call.stream());
  params.a_scales.column_stride = 0;
  launch_quantize_with_scale(quantize, call.stream());
}

Tensor linear(Call& call, const Tensor& x, const Tensor& w, const Tensor& w_scales,
              const OptionalTensor& bias, BlockSize block, std::string_view format_name,
              const OptionalTensor& input_scale, Options options) {
  require(x.dtype().is_float() && x.dim() >= 1);
  require_weight(w, w_scales, 2, x, block);
  require_bias(bias, w);
  const bool exact_scales = parse_scale_format(format_name) == ScaleFormat::kFloat32;
  require(!input_scale || (input_scale->dtype().is_float() && input_scale->numel() == 1 && exact_scales));
  Product product(call, Routing::kDense, leading_count(x.sizes(), 1), w, w_scales, block, options);
  Tensor out = call.empty(with_last(x.sizes(), w.size(0)), x.element());
  if (out.numel() == 0) return out;

  GemmParams& params = product.params;
  params.out = call.view(out, x.dim());
  params.bias = call.view(bias);
  params.scale_format = exact_scales ? ScaleFormat::kFloat32 : ScaleFormat::kPowerOfTwo;
  if (x.numel() > 0) {
    params.a = call.view(x, x.dim());
    if (input_scale || !product.quantizes(params.a))
      quantize_tokens(call, params, View(params.a), input_scale);
  }
  product.run();
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8blk, CUDA, library) {
  FP8BLK_IMPLEMENT(library, gemm);
  FP8BLK_IMPLEMENT(library, linear);
  FP8BLK_IMPLEMENT(library, grouped_gemm);
  FP8BLK_IMPLEMENT(library, masked_gemm);
}

}  // namespace fp8blk::ops
