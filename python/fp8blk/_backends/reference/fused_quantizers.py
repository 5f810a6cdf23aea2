"""Quantizers with an activation or a norm in front. What they quantize is never rounded below fp32."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ... import _scales
from .pieces import as_rows, row_pieces
from .quantizers import quantize


def glu(x: Tensor, activation: str) -> Tensor:
    """SwiGLU or GeGLU: `activation(gate) * up` in fp32, for x `[..., gate | up]`."""
    gate, up = x.float().tensor_split(2, dim=-1)
    # Spelled out because F.silu and F.gelu round a tensor's last few values differently from the rest.
    if activation == "silu":
        return gate / (1 + torch.exp(-gate)) * up
    return 0.5 * gate * (1 + torch.erf(gate * math.sqrt(0.5))) * up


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
    x: Tensor, group_size: int, masked_m: Tensor | None, scale_format: str, scale_layout: str, eps: float
) -> tuple[Tensor, Tensor]:
    # Rows do not affect each other, so masked_m's dead rows may as well be computed.
    storage = group_size, scale_format, scale_layout, eps
    return _quantize_rows_of(lambda rows: glu(rows, "silu"), x, x.shape[-1] // 2, *storage)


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
    def normalized(rows: Tensor) -> Tensor:
        # Summed in float64, where the order, which follows the thread count, does not show.
        mean_square = rows.float().square().mean(-1, keepdim=True, dtype=torch.float64).float()
        return rows.float() * torch.rsqrt(mean_square + norm_eps) * weight.float()

    h = x.new_empty(x.shape).copy_(x)
    if residual is not None:
        h += residual
    return *_quantize_rows_of(normalized, h, x.shape[-1], group_size, scale_format, scale_layout, eps), h
