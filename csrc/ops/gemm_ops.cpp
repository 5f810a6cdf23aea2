// The products of codes. Each reads: check, allocate, return early if empty, describe the operands, run.
#include "ops/boxing.h"
#include "ops/product.h"

namespace fp8blk::ops {
namespace {

using OptionalTensor = std::optional<Tensor>;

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

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8blk, CUDA, library) {
  FP8BLK_IMPLEMENT(library, gemm);
  FP8BLK_IMPLEMENT(library, bmm);
  FP8BLK_IMPLEMENT(library, grouped_gemm);
  FP8BLK_IMPLEMENT(library, masked_gemm);
}

}  // namespace fp8blk::ops
