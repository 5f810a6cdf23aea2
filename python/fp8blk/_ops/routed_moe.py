"""A mixture of experts together with its router."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._backends import composed
from .._backends.interface import Kind
from . import expectations as expect
from .activation import DEFAULT_ALPHA, DEFAULT_BETA, activation_keywords
from .gemm import product_keywords
from .moe import DEFAULT_FACTOR, EXPERT_KEYWORDS, EXPERT_WEIGHTS, check_experts, expert_keywords
from .no_gradient import refuse_gradient
from .registry import define
from .route import ROUTE_KEYWORDS, check_choice_of_experts, route_keywords


def check_routed_moe(
    x: Tensor,
    router: Tensor,
    w13: Tensor,
    top_k: int,
    router_bias: Tensor | None,
    expert_map: Tensor | None,
    scoring: str,
    bias: Tensor | None,
    groups: int | None,
    top_groups: int | None,
    is_padding: Tensor | None,
    **experts: Any,
) -> None:
    check_experts(x, w13, expert_map=expert_map, **experts)
    expect.floats("router", router)
    expect.dims("router", router, "[E, H]")
    count = router.shape[0]
    expect.shape("router", router, (count, x.shape[1]), "pass the weight as nn.Linear holds it", x=x.shape)
    if router_bias is not None:
        expect.floats("router_bias", router_bias)
        remedy = "pass one value for each row of router"
        expect.shape("router_bias", router_bias, (count,), remedy, router=router.shape)
    if expert_map is None:
        remedy = "pass a row for each expert, or an expert_map"
        expect.shape("router", router, (w13.shape[0], x.shape[1]), remedy, w13=w13.shape)
    else:
        remedy = "pass one entry for each row of router"
        expect.shape("expert_map", expert_map, (count,), remedy, router=router.shape)
    check_choice_of_experts(x.shape[0], count, top_k, scoring, bias, groups, top_groups, is_padding)


def fake_routed_moe(x: Tensor, **_: object) -> Tensor:
    return x.new_empty(x.shape)


_routed_moe = define(
    f"routed_moe(Tensor x, Tensor router, {EXPERT_WEIGHTS}, int top_k, *, Tensor? router_bias=None,"
    f" bool fp32_logits=False, {ROUTE_KEYWORDS}, {EXPERT_KEYWORDS}, int options=-1)"
    " -> Tensor",
    Kind.COMPOSITE,
    check_routed_moe,
    fake_routed_moe,
    composed.routed_moe,
)


def routed_moe(
    x: Tensor,
    router: Tensor,
    w13: Tensor,
    w13_scales: Tensor,
    w2: Tensor,
    w2_scales: Tensor,
    top_k: int,
    *,
    router_bias: Tensor | None = None,
    fp32_logits: bool = False,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    is_padding: Tensor | None = None,
    block_size: Sequence[int] = (128, 128),
    activation: str = "silu",
    routed_scaling_factor: float = DEFAULT_FACTOR,
    apply_router_weight_on_input: bool = False,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    swiglu_limit: float | None = None,
    swiglu_alpha: float = DEFAULT_ALPHA,
    swiglu_beta: float = DEFAULT_BETA,
    scale_format: str = "fp32",
    expert_map: Tensor | None = None,
) -> Tensor:
    """`route` on the logits `x @ router.T + router_bias`, and then `moe`, in fewer launches.

    The other arguments are those of `route` and `moe`.

    Args:
        router: `[E, H]`, not quantized.
        router_bias: `[E]`. It is part of the logits, unlike `bias`.
        fp32_logits: leave the logits in fp32. Otherwise they are rounded to x's dtype, as by `nn.Linear`.

    Returns:
        `[T, H]` in x's dtype.
    """
    keywords = (
        product_keywords(block_size)
        | route_keywords(scoring, renormalize, bias, groups, top_groups, is_padding)
        | activation_keywords(activation, swiglu_limit, swiglu_alpha, swiglu_beta)
        | expert_keywords(
            routed_scaling_factor, apply_router_weight_on_input, w13_bias, w2_bias, scale_format, expert_map
        )
    )
    if router_bias is not None:
        keywords["router_bias"] = router_bias
    if fp32_logits:
        keywords["fp32_logits"] = True
    out: Tensor = _routed_moe(x, router, w13, w13_scales, w2, w2_scales, top_k, **keywords)
    return refuse_gradient(
        "routed_moe", out, x, router, router_bias, bias, w13, w13_scales, w2, w2_scales, w13_bias, w2_bias
    )
