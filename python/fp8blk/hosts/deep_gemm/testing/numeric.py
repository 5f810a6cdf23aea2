"""How DeepGEMM compares results, and counts their bytes."""

from typing import Any

import torch
from torch import Tensor


def assert_bitwise_equal(x: Tensor, y: Tensor, label: str = "") -> None:
    """Unlike `torch.equal`, this takes a NaN for itself and tells 0 from -0."""
    if (x.shape, x.dtype) != (y.shape, y.dtype):
        raise AssertionError(f"{label}: {x.dtype} {tuple(x.shape)} against {y.dtype} {tuple(y.shape)}")
    x_bytes, y_bytes = (each[..., None].contiguous().view(torch.uint8) for each in (x, y))
    if not torch.equal(x_bytes, y_bytes):
        places = (x_bytes != y_bytes).any(-1).nonzero()
        raise AssertionError(f"{label}: {len(places)} values differ, the first at {places[0].tolist()}")


def calc_diff(x: Tensor, y: Tensor) -> float:
    """`|x - y|² / (|x|² + |y|²)`: 0 for equal tensors, and 1 for orthogonal ones."""
    x, y = x.double(), y.double()
    energy = (x.square().sum() + y.square().sum()).item()
    return float((x - y).square().sum().item() / energy) if energy != 0 else 0.0


def count_bytes(*tensors: Any) -> int:
    """Of tensors, which may be nested in tuples and lists. None has no bytes."""
    return sum(
        count_bytes(*each) if isinstance(each, (tuple, list)) else each.nbytes
        for each in tensors
        if each is not None
    )
