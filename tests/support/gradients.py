"""Layers in float64, whose gradients autograd gives, and how far ours are from those."""

import torch
import torch.nn.functional as F

# Rounding to e4m3 is an error of about 2.6%, and independent errors add in squares.
ONE_PRODUCT = 0.045
FROZEN_EXPERTS = 0.06
TRAINED_EXPERTS = 0.09


def normal(*shape, device, scale=1.0, dtype=torch.bfloat16):
    return (torch.randn(shape, device=device) * scale).to(dtype)


def error(got, expected):
    assert got.shape == expected.shape
    return ((got.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-300)).item()


def result_and_gradients(function, inputs, grad):
    leaves = {name: value.detach().requires_grad_() for name, value in inputs.items()}
    out = function(**leaves)
    gradients = torch.autograd.grad(out, list(leaves.values()), grad.to(out.dtype))
    return {"out": out.detach()} | dict(zip(leaves, gradients, strict=True))


def assert_near_float64(function, exact, inputs, grad, tolerance):
    got = result_and_gradients(function, inputs, grad)
    expected = result_and_gradients(exact, {name: value.double() for name, value in inputs.items()}, grad)
    assert all(got[name].dtype == value.dtype for name, value in inputs.items())
    errors = {name: error(got[name], expected[name]) for name in got}
    assert all(value <= tolerance for value in errors.values()), errors
    return got


def exact_activation(h, activation="silu", swiglu_limit=None, swiglu_alpha=1.0, swiglu_beta=0.0):
    if activation == "relu2":
        return h.relu().square()
    gate, up = h.chunk(2, dim=-1)
    if activation != "silu":
        return F.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * up
    if swiglu_limit is not None:
        gate, up = gate.clamp(max=swiglu_limit), up.clamp(-swiglu_limit, swiglu_limit)
    return gate * torch.sigmoid(swiglu_alpha * gate) * (up + swiglu_beta)


def exact_moe(
    x,
    w13,
    w2,
    topk_ids,
    topk_weights,
    w13_bias=None,
    w2_bias=None,
    routed_scaling_factor=1.0,
    apply_router_weight_on_input=False,
    combine=True,
    expert_map=None,
    scale_format=None,
    linear=F.linear,
    **activation,
):
    ids = topk_ids if expert_map is None else torch.where(topk_ids < 0, -1, expert_map[topk_ids])
    out = x.new_zeros(*ids.shape, x.shape[1])
    for e in range(len(w13)):
        tokens, slots = torch.where(ids == e)
        weights = topk_weights[tokens, slots, None]
        rows = x[tokens] * weights if apply_router_weight_on_input else x[tokens]
        h = linear(rows, w13[e], None if w13_bias is None else w13_bias[e])
        y = linear(exact_activation(h, **activation), w2[e], None if w2_bias is None else w2_bias[e])
        out = out.index_put((tokens, slots), y if apply_router_weight_on_input else y * weights)
    return (out.sum(1) if combine else out) * routed_scaling_factor


def _rounded(matrix, block, scale_format):
    """To e4m3 and back, in blocks."""
    (m, n), (rows, columns) = matrix.shape, block
    blocks = F.pad(matrix, (0, -n % columns, 0, -m % rows)).unflatten(1, (-1, columns))
    blocks = blocks.view(-(-m // rows), rows, *blocks.shape[1:])
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-10) / 448
    scales = scales if scale_format == "fp32" else scales.log2().ceil().exp2()
    return ((blocks / scales).to(torch.float8_e4m3fn).double() * scales).flatten(2).flatten(0, 1)[:m, :n]


class _ByRecipe(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, scale_format):
        ctx.x, ctx.weight, ctx.scale_format = x, _rounded(weight, (128, 128), scale_format), scale_format
        return _rounded(x, (1, 128), scale_format) @ ctx.weight.T

    @staticmethod
    def backward(ctx, grad):
        grad_columns, x_columns = (_rounded(each, (128, 1), ctx.scale_format) for each in (grad, ctx.x))
        return _rounded(grad, (1, 128), ctx.scale_format) @ ctx.weight, grad_columns.T @ x_columns, None


def moe_by_recipe(scale_format="fp32", **arguments):
    """`exact_moe` with the recipe's roundings to e4m3, and no others."""

    def linear(x, weight, bias):
        return _ByRecipe.apply(x, weight, scale_format) + (0 if bias is None else bias)

    return exact_moe(**arguments, linear=linear)


# The keywords of `moe` that change its gradients. A tensor is made by `moe_case`.
MOE_CASES = {
    "plain": {},
    "ragged": {"hidden": 136, "inner": 72},
    "clamped": {"swiglu_limit": 3.5, "swiglu_alpha": 1.702, "swiglu_beta": 1.0},
    "biases": {"biases": True, "swiglu_limit": 7.0, "routed_scaling_factor": 2.5},
    "on_input": {"apply_router_weight_on_input": True, "biases": True, "routed_scaling_factor": 0.5},
    "gelu": {"activation": "gelu", "scale_format": "ue8m0"},
    "gelu_tanh": {"activation": "gelu_tanh", "combine": False},
    "relu2": {"activation": "relu2"},
    "apart": {"combine": False, "routed_scaling_factor": 2.5, "mapped": True},
}


def moe_case(device, tokens=150, hidden=128, inner=128, biases=False, mapped=False, **keywords):
    """Float inputs, other arguments and the result's gradient. Expert 1 is empty, and some ids are -1."""
    rows = inner if keywords.get("activation") == "relu2" else 2 * inner
    inputs = {
        "x": normal(tokens, hidden, device=device),
        "w13": normal(4, rows, hidden, device=device, scale=hidden**-0.5),
        "w2": normal(4, hidden, inner, device=device, scale=max(inner, 1) ** -0.5),
        "topk_weights": torch.rand(tokens, 2, device=device),
    }
    if biases:
        inputs["w13_bias"] = normal(4, rows, device=device, scale=0.5)
        inputs["w2_bias"] = normal(4, hidden, device=device, scale=0.5)
    choices = torch.tensor([0, 0, 0, 0, 2, 3, 3, -1], device=device)
    keywords["topk_ids"] = choices[torch.randint(8, (tokens, 2), device=device)]
    if mapped:
        keywords["expert_map"] = torch.tensor([3, 1, -1, 0], dtype=torch.int32, device=device)
    shape = (tokens, hidden) if keywords.get("combine", True) else (tokens, 2, hidden)
    return inputs, keywords, normal(*shape, device=device, scale=1e-3)
