// `_layer_chain`: the chain's kernel for few tokens, and otherwise the ops that it stands for.
#include "ops/boxing.h"
#include "ops/dense_ops.h"
#include "ops/product.h"
#include "sm90/chain/launch.h"

namespace fp8blk::ops {
namespace {

namespace chain = sm90::chain;

struct Weight {
  const Tensor &codes, &scales;
};

struct Layer {
  const Tensor &x, &residual;
  Weight output, w13, w2, qkv;
  const Tensor &mlp_norm, &qkv_norm;
  const std::optional<Tensor>& qkv_bias;
  float norm_eps;
  Options options;
  BlockSize block{BlockSide(kBlockK), BlockSide(kBlockK)};

  void check() const {
    const auto rows_of = [&](const Weight& w, int64_t k) {
      require(w.codes.dtype().is(Element::kE4M3) && w.codes.dim() == 2 && w.codes.size(1) == k);
      require_weight_scales(w.scales, w.codes, block);
      return w.codes.size(0);
    };
    require(x.dtype().is_float() && x.dim() == 2 && residual.dtype().is(x.element()));
    const int64_t hidden = rows_of(output, x.size(1)), gate_and_up = rows_of(w13, hidden);
    require(gate_and_up % 2 == 0 && rows_of(w2, gate_and_up / 2) == hidden);
    rows_of(qkv, hidden), require_bias(qkv_bias, qkv.codes);
    require_shape(residual, std::array{x.size(0), hidden});
    for (const Tensor* norm : {&mlp_norm, &qkv_norm})
      require(norm->dtype().is_float()), require_shape(*norm, std::array{hidden});
  }

  // Without the results' views. Nothing where an operand would have to be converted or copied.
  std::optional<chain::Params> as_chain(Call& call) const {
    if (call.architecture() != 90 || options.backend == Backend::kCutlass || options.batch_invariant ||
        x.numel() == 0 || x.size(0) > chain::kTokens || x.element() == Element::kFloat32)
      return std::nullopt;
    bool fits = true;
    const auto values = [&](const Tensor& tensor) {
      const View view = *tensor.view();
      fits &= view.element == x.element() && view.has_aligned_rows(2);
      return view;
    };
    const auto product = [&](const Weight& w, const View& norm_weight = {}, const View& added = {}) {
      const int n = dimension(w.codes.size(0), "N"), k = dimension(w.codes.size(1), "K");
      const View codes = *w.codes.view(), scales = *w.scales.view();
      fits &= codes.has_aligned_rows(1) && codes.row_stride >= k && scales.element == Element::kFloat32;
      return chain::Product{codes, scales, n, k, /*is_gated=*/&w == &w13, norm_weight, added};
    };
    const chain::Params params{.tokens = int(x.size(0)),
                               .products = {product(output), product(w13, values(mlp_norm), values(residual)),
                                            product(w2), product(qkv, values(qkv_norm))},
                               .norm_eps = norm_eps,
                               .x = values(x),
                               .bias = qkv_bias ? values(*qkv_bias) : View{}};
    return fits ? std::optional(params) : std::nullopt;
  }

  std::array<Tensor, 2> run_chain(Call& call, chain::Params params, const chain::Plan& plan) const {
    Tensor out = call.empty(with_last(x.sizes(), qkv.codes.size(0)), x.element());
    Tensor total = call.empty(residual.sizes(), x.element());
    params.out = call.view(out);
    params.total = params.products[chain::kSteps - 1].residual = call.view(total);
    chain::launch_chain(params, plan, call.temporary(1, plan.bytes, Element::kE4M3).data, call.stream());
    return {std::move(out), std::move(total)};
  }

  // Each op has a Call of its own, and each tensor is freed once it is read, as between separate ops.
  std::array<Tensor, 2> run_apart(int device) const {
    const auto run = [&](auto op, const auto&... arguments) {
      Call call(device);
      return op(call, arguments...);
    };
    const std::optional<Tensor> none;
    const auto normalize = [&](const Tensor& input, const Tensor& weight, std::optional<Tensor> added) {
      return run(rms_norm_quantize, input, weight, added, norm_eps, block.columns, "fp32", "tma",
                 kDefaultEps);
    };
    const auto multiply = [&](Tensor a, Tensor a_scales, const Weight& w, const std::optional<Tensor>& bias) {
      return run(gemm, a, a_scales, w.codes, w.scales, bias, block, x.dtype(), options);
    };
    const auto activate = [&](Tensor a, Tensor a_scales) {
      return run(gemm_silu_mul_quantize, a, a_scales, w13.codes, w13.scales, none, block, x.dtype(), "fp32",
                 "tma", "silu", std::nullopt, 1.0, 0.0, options);
    };
    std::optional<Tensor> y = run(linear, x, output.codes, output.scales, none, block, "fp32", none, options);
    auto [a, a_scales, sum] = normalize(residual, mlp_norm, std::move(y));
    auto [h, h_scales] = activate(std::move(a), std::move(a_scales));
    y = multiply(std::move(h), std::move(h_scales), w2, none);
    auto [b, b_scales, total] = normalize(sum, qkv_norm, std::move(y));
    return {multiply(std::move(b), std::move(b_scales), qkv, qkv_bias), std::move(total)};
  }
};

std::array<Tensor, 2> _layer_chain(Call& call, const Tensor& x, const Tensor& residual, const Tensor& output,
                                   const Tensor& output_scales, const Tensor& mlp_norm, const Tensor& w13,
                                   const Tensor& w13_scales, const Tensor& w2, const Tensor& w2_scales,
                                   const Tensor& qkv_norm, const Tensor& qkv, const Tensor& qkv_scales,
                                   const std::optional<Tensor>& qkv_bias, double norm_eps, Options options) {
  const Layer layer{x,
                    residual,
                    {output, output_scales},
                    {w13, w13_scales},
                    {w2, w2_scales},
                    {qkv, qkv_scales},
                    mlp_norm,
                    qkv_norm,
                    qkv_bias,
                    parse_epsilon(norm_eps),
                    options};
  layer.check();
  if (const std::optional<chain::Params> params = layer.as_chain(call)) {
    const chain::Plan plan = chain::plan_chain(*params, call.sms(options));
    if (plan.bytes > 0) return layer.run_chain(call, *params, plan);
  }
  return layer.run_apart(call.device());
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fp8blk, CUDA, library) { FP8BLK_IMPLEMENT(library, _layer_chain); }

}  // namespace fp8blk::ops
