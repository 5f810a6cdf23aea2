"""Fits the scales of gate, up and down projections to the one block size that `moe` takes.

Checkpoints quantize gate and up apart, so up's blocks start at row I of the stacked weight. Where the block's
height does not divide I, every scale is repeated over lower blocks, which changes no value.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _scales
from ._layer import bits, quantize_for_storage


def common_height(intermediate_size: int, bn: int) -> int:
    return intermediate_size if bn == -1 else math.gcd(intermediate_size, bn)


def to_height(scales: Tensor, rows: int, old: int, new: int) -> Tensor:
    """The scales of a stack of matrices in blocks of another height: each takes that of its first row."""
    if old == new:
        return scales
    first_rows = torch.arange(0, rows, _scales.block_width(rows, new), device=scales.device)
    return bits(scales)[..., first_rows // _scales.block_width(rows, old), :].view(scales.dtype)


def join_halves(scales: Tensor, intermediate_size: int, bn: int) -> Tensor:
    """`[E, 2, blocks, G]`, gate's and up's own scales, as those of the stacked weight."""
    return to_height(scales, intermediate_size, bn, common_height(intermediate_size, bn)).flatten(1, 2)


def fit_gate_up(scales: Tensor, intermediate_size: int, bn: int) -> Tensor:
    """`[E, blocks, G]` in the common height, whether the halves were quantized together or apart."""
    height, blocks = common_height(intermediate_size, bn), scales.shape[1]
    if blocks == _scales.block_count(2 * intermediate_size, bn):
        return to_height(scales, 2 * intermediate_size, bn, height)
    if blocks == 2 * _scales.block_count(intermediate_size, bn):
        return join_halves(scales.unflatten(1, (2, -1)), intermediate_size, bn)
    return scales


def fit_down(scales: Tensor, hidden_size: int, intermediate_size: int, bn: int) -> Tensor:
    if scales.shape[1] == _scales.block_count(hidden_size, bn):
        return to_height(scales, hidden_size, bn, common_height(intermediate_size, bn))
    return scales


def quantize_gate_up(w: Tensor, block_size: Sequence[int], scale_format: str) -> tuple[Tensor, Tensor]:
    experts, rows, hidden_size = w.shape
    codes, scales = quantize_for_storage(
        w.reshape(2 * experts, rows // 2, hidden_size), block_size, scale_format
    )
    return codes.view(w.shape), join_halves(scales.unflatten(0, (experts, 2)), rows // 2, block_size[0])
