#include "ops/product.h"

#include <string>

#include "gemm/add_bias.h"
#include "ops/product_cutlass.h"
#include "ops/product_mxfp8.h"
#include "ops/product_row_scales.h"
#include "ops/product_sm100.h"
#include "sm90/fp8_gemm/gemm.h"

namespace fp8blk::ops {
namespace {

std::string show(BlockSize block) {
  return "(" + std::to_string(block.rows.given()) + ", " + std::to_string(block.columns.given()) + ")";
}

void require_kernel_for(Sizes weight, BlockSize block, Backend backend) {
  const int64_t bn = block.rows.given(), bk = block.columns.given();
  if (bk != -1 && bk % 32 != 0) {
    throw Unsupported("block_size is " + show(block) + ", expected a bk of -1 or a multiple of 32 on CUDA, " +
                      "where the tensor cores sum 32 values at once; quantize with such a block_size");
  }
  if (backend != Backend::kCutlass) return;
  if (weight.size() != 2) {
    throw Unsupported(
        "backend is 'cutlass', which has only gemm and linear with one weight; use backend='auto'");
  }
  if (bk != 128 || (bn != 128 && bn != 1)) {
    throw Unsupported("block_size is " + show(block) +
                      ", expected (128, 128) or (1, 128) with backend 'cutlass'; use backend='auto'");
  }
}

}  // namespace

GemmShape product_shape(Routing routing, int64_t m, Sizes weight, BlockSize block, Backend backend) {
  require_kernel_for(weight, block, backend);
  const int n = dimension(weight[weight.size() - 2], "N"), k = dimension(weight.back(), "K");
  return {dimension(m, "M"),
          n,
          k,
          dimension(leading_count(weight, 2), "E"),
          int(block.rows.width(n)),
          int(block.columns.width(k)),
          routing};
}

void require_bias(const std::optional<Tensor>& bias, const Tensor& w) {
  if (!bias) return;
  require(bias->dtype().is_float());
  if (bias->dim() == 1) return require(bias->size(0) == leading_count(w.sizes(), 1));
  require_shape(*bias, w.sizes().first(w.dim() - 1));
}

View bias_view(Call& call, const std::optional<Tensor>& bias, const Tensor& w) {
  View view = call.view(bias);
  view.batch_stride = bias && bias->dim() == 1 ? w.size(-2) * view.column_stride : view.row_stride;
  return view;
}

View interleaved(View view) {
  std::swap(view.batch_stride, view.row_stride);
  return view;
}

Product::Product(Call& call, Routing routing, int64_t m, const Tensor& w, const Tensor& w_scales,
                 BlockSize block, Options options, const Tensor* a_scales)
    : call_(call), options_(options), format_kernels_(format_of(w).kernels) {
  if (format_kernels_) format_kernels_->require_support(call, w_scales, options);
  block.columns = a_scales ? given_group(*a_scales, w, block) : activation_group(w, block);
  const GemmShape& shape = params.shape = product_shape(routing, m, weight_shape(w), block, options.backend);
  expected_ = {shape.batches, shape.m};
  if (m == 0 || w.numel() == 0) return;
  params.w = call.codes_for_tma(w);
  params.w.element = format_of(w).element;
  params.w_scales = call.scales_for_gemm(w_scales, shape.block_n);
  params.shape.repeats_scales = params.w_scales.column_stride == 0 && shape.block_k == kBlockK &&
                                params.w_scales.element != Element::kPackedExponents;
}

void Product::expect(int64_t batches, int64_t rows) {
  expected_.batches = clamped<int64_t>(batches, 1, params.shape.batches);
  expected_.rows = clamped<int64_t>(rows, 1, params.shape.m);
}

sm90::fp8::Request Product::request() const {
  return {params.shape,     expected_.batches, expected_.rows, can_quantize_, options_.batch_invariant,
          options_.num_sms, scale_is_given_};
}

sm90::fp8::Plan Product::plan() const { return sm90::fp8::Planner::cached(request(), call_.capacity()); }

bool Product::quantizes(const View& x, bool scale_is_given) {
  if (format_kernels_) return true;
  if (call_.architecture() != 90 || options_.backend == Backend::kCutlass) return false;
  if (sm90::mxfp8::serves(params)) return true;
  if (suits_weight_gradient_kernel(params)) return false;
  scale_is_given_ = scale_is_given;
  can_quantize_ = has_loadable_tokens(x, params.shape);
  if (!can_quantize_) return false;
  const sm90::fp8::Plan chosen = plan();
  return sm90::fp8::kVariants[chosen.variant].quantizes() || chosen.quantizer_sms > 0;
}

bool Product::take_swiglu(Element x) {
  GemmShape& shape = params.shape;
  params.swiglu.rounded_to = x;
  const bool possible = !format_kernels_ && call_.architecture() == 90 && bytes_of(x) == 2 &&
                        expected_.rows >= sm90::fp8::kLeastSwigluRows && shape.block_k == kBlockK &&
                        shape.block_n % kBlockK == 0 && shape.n % (2 * kBlockK) == 0;
  if (!possible || shape.routing != Routing::kDense) return shape.swiglu = possible;
  if (shape.k == 0 || options_.backend == Backend::kCutlass) return false;
  const sm90::fp8::Plan plain = plan();
  shape.swiglu = true;
  return shape.swiglu = sm90::fp8::gains_from_swiglu(request(), plan(), plain, call_.capacity());
}

void Product::run() {
  const GemmShape& shape = params.shape;
  const int batches = shape.routing == Routing::kGrouped ? 1 : shape.batches;
  if (shape.k == 0)
    return launch_add_bias(batches, shape.m, shape.n, {}, params.bias, params.out, call_.stream());
  if (format_kernels_) return format_kernels_->run_product(call_, params, expected_, options_);
  if (call_.architecture() == 100) return run_on_sm100(call_, params, expected_.rows, options_);
  if (options_.backend == Backend::kCutlass) return run_cutlass(call_, params, options_);
  if (sm90::mxfp8::serves(params)) return run_mxfp8(call_, params, options_);
  const sm90::fp8::Plan chosen = plan();
  if (chosen.splits == 1 && suits_weight_gradient_kernel(params))
    return run_weight_gradient_kernel(call_, params, options_);
  if (chosen.quantizer_sms > 0) start_token_stream(chosen);
  sm90::fp8::launch_gemm(params, chosen, call_.stream(), /*in_fused_layer=*/!can_quantize_);
}

void Product::allocate_quantized_tokens() {
  const GemmShape& shape = params.shape;
  params.a = call_.temporary_batch(shape.batches, shape.m, shape.k, Element::kE4M3);
  if (params.a_scales.data != nullptr) return;
  const int64_t groups = ceil_div(int64_t{shape.k}, shape.block_k);
  params.a_scales = call_.temporary_scales(shape.m, shape.batches * groups);
  params.a_scales.batch_stride = groups * params.a_scales.column_stride;
}

void Product::start_token_stream(const sm90::fp8::Plan& plan) {
  const GemmShape& shape = params.shape;
  const View x = params.a;
  allocate_quantized_tokens();
  params.token_flags =
      reinterpret_cast<uint32_t*>(call_.temporary(1, plan.token_stream(shape).count(), Element::kInt32).data);
  sm90::fp8::launch_token_stream(x, params, plan, call_.stream());
}

}  // namespace fp8blk::ops
