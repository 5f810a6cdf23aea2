"""A whole mixture of experts in one op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _scales
from .._activation import inputs_of
from .._backends import composed
from .._backends.interface import Kind
from .._backends.reference import capturable
from .._gradients import frozen
from . import expectations as expect
from .activation import DEFAULT_ALPHA, DEFAULT_BETA, SWIGLU_KEYWORDS, activation_keywords, check_activation
from .gemm import check_operand_weight, product_keywords
from .into import fake_nothing
from .no_gradient import refuse_gradient
from .registry import Default, define

EXPERT_WEIGHTS = "Tensor w13, Tensor w13_scales, Tensor w2, Tensor w2_scales"
EXPERT_KEYWORDS = (
    'int[] block_size=[128, 128], str activation="silu", float routed_scaling_factor=1.0,'
    " bool apply_router_weight_on_input=False, Tensor? w13_bias=None, Tensor? w2_bias=None,"
    f' {SWIGLU_KEYWORDS}, str scale_format="fp32", Tensor? expert_map=None'
)
DEFAULT_FACTOR = Default(1.0)


def expert_keywords(
    routed_scaling_factor: float,
    apply_router_weight_on_input: bool,
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
    scale_format: str,
    expert_map: Tensor | None,
) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    if type(routed_scaling_factor) is not Default:
        keywords["routed_scaling_factor"] = routed_scaling_factor
    if apply_router_weight_on_input:
        keywords["apply_router_weight_on_input"] = True
    if w13_bias is not None:
        keywords["w13_bias"] = w13_bias
    if w2_bias is not None:
        keywords["w2_bias"] = w2_bias
    if scale_format != "fp32":
        keywords["scale_format"] = scale_format
    if expert_map is not None:
        keywords["expert_map"] = expert_map
    return keywords


def check_experts(
    x: Tensor,
    w13: Tensor,
    w13_scales: Tensor,
    w2: Tensor,
    w2_scales: Tensor,
    block_size: Sequence[int],
    activation: str,
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
    swiglu_limit: float | None,
    swiglu_alpha: float,
    swiglu_beta: float,
    scale_format: str,
    expert_map: Tensor | None,
    **_: object,
) -> None:
    expect.floats("x", x)
    expect.dims("x", x, "[T, H]")
    check_activation(activation, swiglu_limit, swiglu_alpha, swiglu_beta)
    check_operand_weight("x", x, "w13", w13, w13_scales, "[E, 2I, H]", block_size)
    (experts, rows), hidden = w13.shape[:2], x.shape[1]
    if rows % inputs_of(activation) != 0:
        raise expect.bad_shape("w13", w13, "an even number of rows", "stack gate on top of up")
    expect.same_format("w2", w2, "w13", w13)
    inner = rows // inputs_of(activation)
    expect.weight_shape("w2", w2, (experts, hidden, inner), "pass it as [E, H, I]", w13=w13.shape)
    expect.weight_scales("w2_scales", w2_scales, "w2", w2, block_size)
    for name, w, bias in (("w13", w13, w13_bias), ("w2", w2, w2_bias)):
        if bias is not None:
            expect.floats(f"{name}_bias", bias)
            remedy = f"pass one value for each row of {name}"
            expect.shape(f"{name}_bias", bias, w.shape[:2], remedy, **{name: w.shape})
    expect.choice("scale_format", scale_format, _scales.FORMATS)
    if expert_map is not None:
        expect.dtype("expert_map", expert_map, (torch.int32,), "convert it with .int()")
        expect.dims("expert_map", expert_map, "[all experts]")


def check_moe(x: Tensor, topk_ids: Tensor, topk_weights: Tensor, **experts: Any) -> None:
    check_experts(x, **experts)
    expect.dtype("topk_ids", topk_ids, (torch.int32, torch.int64), "convert it with .int()")
    expect.dims("topk_ids", topk_ids, "[T, top_k]")
    expected = (x.shape[0], topk_ids.shape[1])
    expect.shape("topk_ids", topk_ids, expected, "pass one row for each token", x=x.shape)
    expect.floats("topk_weights", topk_weights)
    expect.shape("topk_weights", topk_weights, expected, "pass one for each id", topk_ids=topk_ids.shape)


def fake_moe(x: Tensor, topk_ids: Tensor, combine: bool, **_: object) -> Tensor:
    return x.new_empty(x.shape if combine else (*topk_ids.shape, x.shape[1]))


def check_moe_into(out: Tensor, x: Tensor, topk_ids: Tensor, combine: bool, **rest: Any) -> None:
    check_moe(x, topk_ids, **rest)
    expect.dtype("out", out, (x.dtype,), "allocate it with x's dtype")
    expected = x.shape if combine else (*topk_ids.shape, x.shape[1])
    expect.shape("out", out, expected, "allocate it with the result's shape", x=x.shape, combine=combine)


_ARGUMENTS = (
    f"Tensor x, {EXPERT_WEIGHTS}, Tensor topk_ids, Tensor topk_weights, *, {EXPERT_KEYWORDS},"
    " bool combine=True, int options=-1"
)
_moe = define(f"moe({_ARGUMENTS}) -> Tensor", Kind.PRODUCT, check_moe, fake_moe, capturable.moe)
_MOE_INTO = f"_moe_into(Tensor(a!) out, {_ARGUMENTS}) -> ()"
_moe_into = define(_MOE_INTO, Kind.COMPOSITE, check_moe_into, fake_nothing, composed.moe_into)


def moe(
    x: Tensor,
    w13: Tensor,
    w13_scales: Tensor,
    w2: Tensor,
    w2_scales: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    block_size: Sequence[int] = (128, 128),
    activation: str = "silu",
    routed_scaling_factor: float = DEFAULT_FACTOR,
    apply_router_weight_on_input: bool = False,
    combine: bool = True,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    swiglu_limit: float | None = None,
    swiglu_alpha: float = DEFAULT_ALPHA,
    swiglu_beta: float = DEFAULT_BETA,
    scale_format: str = "fp32",
    expert_map: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Run each token through its experts' MLPs and sum their weighted outputs in slot order.

    Args:
        x: `[T, H]`, bf16, fp16 or fp32.
        w13, w13_scales: the gate and up projections `[E, 2I, H]`, gate first. For "relu2", `[E, I, H]`.
        w2, w2_scales: the down projections `[E, H, I]`.
        topk_ids: int32 or int64 `[T, top_k]`. A slot whose id is outside `[0, E)` contributes zero.
        topk_weights: `[T, top_k]`, bf16, fp16 or fp32.
        block_size: of both weights. The native kernels need a bk of 32, 64 or 128.
        activation: "silu", "gelu" or "gelu_tanh" of gate, times up; or "relu2", which is `relu(up) ** 2`.
        routed_scaling_factor: multiplies every output.
        apply_router_weight_on_input: weight each slot's input and not its output.
        combine: if False, return each slot's weighted output and not their sum.
        w13_bias, w2_bias: `[E, 2I]` and `[E, H]`. The second is added before the routing weight.
        swiglu_limit, swiglu_alpha, swiglu_beta: with `g = min(gate, limit)` and `u = clamp(up, -limit,
            limit)`, "silu" gives `g * sigmoid(alpha * g) * (u + beta)`.
        scale_format: of the activations' scales, as for `quantize`. "ue8m0" gives the result of "pow2".
        expert_map: int32, each id's index into `w13` and `w2`, or -1 for an expert that is held elsewhere.
        out: a tensor to write the result into, which may be x. It gets no gradient.

    Returns:
        `[T, H]`, or `[T, top_k, H]` without `combine`, in x's dtype.
    """
    keywords = (
        product_keywords(block_size)
        | activation_keywords(activation, swiglu_limit, swiglu_alpha, swiglu_beta)
        | expert_keywords(
            routed_scaling_factor, apply_router_weight_on_input, w13_bias, w2_bias, scale_format, expert_map
        )
    )
    if not combine:
        keywords["combine"] = False
    if out is None:
        out = _moe(x, w13, w13_scales, w2, w2_scales, topk_ids, topk_weights, **keywords)
        if frozen.is_needed(x, w13, w13_scales, w2, w2_scales, topk_weights, w13_bias, w2_bias):
            return frozen.moe(out, x, w13, w13_scales, w2, w2_scales, topk_ids, topk_weights, keywords)
        return out
    _moe_into(out, x, w13, w13_scales, w2, w2_scales, topk_ids, topk_weights, **keywords)
    return refuse_gradient("moe", out, x, w13, w13_scales, w2, w2_scales, topk_weights, w13_bias, w2_bias)
