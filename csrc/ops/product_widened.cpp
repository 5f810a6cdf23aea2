#include "ops/product_widened.h"

#include "gemm/sm90/widened/gemm.h"
#include "ops/remembered_plan.h"
#include "quantize/quantize.h"

namespace fp8blk::ops {
namespace {

namespace widened = sm90::widened;

View packed_copy_of_scales(Call& call, const GemmParams& params) {
  const GemmShape& shape = params.shape;
  const BlockShape scales{shape.batches, ceil_div<int64_t>(shape.n, shape.block_n),
                          ceil_div<int64_t>(shape.k, shape.block_k)};
  View copy = call.temporary_batch(scales.batches, scales.rows, ceil_div(scales.columns, 4), Element::kInt32);
  copy.element = Element::kPackedExponents;
  launch_convert_scales(scales, params.w_scales, copy, nullptr, call.stream());
  return copy;
}

}  // namespace

void run_widened(Call& call, GemmParams params, const Options& options) {
  const GemmShape& shape = params.shape;
  const cudaStream_t stream = call.stream();  // also makes the device current
  const widened::Request request{shape, widened::can_quantize(params), options.batch_invariant,
                                 options.num_sms};
  const widened::Plan plan = remembered_plan(request, call.device());
  const widened::Variant& variant = widened::kVariants[plan.variant];
  const auto wide_matrices = [&](int rows) {
    return call.temporary_batch(shape.batches, rows, widened::widened_columns(shape.k), Element::kBFloat16);
  };
  widened::WideOperand wide;
  if (variant.wide_weights()) {
    widened::launch_widen_weights(params, wide.values = wide_matrices(shape.n), stream);
  } else if (!widened::has_scale_words(params.w_scales)) {
    params.w_scales = packed_copy_of_scales(call, params);
  }
  if (plan.streams) {
    const widened::TokenStream order = plan.token_stream(shape);
    const View counters = call.temporary(1, 1 + order.sections(), Element::kInt32);
    wide = {wide_matrices(shape.m), reinterpret_cast<uint32_t*>(counters.data)};
    widened::launch_widen_head(params, wide, order, stream);
  } else if (!variant.quantizes()) {
    widened::launch_widen_tokens(params, wide.values = wide_matrices(shape.m), stream);
  }
  widened::launch_gemm(params, wide, plan, call.device(), stream);
}

}  // namespace fp8blk::ops
