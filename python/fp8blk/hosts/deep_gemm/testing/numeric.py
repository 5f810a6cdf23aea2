"""How DeepGEMM compares results, and counts their bytes."""

from typing import Any

from torch import Tensor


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
