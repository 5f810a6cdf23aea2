"""Choosing each token's experts."""

from typing import Any

import torch
from torch import Tensor

from .._backends.interface import Kind
from .._backends.reference import routing
from . import expectations as expect
from .expectations import Refusal, show
from .no_gradient import refuse_gradient
from .registry import define

SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")
ROUTE_KEYWORDS = (
    'str scoring="softmax", bool renormalize=True, Tensor? bias=None, int? groups=None, int? top_groups=None,'
    " Tensor? is_padding=None"
)


def route_keywords(
    scoring: str,
    renormalize: bool,
    bias: Tensor | None,
    groups: int | None,
    top_groups: int | None,
    is_padding: Tensor | None,
) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    if scoring != "softmax":
        keywords["scoring"] = scoring
    if not renormalize:
        keywords["renormalize"] = False
    if bias is not None:
        keywords["bias"] = bias
    if groups is not None:
        keywords["groups"] = groups
    if top_groups is not None:
        keywords["top_groups"] = top_groups
    if is_padding is not None:
        keywords["is_padding"] = is_padding
    return keywords


def check_choice_of_experts(
    tokens: int,
    experts: int,
    top_k: int,
    scoring: str,
    bias: Tensor | None,
    groups: int | None,
    top_groups: int | None,
    is_padding: Tensor | None,
) -> None:
    if is_padding is not None:
        expect.dtype("is_padding", is_padding, (torch.bool,), "convert it with .bool()")
        expect.shape("is_padding", is_padding, (tokens,), "pass one value for each token", T=tokens)
    expect.choice("scoring", scoring, SCORINGS)
    if bias is not None:
        expect.floats("bias", bias)
        expect.shape("bias", bias, (experts,), "pass one value for each expert", E=experts)
    eligible = experts
    if groups is not None:
        if groups < 1 or experts % groups != 0:
            raise Refusal(
                f"groups is {groups}, expected a divisor of the {show(experts)} experts; "
                "pass the number of groups, not their size"
            )
        if top_groups is None or not 1 <= top_groups <= groups:
            raise Refusal(
                f"top_groups is {top_groups}, expected 1 to {groups} with groups {groups}; "
                "pass how many groups a token may use"
            )
        eligible = experts // groups * top_groups
    elif top_groups is not None:
        raise Refusal(f"top_groups is {top_groups}, expected None without groups; pass both or neither")
    if not 0 <= top_k <= eligible:
        raise Refusal(
            f"top_k is {top_k}, expected 0 to {show(eligible)}, the experts that a token can choose from; "
            "pass a smaller one"
        )


def check_route(logits: Tensor, renormalize: bool, **choice: Any) -> None:
    expect.floats("logits", logits)
    expect.dims("logits", logits, "[T, E]")
    check_choice_of_experts(logits.shape[0], logits.shape[1], **choice)


def fake_route(logits: Tensor, top_k: int, **_: object) -> tuple[Tensor, Tensor]:
    shape = (logits.shape[0], top_k)
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


_ROUTE = f"route(Tensor logits, int top_k, *, {ROUTE_KEYWORDS}) -> (Tensor, Tensor)"
_route = define(_ROUTE, Kind.CONVERSION, check_route, fake_route, routing.route)


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    is_padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Choose the `top_k` experts with the highest scores for each token, and weight them by those scores.

    Args:
        logits: `[T, E]`, bf16, fp16 or fp32.
        scoring: "softmax" over all experts, "sigmoid", or "sqrtsoftplus", which is `sqrt(softplus(logit))`.
        renormalize: divide a token's weights by their sum.
        bias: `[E]`, added to the scores for the choice, but not for the weights.
        groups, top_groups: cut the experts into `groups` equal runs, and choose only from a token's best
            `top_groups`. A group counts by its best score, or with a `bias` by the sum of its best two.
        is_padding: bool `[T]`. These tokens get ids of -1, which `moe` skips, and weights of zero.

    Returns:
        int32 ids and fp32 weights, both `[T, top_k]`. The best comes first, a tie goes to the lower id, and
        NaN counts as the highest score.
    """
    keywords = route_keywords(scoring, renormalize, bias, groups, top_groups, is_padding)
    results: tuple[Tensor, Tensor] = _route(logits, top_k, **keywords)
    return refuse_gradient("route", results, logits, bias)
