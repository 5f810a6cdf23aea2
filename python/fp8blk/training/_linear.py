"""A linear layer whose three products are in FP8."""

from typing import Any

import torch
from torch import Tensor

from .. import _scales
from .._config import state
from .._gradients.frozen import bias_gradient, is_needed
from .._gradients.transposed import quantize_both, quantize_plain, quantize_transposed
from .._ops import expectations as expect
from .._ops.no_gradient import refuse_second_derivative
from .._scales import unpacked_format
from . import _arguments

_ops = torch.ops.fp8blk


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, scale_format: str) -> None:
    expect.floats("x", x)
    expect.dims("x", x, "[..., K]")
    _arguments.master_weight("weight", weight, "[N, K]")
    remedy = "the product is x @ weight.T, so pass the weight as nn.Linear holds it"
    expect.shape("weight", weight, (weight.shape[0], x.shape[-1]), remedy, x=x.shape)
    if bias is not None:
        expect.floats("bias", bias)
        expect.shape("bias", bias, weight.shape[:1], "pass one value for each row", weight=weight.shape)
    expect.choice("scale_format", scale_format, _scales.FORMATS)


def _as_rows(x: Tensor) -> Tensor:
    return x[None].flatten(0, -2)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scale_format: str,
        keeps_codes: bool,
        options: int,
    ) -> Tensor:
        passes_on, trains = ctx.needs_input_grad[:2]
        if passes_on and keeps_codes:
            w, w_scales, *kept = quantize_both(weight, scale_format)
        else:
            w, w_scales = quantize_plain(weight, scale_format)
            kept = [weight if passes_on else None, None]
        if trains:
            a, a_scales, *columns = _ops._quantize_both.default(
                _as_rows(x), None, None, True, True, scale_format
            )
            out = _ops.gemm.default(a, a_scales, w, w_scales, bias, out_dtype=x.dtype, options=options)
            out = out.view(*x.shape[:-1], w.shape[0]).detach()  # a view could not be written in place
        else:
            columns = [None, None]
            out = _ops.linear.default(x, w, w_scales, bias, scale_format=scale_format, options=options)
        ctx.save_for_backward(*kept, *columns)
        ctx.scale_format, ctx.options, ctx.weight_dtype = scale_format, options, weight.dtype
        ctx.bias = None if bias is None else (bias.shape, bias.dtype)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("training.linear")
        w, w_scales, x, x_scales = ctx.saved_tensors
        passes_on, trains, trains_bias = ctx.needs_input_grad[:3]
        scale_format, options, rows = ctx.scale_format, ctx.options, _as_rows(grad)
        x_grad = weight_grad = None
        if passes_on and w_scales is None:
            w, w_scales = quantize_transposed(w, scale_format)[:2]
        if trains:
            a, a_scales, *columns = _ops._quantize_both.default(
                rows, None, None, passes_on, True, scale_format
            )
            if passes_on:
                x_grad = _ops.gemm.default(a, a_scales, w, w_scales, out_dtype=grad.dtype, options=options)
                x_grad = x_grad.view(*grad.shape[:-1], w.shape[0])
            weight_grad = _ops._weight_gradient.default(
                *columns, x, x_scales, None, out_dtype=ctx.weight_dtype, options=options
            )
        elif passes_on:
            x_grad = _ops.linear.default(grad, w, w_scales, scale_format=scale_format, options=options)
        return x_grad, weight_grad, bias_gradient(rows, *ctx.bias) if trains_bias else None, None, None, None


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    scale_format: str = "fp32",
    keep_weight_codes: bool = True,
) -> Tensor:
    """`x @ weight.T + bias`, with the forward pass and both gradients in FP8.

    The result is that of `fp8blk.linear` on `quantize_weight(weight)`. x is saved as codes.

    Args:
        x: `[..., K]`, bf16, fp16 or fp32. Under autocast it is cast first, as by `nn.Linear`.
        weight, bias: `[N, K]` and `[N]`, in any of those dtypes. Their gradients have the same.
        scale_format: how every scale is rounded, as for `quantize`.
        keep_weight_codes: hold the weight's transposed codes until the backward pass, at a byte for each
            value. If False, the backward pass quantizes the weight again.

    Returns:
        `[..., N]`, in x's dtype.
    """
    _arguments.check("linear", _check, x=x, weight=weight, bias=bias, scale_format=scale_format)
    x, scale_format = _arguments.autocast(x), unpacked_format(scale_format)
    if is_needed(x, weight, bias):
        return _Linear.apply(x, weight, bias, scale_format, keep_weight_codes, state.options)
    w, w_scales = quantize_plain(weight, scale_format)
    return _ops.linear.default(x, w, w_scales, bias, scale_format=scale_format, options=state.options)
