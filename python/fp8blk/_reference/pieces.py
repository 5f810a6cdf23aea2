"""Cuts tensors into pieces whose temporaries fit in cache."""

import math
from collections.abc import Iterator

from torch import Tensor

_VALUES_PER_PIECE = 1 << 19


def spans(stop: int, step: int, start: int = 0) -> Iterator[slice]:
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def row_pieces(matrix: Tensor) -> Iterator[slice]:
    rows, columns = matrix.shape
    return spans(rows, max(_VALUES_PER_PIECE // max(columns, 1), 1))


def as_rows(x: Tensor) -> Tensor:
    # reshape(-1, K) is ambiguous when K is 0.
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
