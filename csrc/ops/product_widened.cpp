#include "ops/product_widened.h"

#include "gemm/sm90/gemm.h"
#include "gemm/sm90/widened/gemm.h"
#include "quantize/quantize.h"

namespace fp8blk::ops {
namespace {

namespace widened = sm90::widened;

View temporary_batch(Call& call, int64_t batches, int64_t rows, int64_t columns, Element element) {
  View view = call.temporary(batches * rows, columns, element);
  view.batch_stride = rows * view.row_stride;
  return view;
}

View packed_copy_of_scales(Call& call, const GemmParams& params) {
  const GemmShape& shape = params.shape;
  const BlockShape scales{shape.batches, ceil_div<int64_t>(shape.n, shape.block_n),
                          ceil_div<int64_t>(shape.k, shape.block_k)};
  View copy =
      temporary_batch(call, scales.batches, scales.rows, ceil_div(scales.columns, 4), Element::kInt32);
  copy.element = Element::kPackedExponents;
  launch_convert_scales(scales, params.w_scales, copy, nullptr, call.stream());
  return copy;
}

}  // namespace

void run_widened(Call& call, GemmParams params, const Options& options) {
  const GemmShape& shape = params.shape;
  const cudaStream_t stream = call.stream();  // also makes the device current
  const widened::Plan plan =
      widened::choose_plan({shape, widened::can_quantize(params), options.batch_invariant, options.num_sms},
                           sm90::capacity_of(call.device()));
  if (!widened::has_scale_words(params.w_scales)) params.w_scales = packed_copy_of_scales(call, params);
  View tokens = params.a;
  if (!widened::kVariants[plan.variant].quantizes()) {
    tokens =
        temporary_batch(call, shape.batches, shape.m, widened::widened_columns(shape.k), Element::kBFloat16);
    widened::launch_widen_tokens(params, tokens, stream);
  }
  widened::launch_gemm(params, tokens, plan, call.device(), stream);
}

}  // namespace fp8blk::ops
