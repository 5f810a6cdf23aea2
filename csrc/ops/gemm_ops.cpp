// The products of codes. Each reads: check, allocate, return early if empty, describe the operands, run.
// The ops named `_*_into` write into the caller's tensor instead of allocating.
#include "gemm/list_runs.h"
#include "ops/boxing.h"
#include "ops/dense_ops.h"
#include "ops/product.h"

namespace fp8blk::ops {
namespace {

using OptionalTensor = std::optional<Tensor>;

struct Operands {
  const Tensor &a, &a_scales, &w, &w_scales;
  BlockSize block;
  Options options;

  Shape result_shape() const { return with_last(a.sizes(), w.size(-2)); }

  Product checked_product(Call& call, Routing routing) const {
    require(a.dtype().is(Element::kE4M3));
    require_weight(w, w_scales, a, block);
    require_activation_scales(a_scales, a, given_group(a_scales, w, block));
    return Product(call, routing, a.size(routing == Routing::kMasked ? 1 : 0), w, w_scales, block, options,
                   &a_scales);
  }

  // `finish` checks nothing, and adds what is the op's own.
  template <class Finish>
  void run(Call& call, Product& product, const Tensor& out, Finish finish) const {
    if (out.numel() == 0 || product.params.shape.batches == 0) return;
    if (a.numel() > 0)
      product.params.a = call.codes_for_tma(a), product.params.a_scales = call.scales_for_gemm(a_scales);
    product.params.out = call.view(out);
    finish(product);
    product.run();
  }
};

template <class Finish>
Tensor multiply(Call& call, Routing routing, const Operands& operands, DType out_dtype, Finish finish) {
  require(out_dtype.is_float());
  Product product = operands.checked_product(call, routing);
  Tensor out = call.empty(operands.result_shape(), *out_dtype.element());
  operands.run(call, product, out, finish);
  return out;
}

// Whether the kernels can write there: its rows are aligned, or it is laid out as a new tensor is.
bool is_addressable(const Tensor& out) {
  const View view = *out.view();
  const int64_t bytes = bytes_of(view.element), row_bytes = out.size(-1) * bytes;
  const bool one_row = out.size(-2) == 1, one_batch = out.dim() == 2 || out.size(0) == 1;
  if (view.has_aligned_rows(bytes))
    return (one_row || view.row_stride >= row_bytes) && (one_batch || view.batch_stride >= row_bytes);
  return View{view.data, 0, 0, view.column_stride}.has_aligned_rows(bytes) &&
         (one_row || view.row_stride == row_bytes) &&
         (one_batch || view.batch_stride == out.size(-2) * row_bytes);
}

template <class Finish>
void multiply_into(Call& call, Routing routing, const Operands& operands, Tensor& out, Finish finish) {
  require(out.dtype().is_float());
  require_shape(out, operands.result_shape());
  Product product = operands.checked_product(call, routing);
  if (out.numel() == 0 || is_addressable(out)) return operands.run(call, product, out, finish);
  Tensor copy = call.empty(out.sizes(), out.element());
  if (routing != Routing::kDense) copy.copy_from(out);  // for the rows that are not written
  operands.run(call, product, copy, finish);
  out.copy_from(copy);
}

void require_stack(const Tensor& a, const Tensor& w) {
  require(a.dim() == 3 && w.dim() == 3 && a.size(1) == w.size(0));
}

void interleave(Product& product) {
  GemmParams& params = product.params;
  for (View* view : {&params.a, &params.a_scales, &params.out}) *view = interleaved(*view);
}

// Checks, and gives the `finish` of a masked product.
auto masking(Call& call, const Tensor& a, const Tensor& w, const Tensor& masked_m, int64_t expected_m) {
  require(w.dim() == 3 && a.dim() == 3 && a.size(0) == w.size(0) && expected_m >= 0);
  require_per_expert(masked_m, w);
  return [&call, &masked_m, expected_m](Product& product) {
    product.params.rows = call.view(masked_m);
    product.expect(masked_m.size(0), expected_m);
  };
}

Tensor bmm(Call& call, const Tensor& a, const Tensor& a_scales, const Tensor& w, const Tensor& w_scales,
           const OptionalTensor& bias, BlockSize block, DType out_dtype, Options options) {
  require_stack(a, w);
  require_bias(bias, w);
  return multiply(call, Routing::kDense, {a, a_scales, w, w_scales, block, options}, out_dtype,
                  [&](Product& product) {
                    interleave(product);
                    product.params.bias = bias_view(call, bias, w);
                  });
}

Tensor grouped_gemm(Call& call, const Tensor& a, const Tensor& a_scales, const Tensor& w,
                    const Tensor& w_scales, const Tensor& offsets, BlockSize block, DType out_dtype,
                    Options options) {
  require(a.dim() == 2 && w.dim() == 3);
  require_per_expert(offsets, w);
  return multiply(call, Routing::kGrouped, {a, a_scales, w, w_scales, block, options}, out_dtype,
                  [&](Product& product) {
                    product.params.rows = call.view(offsets);
                    product.expect(a.size(0), ceil_div(a.size(0), w.size(0)));
                  });
}

Tensor masked_gemm(Call& call, const Tensor& a, const Tensor& a_scales, const Tensor& w,
                   const Tensor& w_scales, const Tensor& masked_m, std::optional<int64_t> expected_m,
                   BlockSize block, DType out_dtype, Options options) {
  // Without a hint, a middling tile: it runs near the memory's speed on few rows, and passably on many.
  constexpr int64_t kRowsWithoutHint = 64;
  return multiply(call, Routing::kMasked, {a, a_scales, w, w_scales, block, options}, out_dtype,
                  masking(call, a, w, masked_m, expected_m.value_or(kRowsWithoutHint)));
}

void _gemm_into(Call& call, Tensor& out, const Tensor& a, const Tensor& a_scales, const Tensor& w,
                const Tensor& w_scales, BlockSize block, Options options) {
  require(a.dim() == 2 && w.dim() == 2);
  multiply_into(call, Routing::kDense, {a, a_scales, w, w_scales, block, options}, out, [](Product&) {});
}

void _bmm_into(Call& call, Tensor& out, const Tensor& a, const Tensor& a_scales, const Tensor& w,
               const Tensor& w_scales, BlockSize block, Options options) {
  require_stack(a, w);
  multiply_into(call, Routing::kDense, {a, a_scales, w, w_scales, block, options}, out, interleave);
}

void _masked_gemm_into(Call& call, Tensor& out, const Tensor& a, const Tensor& a_scales, const Tensor& w,
                       const Tensor& w_scales, const Tensor& masked_m, int64_t expected_m, BlockSize block,
                       Options options) {
  multiply_into(call, Routing::kMasked, {a, a_scales, w, w_scales, block, options}, out,
                masking(call, a, w, masked_m, expected_m));
}

// An expert's live rows, if nobody says. Hosts pad each to a multiple of 128, which adds 64 on average.
int64_t likely_rows(int64_t m, int64_t experts) {
  const int64_t mean = ceil_div(m, experts);
  return m % 128 == 0 && mean > 64 ? greatest<int64_t>(mean - 64, 64) : mean;
}

void _padded_gemm_into(Call& call, Tensor& out, const Tensor& a, const Tensor& a_scales, const Tensor& w,
                       const Tensor& w_scales, const Tensor& entries, std::optional<int64_t> alignment,
                       bool zero_padding, std::optional<int64_t> expected_m, BlockSize block,
                       Options options) {
  require(a.dim() == 2 && w.dim() == 3 && alignment.value_or(1) >= 1 && expected_m.value_or(0) >= 0);
  require_per_expert(entries, alignment ? w : a);
  const auto list_runs = [&](Product& product) {
    GemmParams& params = product.params;
    GemmShape& shape = params.shape;
    shape.listed_runs = alignment ? shape.batches : shape.m;
    params.rows = call.temporary(1, 1 + 3 * int64_t{shape.listed_runs}, Element::kInt32);
    int* runs = reinterpret_cast<int*>(params.rows.data);
    if (alignment) {
      launch_list_runs_of_ends(shape, call.view(entries), least<int64_t>(*alignment, shape.m), runs,
                               zero_padding ? params.out : View{}, call.stream());
    } else {
      launch_list_runs_of_ids(shape, call.view(entries), runs, params.out, call.stream());
    }
    product.expect(shape.m, expected_m.value_or(likely_rows(shape.m, shape.batches)));
  };
  multiply_into(call, Routing::kGrouped, {a, a_scales, w, w_scales, block, options}, out, list_runs);
  if (!alignment && w.size(0) == 0) out.zero();  // without experts, every row is padding
}

}  // namespace

Tensor gemm(Call& call, const Tensor& a, const Tensor& a_scales, const Tensor& w, const Tensor& w_scales,
            const OptionalTensor& bias, BlockSize block, DType out_dtype, Options options) {
  require(a.dim() == 2 && w.dim() == 2);
  require_bias(bias, w);
  return multiply(call, Routing::kDense, {a, a_scales, w, w_scales, block, options}, out_dtype,
                  [&](Product& product) { product.params.bias = bias_view(call, bias, w); });
}

STABLE_TORCH_LIBRARY_IMPL(fp8blk, CUDA, library) {
  FP8BLK_IMPLEMENT(library, gemm);
  FP8BLK_IMPLEMENT(library, bmm);
  FP8BLK_IMPLEMENT(library, grouped_gemm);
  FP8BLK_IMPLEMENT(library, masked_gemm);
  FP8BLK_IMPLEMENT(library, _gemm_into);
  FP8BLK_IMPLEMENT(library, _bmm_into);
  FP8BLK_IMPLEMENT(library, _masked_gemm_into);
  FP8BLK_IMPLEMENT(library, _padded_gemm_into);
}

}  // namespace fp8blk::ops
