"""The model was trained with its cached states rounded to FP8 and FP4, so it is run with them rounded."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._scales import LARGEST_CODE, from_exponents, to_exponents
from ...nn._layer import CODES

_E4M3_SMALLEST, _E2M1_LARGEST = 2**-9, 6


def _e4m3(x: Tensor) -> Tensor:
    return x.clamp(-LARGEST_CODE, LARGEST_CODE).to(CODES).float()


def _e2m1(x: Tensor) -> Tensor:
    step = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0))
    return ((x / step).round() * step).clamp(-_E2M1_LARGEST, _E2M1_LARGEST)


def _power_of_two_above(x: Tensor) -> Tensor:
    return from_exponents(to_exponents(x))


def _rounded(
    x: Tensor, group_size: int, scale_for: Callable[[Tensor], Tensor], nearest: Callable[[Tensor], Tensor]
) -> Tensor:
    groups = x.detach().float().unflatten(-1, (-1, group_size))
    scales = scale_for(groups.abs().amax(-1, keepdim=True))
    values = (nearest(groups / scales) * scales).flatten(-2).to(x.dtype)
    return values + (x - x.detach()) if x.requires_grad else values  # the gradient passes unchanged


def to_mxfp8(x: Tensor) -> Tensor:
    return _rounded(x, 32, lambda amax: _power_of_two_above(amax.clamp(min=1e-4) / LARGEST_CODE), _e4m3)


def to_mxfp4(x: Tensor) -> Tensor:
    return _rounded(x, 32, lambda amax: _power_of_two_above(amax / _E2M1_LARGEST), _e2m1)


def to_nvfp4(x: Tensor) -> Tensor:
    """Groups of 16 with e4m3 scales, and no scale for the tensor."""
    return _rounded(x, 16, lambda amax: _e4m3((amax / _E2M1_LARGEST).clamp(min=_E4M3_SMALLEST)), _e2m1)
