"""Quantizers with an activation or a norm in front. What they quantize is never rounded below fp32."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ... import _scales
from ..._activation import Activation, inputs_of
from .pieces import as_rows, row_pieces
from .quantizers import quantize


def _clamped(x: Tensor, least: float, most: float) -> Tensor:
    """An infinity is a fault upstream, and the clamp must not hide it."""
    return torch.where(x.isinf(), x, x.clamp(least, most))


def activate(x: Tensor, activation: Activation) -> Tensor:
    """The activation of x `[..., gate | up]`, or of `[..., up]` if it has no gate, in fp32."""
    name, limit, alpha, beta = activation
    if name == "relu2":
        return _clamped(x.float(), 0, math.inf).square()
    gate, up = x.float().tensor_split(2, dim=-1)
    # Spelled out because F.silu and F.gelu round a tensor's last few values differently from the rest.
    if name == "gelu":
        return 0.5 * gate * (1 + torch.erf(gate * math.sqrt(0.5))) * up
    if name == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z)
        return gate / (1 + torch.exp(-math.sqrt(8 / math.pi) * (gate + 0.044715 * gate * gate * gate))) * up
    if limit is not None and limit <= torch.finfo(torch.float32).max:
        gate, up = _clamped(gate, -math.inf, limit), _clamped(up, -limit, limit)
    return gate / (1 + torch.exp(-alpha * gate)) * (up + beta if beta else up)


def _quantize_rows_of(
    function: Callable[[Tensor], Tensor],
    x: Tensor,
    k: int,
    group_size: int,
    scale_format: str,
    scale_layout: str,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """`quantize(function(x))`, for a function that makes k values from each row."""
    packed = scale_format == "ue8m0"
    q = x.new_empty((*x.shape[:-1], k), dtype=torch.float8_e4m3fn)
    scales = x.new_empty(
        _scales.activation_shape(q.shape, group_size, packed), dtype=torch.int32 if packed else torch.float32
    )
    matrix = as_rows(x)
    for rows in row_pieces(matrix):
        as_rows(q)[rows], as_rows(scales)[rows] = quantize(
            function(matrix[rows]), group_size, scale_format, "row", eps
        )
    return q, _scales.to_layout(scales, scale_layout)


def silu_mul_quantize(
    x: Tensor,
    group_size: int,
    masked_m: Tensor | None,
    scale_format: str,
    scale_layout: str,
    eps: float,
    activation: str,
    swiglu_limit: float | None,
    swiglu_alpha: float,
    swiglu_beta: float,
) -> tuple[Tensor, Tensor]:
    # Rows do not affect each other, so masked_m's dead rows may as well be computed.
    storage = group_size, scale_format, scale_layout, eps
    function = partial(activate, activation=Activation(activation, swiglu_limit, swiglu_alpha, swiglu_beta))
    return _quantize_rows_of(function, x, x.shape[-1] // inputs_of(activation), *storage)


def _added(x: Tensor, residual: Tensor | None) -> Tensor:
    h = x.new_empty(x.shape).copy_(x)
    return h if residual is None else h.add_(residual)


def _normalized(rows: Tensor, weight: Tensor, norm_eps: float) -> Tensor:
    # Summed in float64, where the order, which follows the thread count, does not show.
    mean_square = rows.float().square().mean(-1, keepdim=True, dtype=torch.float64).float()
    return rows.float() * torch.rsqrt(mean_square + norm_eps) * weight.float()


def rms_norm(x: Tensor, weight: Tensor, residual: Tensor | None, norm_eps: float) -> tuple[Tensor, Tensor]:
    h = _added(x, residual)
    return _normalized(h, weight, norm_eps).to(x.dtype), h


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    norm_eps: float,
    group_size: int,
    scale_format: str,
    scale_layout: str,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    h = _added(x, residual)
    function = partial(_normalized, weight=weight, norm_eps=norm_eps)
    return *_quantize_rows_of(function, h, x.shape[-1], group_size, scale_format, scale_layout, eps), h
