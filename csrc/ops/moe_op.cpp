// A mixture-of-experts layer whose tokens come with their experts.
#include "ops/boxing.h"
#include "ops/experts.h"

namespace fp8blk::ops {
namespace {

// Checks, and gives the result's shape.
Shape checked_shape(const ExpertArguments& experts, const Tensor& ids, const Tensor& weights, bool combine) {
  const Tensor& x = experts.x;
  require(ids.dtype().is(Element::kInt32) || ids.dtype().is(Element::kInt64));
  require(ids.dim() == 2 && ids.size(0) == x.size(0) && weights.dtype().is_float());
  require_shape(weights, ids.sizes());
  return combine ? Shape{x.size(0), x.size(1)} : Shape{x.size(0), ids.size(1), x.size(1)};
}

// Whether the slots can be combined straight into it.
bool has_dense_rows(const Tensor& out) {
  const std::optional<View> view = out.view(2);
  const int64_t bytes = bytes_of(out.element());
  return view && view->column_stride == bytes &&
         (leading_count(out.sizes(), 1) <= 1 || view->row_stride >= out.size(-1) * bytes);
}

template <class... Keywords>
struct Ops {
  static Tensor moe(Call& call, const Tensor& x, const Tensor& w13, const Tensor& w13_scales,
                    const Tensor& w2, const Tensor& w2_scales, const Tensor& ids, const Tensor& weights,
                    Keywords... keywords, bool combine, Options options) {
    const ExpertArguments experts(x, w13, w13_scales, w2, w2_scales, keywords..., options);
    const Shape shape = checked_shape(experts, ids, weights, combine);
    experts.require_kernels(ids.size(1));
    Tensor out = call.empty(shape, x.element());
    run_experts(call, experts, {ids.size(1), call.view(ids), call.view(weights)}, out, combine);
    return out;
  }

  static void _moe_into(Call& call, Tensor& out, const Tensor& x, const Tensor& w13, const Tensor& w13_scales,
                        const Tensor& w2, const Tensor& w2_scales, const Tensor& ids, const Tensor& weights,
                        Keywords... keywords, bool combine, Options options) {
    const ExpertArguments experts(x, w13, w13_scales, w2, w2_scales, keywords..., options);
    require_shape(out, checked_shape(experts, ids, weights, combine));
    require(out.dtype().is(x.element()));
    experts.require_kernels(ids.size(1));
    const Choices choices{ids.size(1), call.view(ids), call.view(weights)};
    if (has_dense_rows(out)) return run_experts(call, experts, choices, out, combine);
    Tensor copy = call.empty(out.sizes(), out.element());
    run_experts(call, experts, choices, copy, combine);
    out.copy_from(copy);
  }
};

constexpr auto moe = WithExpertKeywords<Ops>::moe;
constexpr auto _moe_into = WithExpertKeywords<Ops>::_moe_into;

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8blk, CUDA, library) {
  FP8BLK_IMPLEMENT(library, moe);
  FP8BLK_IMPLEMENT(library, _moe_into);
}

}  // namespace fp8blk::ops
