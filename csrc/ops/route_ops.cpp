// Choosing each token's experts, alone or together with the router's product and the experts.
#include "ops/boxing.h"
#include "ops/experts.h"

namespace fp8blk::ops {
namespace {

using std::optional;
using std::string_view;

void require_at_most(int64_t value, int most, const char* what) {
  if (value <= most) return;
  throw Unsupported(std::string(what) + " is " + std::to_string(value) + ", expected at most " +
                    std::to_string(most) + " with fp8blk's own kernels; use backend='auto'");
}

void require_vector(const optional<Tensor>& vector, int64_t size) {
  if (!vector) return;
  require(vector->dtype().is_float());
  require_shape(*vector, std::array{size});
}

// Checks. The caller sets the logits and the results.
RouteParams route_params(Call& call, int64_t tokens, int64_t experts, int64_t top_k, string_view scoring,
                         bool renormalize, const optional<Tensor>& bias, optional<int64_t> given_groups,
                         optional<int64_t> given_top_groups, const optional<Tensor>& is_padding) {
  constexpr std::array<string_view, 3> kScorings{"softmax", "sigmoid",
                                                 "sqrtsoftplus"};  // as Scoring has them
  const auto found = std::ranges::find(kScorings, scoring);
  const int64_t groups = given_groups.value_or(1), top_groups = given_top_groups.value_or(1);
  require(found != kScorings.end() && given_groups.has_value() == given_top_groups.has_value());
  require(top_groups >= 1 && top_groups <= groups && experts % groups == 0);
  require(top_k >= 0 && top_k <= experts / groups * top_groups);
  require_vector(bias, experts);
  View padding;
  if (is_padding) {
    require(is_padding->dtype().id == aoti_torch_dtype_bool());
    require_shape(*is_padding, std::array{tokens});
    padding = {is_padding->data(), 0, 0, is_padding->stride(0)};
  }
  require_at_most(experts, kMaxRoutedExperts, "the number of experts");
  require_at_most(top_k, kMaxRoutedTopK, "top_k");
  require_at_most(groups, kMaxRoutedGroups, "groups");
  return {dimension(tokens, "T"),
          int(experts),
          int(top_k),
          int(groups),
          int(top_groups),
          Scoring(found - kScorings.begin()),
          renormalize,
          {},
          call.view(bias),
          padding};
}

std::array<Tensor, 2> route(Call& call, const Tensor& logits, int64_t top_k, string_view scoring,
                            bool renormalize, const optional<Tensor>& bias, optional<int64_t> groups,
                            optional<int64_t> top_groups, const optional<Tensor>& is_padding) {
  require(logits.dtype().is_float() && logits.dim() == 2);
  RouteParams params = route_params(call, logits.size(0), logits.size(1), top_k, scoring, renormalize, bias,
                                    groups, top_groups, is_padding);
  const std::array shape{logits.size(0), top_k};
  Tensor ids = call.empty(shape, Element::kInt32), weights = call.empty(shape, Element::kFloat32);
  if (ids.numel() > 0) {
    params.logits = call.view(logits);
    params.ids = reinterpret_cast<int*>(ids.data()),
    params.weights = reinterpret_cast<float*>(weights.data());
    launch_route(params, call.stream());
  }
  return {std::move(ids), std::move(weights)};
}

template <class... Keywords>
struct Ops {
  static Tensor routed_moe(Call& call, const Tensor& x, const Tensor& weight, const Tensor& w13,
                           const Tensor& w13_scales, const Tensor& w2, const Tensor& w2_scales, int64_t top_k,
                           const optional<Tensor>& router_bias, bool fp32_logits, string_view scoring,
                           bool renormalize, const optional<Tensor>& bias, optional<int64_t> groups,
                           optional<int64_t> top_groups, const optional<Tensor>& is_padding,
                           Keywords... keywords, Options options) {
    const ExpertArguments experts(x, w13, w13_scales, w2, w2_scales, keywords..., options);
    const int64_t count = (experts.expert_map ? *experts.expert_map : w13).size(0);
    require(weight.dtype().is_float());
    require_shape(weight, std::array{count, x.size(1)});
    require_vector(router_bias, count);
    RouteParams route = route_params(call, x.size(0), count, top_k, scoring, renormalize, bias, groups,
                                     top_groups, is_padding);
    experts.require_kernels(top_k);

    // One allocation: each costs the host about as much as a launch.
    const int64_t slots = route.tokens * top_k;
    route.ids = temporary_array<int>(call, 2 * slots + route.tokens * count);
    route.weights = reinterpret_cast<float*>(route.ids + slots);
    const auto matrix = [](void* data, int64_t columns, Element element) {
      return View{static_cast<char*>(data), 0, columns * bytes_of(element), bytes_of(element), element};
    };
    route.logits = matrix(route.weights + slots, count, fp32_logits ? Element::kFloat32 : x.element());
    const Router router{{route.tokens, route.experts, dimension(x.size(1), "H"), call.view(x),
                         call.view(weight), call.view(router_bias), route.logits},
                        route};
    Tensor out = call.empty(x.sizes(), x.element());
    run_experts(call, experts,
                {top_k, matrix(route.ids, top_k, Element::kInt32),
                 matrix(route.weights, top_k, Element::kFloat32), &router},
                out, /*combine=*/true);
    return out;
  }
};

constexpr auto routed_moe = WithExpertKeywords<Ops>::routed_moe;

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8blk, CUDA, library) {
  FP8BLK_IMPLEMENT(library, route);
  FP8BLK_IMPLEMENT(library, routed_moe);
}

}  // namespace fp8blk::ops
