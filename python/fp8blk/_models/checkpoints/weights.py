"""A quantized weight, and how it moves between the matrices of a file and those of the layers.

A file may hold apart what a layer holds together, or the reverse, and in another order. Only whole rows ever
move, so each row takes its scales along and no value is rounded again.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ... import _scales
from ...nn._layer import bits, quantize_for_storage


@dataclass(frozen=True)
class Matrix:
    """The name and the form of a weight matrix, or of a stack of them."""

    name: str
    shape: tuple[int, ...]
    """`[..., N, K]`, also if it is transposed."""
    is_transposed: bool = False
    halves: int = 1
    """2 for a layer's gate and up, which are quantized apart."""

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def half_rows(self) -> int:
        return self.shape[-2] // self.halves

    def height(self, bn: int) -> int:
        """That of the blocks that cut all its rows evenly, when each half is cut into blocks of `bn`."""
        if self.halves == 1:
            return bn
        return self.half_rows if bn == -1 else math.gcd(self.half_rows, bn)

    def block_numbers(self, bn: int) -> Tensor:
        """The number of each row's block."""
        rows = self.half_rows
        within = torch.arange(rows, device="cpu") // _scales.block_width(rows, bn)
        starts = torch.arange(self.rows // rows, device="cpu") * _scales.block_count(rows, bn)
        return (starts[:, None] + within).flatten()


@dataclass(frozen=True)
class Weight:
    codes: Tensor
    """`[..., N, K]`, or half as wide in MXFP4."""
    scales: Tensor
    block_size: tuple[int, int]
    input_scale: Tensor | None = None
    """One for each matrix."""

    def at_height(self, bn: int) -> "Weight":
        """In blocks of another height, each with the scales of its first row."""
        rows = self.codes.shape[-2]
        old, new = (_scales.block_width(rows, height) for height in (self.block_size[0], bn))
        scales = self.scales
        if old != new:
            blocks = torch.arange(0, rows, new, device=scales.device) // old
            scales = bits(scales)[..., blocks, :].view(scales.dtype)
        return replace(self, scales=scales, block_size=(bn, self.block_size[1]))

    def greatest_height(self, bn: int, halves: int = 1) -> int:
        """`bn`, or its greatest divisor if the scales change within blocks of that height."""
        rows = self.codes.shape[-2] // halves
        step = math.gcd(rows, _scales.block_width(rows * halves, self.block_size[0]))
        scales = bits(self.at_height(step).scales)
        return _even_height(scales.reshape(-1, rows // step, scales.shape[-1]), step, bn)

    def cpu(self) -> "Weight":
        input_scale = None if self.input_scale is None else self.input_scale.detach().cpu()
        return Weight(self.codes.detach().cpu(), self.scales.detach().cpu(), self.block_size, input_scale)


def _even_height(values: Tensor, step: int, bn: int) -> int:
    """`values` is `[matrices, rows / step, any]`."""
    changes = (values[:, 1:] != values[:, :-1]).any(2).any(0).nonzero().flatten()
    return math.gcd(max(bn, 0), *((changes + 1) * step).tolist()) or -1


def quantize(values: Tensor, halves: int, block_size: tuple[int, int], scale_format: str) -> Weight:
    """The same bits as `convert` gives."""
    matrix = Matrix("", tuple(values.shape), halves=halves)
    parts = values.reshape(-1, matrix.half_rows, values.shape[-1]) if halves > 1 else values
    codes, scales = quantize_for_storage(parts, block_size, scale_format)
    weight = Weight(codes, scales, block_size).at_height(matrix.height(block_size[0]))
    scales = weight.scales.reshape(*values.shape[:-2], -1, scales.shape[-1])
    return replace(weight, codes=codes.reshape(values.shape), scales=scales)


@dataclass(frozen=True, eq=False)
class Bundle:
    """Matrices of a file, and the layers' matrices that have the same rows."""

    stored: tuple[Matrix, ...]
    held: tuple[Matrix, ...]
    order: Tensor | None = None
    """For each held row in turn, its place among the stored rows. None if they are in the same order."""

    @cached_property
    def _is_one_for_one(self) -> bool:
        """Whether each stored matrix is one of those that a layer quantizes by itself."""
        heights = {matrix.half_rows for matrix in (*self.stored, *self.held)}
        return self.order is None and len(heights) == 1

    def _stored_blocks(self, heights: Sequence[int]) -> list[Tensor]:
        numbers = [
            matrix.block_numbers(bn) * len(self.held) + index
            for index, (matrix, bn) in enumerate(zip(self.held, heights, strict=True))
        ]
        return _move([number[:, None] for number in numbers], self._inverse(), self.stored, 1)

    def _inverse(self) -> Tensor | None:
        return None if self.order is None else self.order.argsort()

    def stored_heights(self, heights: Sequence[int]) -> list[int]:
        """The height of each stored matrix's blocks, given that of each held one's."""
        if self._is_one_for_one and len(set(heights)) == 1:
            return [heights[0]] * len(self.stored)
        bn = math.gcd(*(max(height, 0) for height in heights)) or -1
        return [_even_height(b.reshape(-1, *b.shape[-2:]), 1, bn) for b in self._stored_blocks(heights)]

    def keeps_blocks(self, bn: int) -> bool:
        """Whether blocks of this height hold the same rows on both sides."""

        def count(matrices: Iterable[Matrix]) -> int:
            return sum(m.rows // m.half_rows * _scales.block_count(m.half_rows, bn) for m in matrices)

        heights = self.stored_heights([bn] * len(self.held))
        return set(heights) == {bn} and count(self.stored) == count(self.held)

    def to_held(self, weights: Sequence[Weight]) -> list[Weight]:
        return _regroup(weights, self.order, self.held)

    def to_stored(self, weights: Sequence[Weight]) -> list[Weight]:
        return _regroup(weights, self._inverse(), self.stored)


def _move(
    parts: Sequence[Tensor], order: Tensor | None, matrices: Sequence[Matrix], step: int
) -> list[Tensor]:
    """Each row of the parts stands for `step` rows of a matrix."""
    rows = [bits(part).reshape(-1, part.shape[-1]) for part in parts]
    joined = torch.cat(rows) if len(rows) > 1 else rows[0]
    joined = joined if order is None else joined[order]
    pieces = joined.split([matrix.rows // step for matrix in matrices])
    return [
        piece.reshape(*matrix.shape[:-2], -1, piece.shape[-1]).view(parts[0].dtype)
        for piece, matrix in zip(pieces, matrices, strict=True)
    ]


def _regroup(weights: Sequence[Weight], order: Tensor | None, matrices: Sequence[Matrix]) -> list[Weight]:
    """The results have blocks that are low enough for every scale, and share their memory."""
    if (
        order is None
        and len(weights) == len(matrices) == 1
        and weights[0].codes.dim() == len(matrices[0].shape)
    ):
        return list(weights)
    step = 1
    if order is None:
        sizes = [size for w in weights for size in (w.codes.shape[-2], max(w.block_size[0], 0))]
        step = math.gcd(*sizes, *(matrix.shape[-2] for matrix in matrices))
    scales = [weight.at_height(step).scales for weight in weights]
    if len({part.dtype for part in scales}) > 1:
        scales = [_scales.to_float(part, 0) for part in scales]

    input_scales: Sequence[Tensor | None] = [None] * len(matrices)
    by_row = [
        weight.input_scale[..., None, None].expand(*part.shape[:-1], 1)
        for weight, part in zip(weights, scales, strict=True)
        if weight.input_scale is not None
    ]
    if by_row:  # Matrices that are joined share one input scale, the largest.
        by_row = [part.to(by_row[0].dtype) for part in by_row]
        input_scales = [part.amax((-2, -1)) for part in _move(by_row, order, matrices, step)]

    codes = _move([weight.codes for weight in weights], order, matrices, 1)
    block_size = (step, weights[0].block_size[1])
    return [
        Weight(own_codes, own_scales, block_size, input_scale)
        for own_codes, own_scales, input_scale in zip(
            codes, _move(scales, order, matrices, step), input_scales, strict=True
        )
    ]
