"""The backward pass of a mixture of experts.

The forward pass is the op that serves, which keeps nothing. So gate and up are computed again, from the
tokens' codes. With `g` a slot's row of the result's gradient and `c` the factor on the slot's output:

    h = x @ w13.T                    a = activation(h)
    a_grad = c * (g @ w2)            w2_grad = g.T @ (c * a)       c_grad = sum((g @ w2) * a)
    h_grad = activation'(h) * a_grad
    x_grad = h_grad @ w13            w13_grad = h_grad.T @ x
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._activation import Activation
from .._backends.composed import take_rows
from .._backends.reference.activation_gradient import activation_gradient
from .._backends.reference.fused_quantizers import activate
from .._backends.reference.routing import local_ids
from .._scales import unpacked_format
from .transposed import Transposed

_ops = torch.ops.fp8blk


class Settings(NamedTuple):
    """The keywords of a call of the op `moe` that are not tensors."""

    block_size: Sequence[int]
    activation: Activation
    factor: float
    weight_on_input: bool
    combine: bool
    scale_format: str
    options: int


def settings_of(keywords: dict[str, Any]) -> Settings:
    return Settings(
        tuple(keywords.get("block_size", (128, 128))),
        Activation(
            keywords.get("activation", "silu"),
            keywords.get("swiglu_limit"),
            keywords.get("swiglu_alpha", 1.0),
            keywords.get("swiglu_beta", 0.0),
        ),
        keywords.get("routed_scaling_factor", 1.0),
        keywords.get("apply_router_weight_on_input", False),
        keywords.get("combine", True),
        unpacked_format(keywords.get("scale_format", "fp32")),
        keywords.get("options", -1),
    )


class Slots(NamedTuple):
    """The slots as rows, sorted by expert. Those without an expert come after the last offset.

    Attributes:
        order, tokens, experts: each row's slot, token and expert.
        offsets: each expert's end row.
        places: `[T, top_k]`, each slot's row, or -1 if it has no expert.
    """

    order: Tensor
    tokens: Tensor
    experts: Tensor
    offsets: Tensor
    places: Tensor


def sort_slots(topk_ids: Tensor, expert_map: Tensor | None, count: int) -> Slots:
    """Stable, because the order of an expert's rows decides the bits of its weights' gradients."""
    ids, device = local_ids(topk_ids, expert_map), topk_ids.device
    is_live = (ids >= 0) & (ids < count)
    keys = torch.where(is_live, ids, count).to(torch.int16 if count < 2**15 else torch.int32)  # fewer passes
    experts, order = keys.flatten().sort(stable=True)
    each_expert = torch.arange(count, device=device, dtype=keys.dtype)
    offsets = torch.searchsorted(experts, each_expert, right=True, out_int32=True)
    rows = torch.arange(order.shape[0], device=device, dtype=torch.int32)
    places = torch.where(is_live, rows.scatter(0, order, rows).view(ids.shape), -1).contiguous()
    return Slots(order, order // max(ids.shape[1], 1), experts, offsets, places)


class Gradients(NamedTuple):
    """In fp32, except that of x. The weights' are still to be multiplied: each is its operands by columns."""

    x: Tensor | None
    topk_weights: Tensor
    w13_bias: Tensor | None
    w2_bias: Tensor | None
    h_columns: Sequence[Tensor]
    out_columns: Sequence[Tensor]
    a_columns: Sequence[Tensor]


def _of_each_row(per_expert: Tensor, slots: Slots) -> Tensor:
    return F.pad(per_expert.float(), (0, 0, 0, 1))[slots.experts.int()]


def _sum_by_expert(rows: Tensor, slots: Slots) -> Tensor:
    return torch.segment_reduce(rows, "sum", offsets=F.pad(slots.offsets, (1, 0)), unsafe=True)


def _takes_usual_groups(weight: Transposed | None) -> bool:
    return weight is None or (weight.block_size[1] == 128 and weight.row_scales is None)


