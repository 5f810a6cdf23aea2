"""Quantizers with an activation or a norm in front. What they quantize is never rounded below fp32."""

import math

import torch
from torch import Tensor

from .quantizers import quantize


def gated(x: Tensor, activation: str) -> Tensor:
    """`activation(gate) * up` in fp32, for x `[..., gate | up]`."""
    gate, up = x.float().tensor_split(2, dim=-1)
    # Spelled out because F.silu and F.gelu round a tensor's last few values differently from the rest.
    if activation == "silu":
        return gate / (1 + torch.exp(-gate)) * up
    return 0.5 * gate * (1 + torch.erf(gate * math.sqrt(0.5))) * up


def silu_mul_quantize(
    x: Tensor, group_size: int, masked_m: Tensor | None, scale_format: str, scale_layout: str, eps: float
) -> tuple[Tensor, Tensor]:
    # Rows do not affect each other, so masked_m's dead rows may as well be computed.
    return quantize(gated(x, "silu"), group_size, scale_format, scale_layout, eps)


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
    h = x.new_empty(x.shape).copy_(x if residual is None else x + residual)
    # Summed in float64, where the order, which follows the thread count, does not show.
    mean_square = h.float().square().mean(-1, keepdim=True, dtype=torch.float64).float()
    y = h.float() * torch.rsqrt(mean_square + norm_eps) * weight.float()
    return *quantize(y, group_size, scale_format, scale_layout, eps), h
