#include "ops/product_mxfp8.h"

#include "quantize/quantize.h"
#include "sm90/mxfp8_gemm/gemm.h"

namespace fp8blk::ops {
namespace {

namespace mxfp8 = sm90::mxfp8;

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

void run_mxfp8(Call& call, GemmParams params, const Options& options) {
  const GemmShape& shape = params.shape;
  const cudaStream_t stream = call.stream();
  const mxfp8::Request request{shape, mxfp8::can_quantize(params), options.batch_invariant, options.num_sms};
  const mxfp8::Plan plan = mxfp8::Planner::cached(request, call.capacity());
  const mxfp8::Variant& variant = mxfp8::kVariants[plan.variant];
  const auto bf16_matrices = [&](int rows) {
    return call.temporary_batch(shape.batches, rows, mxfp8::upconverted_columns(shape.k), Element::kBFloat16);
  };
  mxfp8::Bf16Operand upconverted;
  if (variant.has_weight_pass()) {
    mxfp8::launch_upconvert_weights(params, upconverted.values = bf16_matrices(shape.n), stream);
  } else if (!mxfp8::has_scale_words(params.w_scales)) {
    params.w_scales = packed_copy_of_scales(call, params);
  }
  if (plan.streams) {
    const mxfp8::TokenStream order = plan.token_stream(shape);
    const View counters = call.temporary(1, 1 + order.sections(), Element::kInt32);
    upconverted = {bf16_matrices(shape.m), reinterpret_cast<uint32_t*>(counters.data)};
    mxfp8::launch_upconvert_head(params, upconverted, order, stream);
  } else if (!variant.quantizes()) {
    mxfp8::launch_upconvert_tokens(params, upconverted.values = bf16_matrices(shape.m), stream);
  }
  mxfp8::launch_gemm(params, upconverted, plan, stream);
}

}  // namespace fp8blk::ops
