// A layer's experts on their way to the kernels: what `moe` and `routed_moe` share.
#pragma once

#include "moe/moe.h"
#include "moe/route.h"
#include "ops/product.h"

namespace fp8blk::ops {

// The keywords that the ops' schemas share, as the parameter pack of a class that defines such ops.
template <template <class...> class Ops>
using WithExpertKeywords =
    Ops<BlockSize, std::string_view, double, bool, const std::optional<Tensor>&, const std::optional<Tensor>&,
        std::optional<double>, double, double, std::string_view, const std::optional<Tensor>&>;

// The arguments of both ops, checked.
struct ExpertArguments {
  ExpertArguments(const Tensor& x, const Tensor& w13, const Tensor& w13_scales, const Tensor& w2,
                  const Tensor& w2_scales, BlockSize block, std::string_view activation,
                  double routed_scaling_factor, bool weight_on_input, const std::optional<Tensor>& w13_bias,
                  const std::optional<Tensor>& w2_bias, std::optional<double> swiglu_limit,
                  double swiglu_alpha, double swiglu_beta, std::string_view scale_format,
                  const std::optional<Tensor>& expert_map, Options options);

  const Tensor &x, &w13, &w13_scales, &w2, &w2_scales;
  BlockSize block;
  Activation activation;
  double routed_scaling_factor;
  bool weight_on_input;
  const std::optional<Tensor>&w13_bias, &w2_bias;
  ScaleFormat scale_format;
  const std::optional<Tensor>& expert_map;
  Options options;

  // Throws if the kernels cannot do a call that is good.
  void require_kernels(int64_t top_k) const;
};

// Each token's experts.
struct Choices {
  int64_t top_k;
  View ids, weights;
  const Router* router = nullptr;  // if those are still to be written
};

// `out` has dense rows: one for each token, or without `combine` for each slot.
void run_experts(Call& call, const ExpertArguments& experts, const Choices& choices, Tensor& out,
                 bool combine);

template <class T>
T* temporary_array(Call& call, int64_t count) {
  static_assert(sizeof(T) == 4);
  return reinterpret_cast<T*>(call.temporary(1, count, Element::kInt32).data);
}

}  // namespace fp8blk::ops
