"""Cuts tensors into pieces whose temporaries are small, and on the CPU fit in cache."""

import math
from collections.abc import Iterator

from torch import Tensor


def _values_per_piece(x: Tensor) -> int:
    return 1 << 19 if x.is_cpu else 1 << 22  # on a GPU, small pieces would be bound by their launches


def spans(stop: int, step: int, start: int = 0) -> Iterator[slice]:
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def rows_per_piece(x: Tensor, width: int = 0) -> int:
    """`width` is that of the temporaries, where they are wider than x."""
    return max(_values_per_piece(x) // max(x.shape[-1], width, 1), 1)


def row_pieces(matrix: Tensor) -> Iterator[slice]:
    return spans(len(matrix), rows_per_piece(matrix))


def leading_pieces(*tensors: Tensor, whole_dims: int = 0) -> Iterator[tuple[Tensor, ...]]:
    """Matching views of tensors, cut along leading dimensions. The first's last `whole_dims` are not cut."""
    first, limit = tensors[0], _values_per_piece(tensors[0])
    if first.numel() <= limit or first.dim() == whole_dims:
        yield tensors
    elif step := limit // first[0].numel():
        yield from zip(*(tensor.split(step) for tensor in tensors), strict=True)
    else:
        for parts in zip(*tensors, strict=True):
            yield from leading_pieces(*parts, whole_dims=whole_dims)


def matrices(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """Matching matrices of `[N, K]` or `[E, N, K]` tensors."""
    return [tensors] if tensors[0].dim() == 2 else list(zip(*tensors, strict=True))


def as_rows(x: Tensor) -> Tensor:
    # reshape(-1, K) is ambiguous when K is 0.
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
