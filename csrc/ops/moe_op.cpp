// A mixture-of-experts layer whose tokens come with their experts.
#include "ops/activation.h"
#include "ops/boxing.h"
#include "ops/experts.h"

namespace fp8blk::ops {
namespace {

using std::optional;
using std::string_view;

// Checks, and gives the result's shape.
Shape checked_shape(const ExpertArguments& experts, const Tensor& ids, const Tensor& weights, bool combine) {
  const Tensor& x = experts.x;
  experts.check();
  require(ids.dtype().is(Element::kInt32) || ids.dtype().is(Element::kInt64));
  require(ids.dim() == 2 && ids.size(0) == x.size(0) && weights.dtype().is_float());
  require_shape(weights, ids.sizes());
  return combine ? Shape{x.size(0), x.size(1)} : Shape{x.size(0), ids.size(1), x.size(1)};
}

Tensor moe(Call& call, const Tensor& x, const Tensor& w13, const Tensor& w13_scales, const Tensor& w2,
           const Tensor& w2_scales, const Tensor& ids, const Tensor& weights, BlockSize block,
           string_view activation, double factor, bool weight_on_input, const optional<Tensor>& w13_bias,
           const optional<Tensor>& w2_bias, optional<double> limit, double alpha, double beta,
           string_view format, const optional<Tensor>& expert_map, bool combine, Options options) {
  const ExpertArguments experts{x,
                                w13,
                                w13_scales,
                                w2,
                                w2_scales,
                                block,
                                parse_activation(activation, limit, alpha, beta),
                                factor,
                                weight_on_input,
                                w13_bias,
                                w2_bias,
                                parse_scale_format(format),
                                expert_map,
                                options};
  const Shape shape = checked_shape(experts, ids, weights, combine);
  experts.require_kernels(ids.size(1));
  Tensor out = call.empty(shape, x.element());
  run_experts(call, experts, {ids.size(1), call.view(ids), call.view(weights)}, out, combine);
  return out;
}

// Whether the slots can be combined straight into it.
bool has_dense_rows(const Tensor& out) {
  const optional<View> view = out.view(2);
  const int64_t bytes = bytes_of(out.element());
  return view && view->column_stride == bytes &&
         (leading_count(out.sizes(), 1) <= 1 || view->row_stride >= out.size(-1) * bytes);
}

void _moe_into(Call& call, Tensor& out, const Tensor& x, const Tensor& w13, const Tensor& w13_scales,
               const Tensor& w2, const Tensor& w2_scales, const Tensor& ids, const Tensor& weights,
               BlockSize block, string_view activation, double factor, bool weight_on_input,
               const optional<Tensor>& w13_bias, const optional<Tensor>& w2_bias, optional<double> limit,
               double alpha, double beta, string_view format, const optional<Tensor>& expert_map,
               bool combine, Options options) {
  const ExpertArguments experts{x,
                                w13,
                                w13_scales,
                                w2,
                                w2_scales,
                                block,
                                parse_activation(activation, limit, alpha, beta),
                                factor,
                                weight_on_input,
                                w13_bias,
                                w2_bias,
                                parse_scale_format(format),
                                expert_map,
                                options};
  require_shape(out, checked_shape(experts, ids, weights, combine));
  require(out.dtype().is(x.element()));
  experts.require_kernels(ids.size(1));
  const Choices choices{ids.size(1), call.view(ids), call.view(weights)};
  if (has_dense_rows(out)) return run_experts(call, experts, choices, out, combine);
  Tensor copy = call.empty(out.sizes(), out.element());
  run_experts(call, experts, choices, copy, combine);
  out.copy_from(copy);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8blk, CUDA, library) {
  FP8BLK_IMPLEMENT(library, moe);
  FP8BLK_IMPLEMENT(library, _moe_into);
}

}  // namespace fp8blk::ops
