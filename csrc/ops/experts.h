// A layer's experts on their way to the kernels: what `moe` and `routed_moe` share.
#pragma once

#include "moe/moe.h"
#include "moe/route.h"
#include "ops/product.h"

namespace fp8blk::ops {

// The arguments of both ops.
struct ExpertArguments {
  const Tensor &x, &w13, &w13_scales, &w2, &w2_scales;
  BlockSize block;
  Activation activation;
  double routed_scaling_factor;
  bool weight_on_input;
  const std::optional<Tensor>&w13_bias, &w2_bias;
  ScaleFormat scale_format;
  const std::optional<Tensor>& expert_map;
  Options options;

  void check() const;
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
