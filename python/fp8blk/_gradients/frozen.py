"""Gradients through quantized weights. They are attached to a result that the op has already given."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._formats import activation_group
from .._ops.no_gradient import refuse_gradient_of, refuse_second_derivative, refuse_tangents
from .._scales import unpacked_format
from . import experts
from .transposed import transpose

_ops = torch.ops.fp8blk


def is_needed(*inputs: Tensor | None) -> bool:
    if forward_ad._current_level >= 0:
        refuse_tangents(inputs)
    if torch.is_grad_enabled():
        for source in inputs:
            if source is not None and source.requires_grad:
                return True
    return False


def bias_gradient(grad: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`grad` has a row for each token."""
    return grad.sum(0, dtype=torch.float32).to(dtype).reshape(shape)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        out: Tensor,
        x: Tensor,
        bias: Tensor | None,
        w: Tensor,
        w_scales: Tensor,
        block_size: Sequence[int],
        scale_format: str,
        options: int,
    ) -> Tensor:
        ctx.save_for_backward(w, w_scales)
        ctx.block_size, ctx.scale_format, ctx.options = block_size, scale_format, options
        ctx.bias = None if bias is None else (bias.shape, bias.dtype)
        return out.detach()  # an input returned as it is could not be written in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("linear")
        w, w_scales = ctx.saved_tensors
        x_grad = bias_grad = None
        if ctx.needs_input_grad[1]:
            codes, scales, block_size, row_scales = transpose(w, w_scales, ctx.block_size)
            x_grad = _ops.linear.default(
                grad if row_scales is None else grad * row_scales,
                codes,
                scales,
                block_size=block_size,
                scale_format=ctx.scale_format,
                options=ctx.options,
            ).to(grad.dtype)
        if ctx.needs_input_grad[2]:
            bias_grad = bias_gradient(grad if w.dim() == 3 else grad[None].flatten(0, -2), *ctx.bias)
        return None, x_grad, bias_grad, None, None, None, None, None


def linear(
    out: Tensor, x: Tensor, w: Tensor, w_scales: Tensor, bias: Tensor | None, keywords: dict[str, Any]
) -> Tensor:
    """`out`, with gradients. `keywords` are those that the op was called with."""
    out = _Linear.apply(
        out.detach(),
        x,
        bias,
        w,
        w_scales,
        tuple(keywords.get("block_size", (128, 128))),
        unpacked_format(keywords.get("scale_format", "fp32")),
        keywords.get("options", -1),
    )
    return refuse_gradient_of("linear", out, w=w, w_scales=w_scales, input_scale=keywords.get("input_scale"))


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        out: Tensor,
        x: Tensor,
        topk_weights: Tensor,
        w13_bias: Tensor | None,
        w2_bias: Tensor | None,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        w13: Tensor,
        w13_scales: Tensor,
        w2: Tensor,
        w2_scales: Tensor,
        settings: experts.Settings,
    ) -> Tensor:
        group = activation_group(w13, settings.block_size)
        tokens = _ops.quantize.default(x, group, scale_format=settings.scale_format, scale_layout="row")
        ctx.save_for_backward(
            *tokens, w13, w13_scales, w2, w2_scales, topk_ids, expert_map, topk_weights, w13_bias, w2_bias
        )
        ctx.settings = settings
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("moe")
        x, x_scales, w13, w13_scales, w2, w2_scales, topk_ids, expert_map, *floats = ctx.saved_tensors
        block_size = ctx.settings.block_size
        gradients = experts.backward(
            grad,
            (x, x_scales),
            (w13, w13_scales),
            transpose(w13, w13_scales, block_size) if ctx.needs_input_grad[1] else None,
            transpose(w2, w2_scales, block_size),
            experts.sort_slots(topk_ids, expert_map, w13.shape[0]),
            floats[0],
            floats[1],
            floats[2],
            ctx.settings,
            trains=False,
        )
        return None, *gradients[:4], None, None, None, None, None, None, None


def moe(
    out: Tensor,
    x: Tensor,
    w13: Tensor,
    w13_scales: Tensor,
    w2: Tensor,
    w2_scales: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    keywords: dict[str, Any],
) -> Tensor:
    """`out`, with gradients. `keywords` are those that the op was called with."""
    out = _Experts.apply(
        out.detach(),
        x,
        topk_weights,
        keywords.get("w13_bias"),
        keywords.get("w2_bias"),
        topk_ids,
        keywords.get("expert_map"),
        w13,
        w13_scales,
        w2,
        w2_scales,
        experts.settings_of(keywords),
    )
    return refuse_gradient_of("moe", out, w13=w13, w13_scales=w13_scales, w2=w2, w2_scales=w2_scales)