def _quantize_for(
    weight: Transposed | None,
    grad: Tensor,
    index: Tensor | None,
    slots: Slots,
    trains: bool,
    scale_format: str,
) -> Sequence[Tensor]:
    """`grad[index]` in the groups that the weight needs, and by columns if the layer `trains`."""
    if weight is None or _takes_usual_groups(weight):
        return _ops._quantize_both.default(grad, index, slots.offsets, True, trains, scale_format)
    grad = grad if index is None else grad[index]
    if weight.row_scales is not None:
        grad = grad * _of_each_row(weight.row_scales, slots)
    return _ops.quantize.default(grad, weight.block_size[1], scale_format=scale_format)


def backward(
    grad: Tensor,
    x: Sequence[Tensor],
    w13: Sequence[Tensor],
    w13_transposed: Transposed | None,
    w2_transposed: Transposed,
    slots: Slots,
    topk_weights: Tensor,
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
    settings: Settings,
    trains: bool,
) -> Gradients:
    """`x` and `w13` are codes and scales. Without `w13_transposed`, x gets no gradient."""
    activation, scale_format = settings.activation, settings.scale_format

    def multiply(rows: Sequence[Tensor], weight: Sequence[Any], block_size: Sequence[int]) -> Tensor:
        return _ops.grouped_gemm.default(
            *rows[:2],
            *weight[:2],
            slots.offsets,
            block_size=block_size,
            out_dtype=grad.dtype,
            options=settings.options,
        )

    weights = topk_weights.flatten()[slots.order].float()
    factors = (torch.ones_like(weights) if settings.weight_on_input else weights) * settings.factor
    grad, index = (grad, slots.tokens) if settings.combine else (grad.flatten(0, 1), slots.order)
    out_grad = _quantize_for(w2_transposed, grad, index, slots, trains, scale_format)
    a_grad = multiply(out_grad, w2_transposed, w2_transposed.block_size)
    product = multiply([take_rows(x[0], slots.tokens), x[1].T[:, slots.tokens].T], w13, settings.block_size)

    w13_bias_grad = w2_bias_grad = None
    if (
        activation.name == "silu"
        and grad.dtype != torch.float32
        and a_grad.shape[1] % 128 == 0
        and w13_bias is None
        and not settings.weight_on_input
        and _takes_usual_groups(w13_transposed)
    ):
        fused = _ops._swiglu_gradient.default(
            product, a_grad, factors, slots.offsets, *activation[1:], trains, scale_format
        )
        product_grad, a_columns, weights_grad = fused[:4], fused[4:6], fused[6].sum(0) * settings.factor
    else:
        h = product * weights[:, None] if settings.weight_on_input else product.float()
        if w13_bias is not None:
            h = h + _of_each_row(w13_bias, slots)
        a = activate(h, activation)
        h_grad = activation_gradient(h, a_grad * factors[:, None], activation)
        if w13_bias is not None:
            w13_bias_grad = _sum_by_expert(h_grad, slots)
        if settings.weight_on_input:
            weights_grad, h_grad = (h_grad * product).sum(1), h_grad * weights[:, None]
        else:
            weights_grad = (a_grad * a).sum(1) * settings.factor
        product_grad = _quantize_for(w13_transposed, h_grad, None, slots, trains, scale_format)
        a_columns = (
            _quantize_for(None, a * factors[:, None], None, slots, True, scale_format)[2:] if trains else ()
        )

    if w2_bias is not None:
        rows = grad[index].float()
        w2_bias_grad = _sum_by_expert(rows * factors[:, None], slots)
        if not settings.weight_on_input:
            weights_grad = weights_grad + (rows * _of_each_row(w2_bias, slots)).sum(1) * settings.factor
    x_grad = None
    if w13_transposed is not None:
        by_slot = multiply(product_grad, w13_transposed, w13_transposed.block_size)
        x_grad = _ops._sum_slots.default(by_slot, slots.places)
    weights_grad = torch.where(slots.places >= 0, weights_grad[slots.places], 0)
    return Gradients(
        x_grad, weights_grad, w13_bias_grad, w2_bias_grad, product_grad[2:], out_grad[2:], a_columns
    )
