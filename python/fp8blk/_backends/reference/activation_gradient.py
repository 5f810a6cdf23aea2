"""The derivatives of `fused_quantizers.activate`."""

import math

import torch
from torch import Tensor

from ..._activation import Activation

_TANH_GELU_SLOPE, _TANH_GELU_CUBE = math.sqrt(8 / math.pi), 0.044715


def activation_gradient(x: Tensor, grad: Tensor, activation: Activation) -> Tensor:
    """The gradient of x, in fp32. Where it is cut off it is multiplied by zero, which keeps a NaN."""
    name, limit, alpha, beta = activation
    if name == "relu2":
        return 2 * x.float().relu() * grad
    gate, up = x.float().tensor_split(2, dim=-1)
    gate_grad = up_grad = grad
    if limit is not None and limit <= torch.finfo(torch.float32).max:
        gate_grad, up_grad = grad * (gate <= limit), grad * (up.abs() <= limit)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    # Each gate is `gate * share`, where the share grows from 0 to 1.
    if name == "gelu":
        share = 0.5 * (1 + torch.erf(gate * math.sqrt(0.5)))
        slope = torch.exp(-0.5 * gate * gate) / math.sqrt(2 * math.pi)
    elif name == "gelu_tanh":
        share = torch.sigmoid(_TANH_GELU_SLOPE * (gate + _TANH_GELU_CUBE * gate * gate * gate))
        slope = share * (1 - share) * _TANH_GELU_SLOPE * (1 + 3 * _TANH_GELU_CUBE * gate * gate)
    elif name == "silu":
        share = torch.sigmoid(alpha * gate)
        slope = share * (1 - share) * alpha
    else:
        raise RuntimeError(f"fp8blk.moe: there is no gradient for the activation {name!r}")
    return torch.cat([gate_grad * (up + beta) * (share + gate * slope), up_grad * (gate * share)], dim=-1)
