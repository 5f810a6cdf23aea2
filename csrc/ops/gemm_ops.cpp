// The products. Each reads: check, allocate, return early if empty, describe the operands, run.
#include "ops/boxing.h"
#include "ops/product.h"
#include "quantize/quantize.h"

namespace fp8blk::ops {
namespace {

using OptionalTensor = std::optional<Tensor>;

// `[N]` for one weight; `[G, N]` or `[G * N]` for a stack.
void require_bias(const OptionalTensor& bias, const Tensor& w) {
  if (!bias) return;
  require(bias->dtype().is_float());
  if (bias->dim() == 1) return require(bias->size(0) == leading_count(w.sizes(), 1));
  require_shape(*bias, w.sizes().first(w.dim() - 1));
}

View bias_view(Call& call, const OptionalTensor& bias, const Tensor& w) {
  View view = call.view(bias);
  view.batch_stride = bias && bias->dim() == 1 ? w.size(-2) * view.column_stride : view.row_stride;
  return view;
}

// `[T, G, K]` is G matrices whose rows are interleaved.
View interleaved(View view) {
  std::swap(view.batch_stride, view.row_stride);
  return view;
}

// The ops that take quantized activations. `finish` checks nothing, and adds what is the op's own.
template <class Finish>
Tensor multiply_codes(Call& call, Routing routing, const Tensor& a, const Tensor& a_scales, const Tensor& w,
                      const Tensor& w_scales, BlockSize block, DType out_dtype, Options options,
                      Finish finish) {
  require(a.dtype().is(Element::kCode) && out_dtype.is_float());
  require_weight(w, w_scales, a, block);
  require_activation_scales(a_scales, a, block.columns);
  Product product(call, routing, a.size(routing == Routing::kMasked ? 1 : 0), w, w_scales, block, options);
  Tensor out = call.empty(with_last(a.sizes(), w.size(-2)), *out_dtype.element());
  if (out.numel() == 0 || product.params.shape.batches == 0) return out;
  if (a.numel() > 0)
    product.params.a = call.codes_for_tma(a), product.params.a_scales = call.scales_for_gemm(a_scales);
  product.params.out = call.view(out);
  finish(product);
  product.run();
  return out;
}

Tensor gemm(Call& call, const Tensor& a, const Tensor& a_scales, const Tensor& w, const Tensor& w_scales,
            const OptionalTensor& bias, BlockSize block, DType out_dtype, Options options) {
  require(a.dim() == 2 && w.dim() == 2);
  require_bias(bias, w);
  return multiply_codes(call, Routing::kDense, a, a_scales, w, w_scales, block, out_dtype, options,
                        [&](Product& product) { product.params.bias = bias_view(call, bias, w); });
}

Tensor bmm(Call& call, const Tensor& a, const Tensor& a_scales, const Tensor& w, const Tensor& w_scales,
           const OptionalTensor& bias, BlockSize block, DType out_dtype, Options options) {
  require(a.dim() == 3 && w.dim() == 3 && a.size(1) == w.size(0));
  require_bias(bias, w);
  return multiply_codes(call, Routing::kDense, a, a_scales, w, w_scales, block, out_dtype, options,
                        [&](Product& product) {
                          GemmParams& params = product.params;
                          for (View* view : {&params.a, &params.a_scales, &params.out})
                            *view = interleaved(*view);
                          params.bias = bias_view(call, bias, w);
                        });
}

Tensor grouped_gemm(Call& call, const Tensor& a, const Tensor& a_scales, const Tensor& w,
                    const Tensor& w_scales, const Tensor& offsets, BlockSize block, DType out_dtype,
                    Options options) {
  require(a.dim() == 2 && w.dim() == 3);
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
  const BlockShape blocks{shape.batches, shape.m, shape.k, 1, shape.block_k};
  params.a = call.temporary(int64_t{shape.batches} * shape.m, shape.k, Element::kCode);
  params.a.batch_stride = shape.m * params.a.row_stride;
  params.a_scales =
      input_scale ? call.view(*input_scale) : call.temporary_scales(shape.m, shape.batches * blocks.groups());
  params.a_scales.batch_stride = input_scale ? 0 : blocks.groups() * params.a_scales.column_stride;
  const QuantizeParams quantize{
      blocks, x, params.a, params.a_scales, params.scale_format, kDefaultEps, /*before_gemm=*/true};
  if (!input_scale) return launch_quantize(quantize, call.stream());
  params.a_scales.column_stride = 0;
  launch_quantize_with_scale(quantize, call.stream());
}

Tensor linear(Call& call, const Tensor& x, const Tensor& w, const Tensor& w_scales,
              const OptionalTensor& bias, BlockSize block, std::string_view format_name,
              const OptionalTensor& input_scale, Options options) {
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
    if (input_scale || !product.quantizes(params.a))
      quantize_tokens(call, params, View(params.a), input_scale);
  }
  product.run();
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8blk, CUDA, library) {
  FP8BLK_IMPLEMENT(library, gemm);
  FP8BLK_IMPLEMENT(library, bmm);
  FP8BLK_IMPLEMENT(library, linear);
  FP8BLK_IMPLEMENT(library, grouped_gemm);
  FP8BLK_IMPLEMENT(library, masked_gemm);
}

}  // namespace fp8blk::ops
