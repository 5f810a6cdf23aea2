"""A mixture of experts whose six products are in FP8."""

from typing import Any

import torch
from torch import Tensor

from .. import _scales
from .._config import state
from .._gradients import experts
from .._gradients.frozen import is_needed
from .._gradients.transposed import Transposed, quantize_both, quantize_plain, quantize_transposed
from .._ops import expectations as expect
from .._ops.activation import DEFAULT_ALPHA, DEFAULT_BETA, activation_keywords
from .._ops.moe import DEFAULT_FACTOR, expert_keywords
from .._ops.no_gradient import refuse_second_derivative
from .._scales import unpacked_format
from . import _arguments

_ops = torch.ops.fp8blk


def _check(x: Tensor, w13: Tensor, w2: Tensor, scale_format: str) -> None:
    """`fp8blk.moe` checks the rest."""
    expect.floats("x", x)
    _arguments.master_weight("w13", w13, "[E, 2I, H]")
    _arguments.master_weight("w2", w2, "[E, H, I]")
    expect.choice("scale_format", scale_format, _scales.FORMATS)


class _Experts(torch.autograd.Function):
    """Attaches gradients to `out`. The last six tensors are w13's codes and scales, and both transposes'."""

    @staticmethod
    def forward(
        ctx: Any,
        out: Tensor,
        x: Tensor,
        topk_weights: Tensor,
        w13_bias: Tensor | None,
        w2_bias: Tensor | None,
        w13: Tensor,
        w2: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        settings: experts.Settings,
        codes13: Tensor | None,
        scales13: Tensor | None,
        transposed13: Tensor | None,
        transposed_scales13: Tensor | None,
        transposed2: Tensor | None,
        transposed_scales2: Tensor | None,
    ) -> Tensor:
        slots, scale_format = experts.sort_slots(topk_ids, expert_map, w13.shape[0]), settings.scale_format
        tokens = _ops.quantize.default(x, scale_format=scale_format, scale_layout="row")
        columns = (None, None)
        if ctx.needs_input_grad[5]:
            both = _ops._quantize_both.default(x, slots.tokens, slots.offsets, False, True, scale_format)
            columns = both[2:]
        kept = (codes13, scales13, transposed13, transposed_scales13, transposed2, transposed_scales2)
        weights = (w13, w2) if codes13 is None else kept
        ctx.save_for_backward(*tokens, *columns, *slots, topk_weights, w13_bias, w2_bias, *weights)
        ctx.settings, ctx.dtypes = settings, (w13.dtype, w2.dtype)
        return out.detach()  # an input returned as it is could not be written in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("training.moe")
        saved, settings = ctx.saved_tensors, ctx.settings
        tokens, x_columns, slots = saved[:2], saved[2:4], experts.Slots(*saved[4:9])
        topk_weights, w13_bias, w2_bias, *weights = saved[9:]
        if len(weights) == 2:
            w13 = quantize_both(weights[0], settings.scale_format)
            w2_transposed = quantize_transposed(weights[1], settings.scale_format)
        else:
            w13, w2_transposed = weights[:4], Transposed(*weights[4:])
        trains_w13, trains_w2 = ctx.needs_input_grad[5:7]
        gradients = experts.backward(
            grad,
            tokens,
            w13,
            Transposed(*w13[2:]) if ctx.needs_input_grad[1] else None,
            w2_transposed,
            slots,
            topk_weights,
            w13_bias,
            w2_bias,
            settings,
            trains=trains_w13 or trains_w2,
        )

        def multiply(dtype: torch.dtype, *operands: Tensor) -> Tensor:
            return _ops._weight_gradient.default(
                *operands, slots.offsets, out_dtype=dtype, options=settings.options
            )

        w13_grad = multiply(ctx.dtypes[0], *gradients.h_columns, *x_columns) if trains_w13 else None
        w2_grad = multiply(ctx.dtypes[1], *gradients.out_columns, *gradients.a_columns) if trains_w2 else None
        return None, *gradients[:4], w13_grad, w2_grad, *[None] * 9


def moe(
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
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
    keep_weight_codes: bool = True,
) -> Tensor:
    """`fp8blk.moe` on unquantized weights, with gradients for x, both weights, both biases and the routing.

    The result is that of `fp8blk.moe` on the weights that `quantize_weight` gives. x is saved as codes, and
    no other activation is saved. An expert without tokens gets a gradient of zeros.

    Args:
        x: `[T, H]`, bf16, fp16 or fp32. Under autocast it is cast first.
        w13, w2: `[E, 2I, H]`, gate first, and `[E, H, I]`, in any of those dtypes.
        scale_format, keep_weight_codes: as for `training.linear`. The rest is as for `fp8blk.moe`.
    """
    _arguments.check("moe", _check, x=x, w13=w13, w2=w2, scale_format=scale_format)
    x, scale_format = _arguments.autocast(x), unpacked_format(scale_format)
    needs_gradients = is_needed(x, w13, w2, topk_weights, w13_bias, w2_bias)
    keywords = (
        activation_keywords(activation, swiglu_limit, swiglu_alpha, swiglu_beta)
        | expert_keywords(
            routed_scaling_factor, apply_router_weight_on_input, w13_bias, w2_bias, scale_format, expert_map
        )
        | {"combine": combine, "options": state.options}
    )
    with torch.no_grad():
        if needs_gradients and keep_weight_codes:
            up, down = (quantize_both(w, scale_format) for w in (w13, w2))
            kept = (*up, *down[2:])
        else:
            up, down = (quantize_plain(w, scale_format) for w in (w13, w2))
            kept = (None,) * 6
        out: Tensor = _ops.moe.default(x, *up[:2], *down[:2], topk_ids, topk_weights, **keywords)
    if not needs_gradients:
        return out
    settings = experts.settings_of(keywords)
    return _Experts.apply(
        out, x, topk_weights, w13_bias, w2_bias, w13, w2, topk_ids, expert_map, settings, *kept
    )
