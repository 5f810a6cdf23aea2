"""Scales in Blackwell's atoms of 128 rows by 4 groups, and back. Each function fills its first argument."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ... import _scales
from ..._scales import ATOM_ROWS
from .pieces import leading_pieces, rows_per_piece, spans


def _bands(scales: Tensor, swizzled: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Runs of whole atoms: each one's rows, and a view of its atoms in the order of those rows.

    Row r and column c of an atom lie at [r % 32, r // 32, c].
    """
    width = _scales.atom_width(scales.dtype)
    across = _scales.block_count(scales.shape[-1], width)
    down = _scales.block_count(scales.shape[-2], ATOM_ROWS)
    if scales.dtype == torch.float8_e8m0fnu:  # it has no zero to pad with
        scales, swizzled = scales.view(torch.uint8), swizzled.view(torch.uint8)
    for stack, flat in leading_pieces(scales, swizzled, whole_dims=2):
        atoms = flat.unflatten(-1, (down, across, 32, 4, width)).transpose(-4, -2)
        for band in spans(down, max(rows_per_piece(stack) // ATOM_ROWS, 1)):
            yield stack[..., band.start * ATOM_ROWS : band.stop * ATOM_ROWS, :], atoms[..., band, :, :, :, :]


def _as_padded_rows(atoms: Tensor) -> Tensor:
    return atoms.flatten(-2).flatten(-4, -2)


def swizzle_scales(swizzled: Tensor, scales: Tensor) -> None:
    for rows, atoms in _bands(scales, swizzled):
        padded = atoms.new_zeros(atoms.shape)
        _as_padded_rows(padded)[..., : rows.shape[-2], : rows.shape[-1]] = rows
        atoms.copy_(padded)


def unswizzle_scales(scales: Tensor, swizzled: Tensor, **_: object) -> None:
    for band, atoms in _bands(scales, swizzled):
        band.copy_(_as_padded_rows(atoms)[..., : band.shape[-2], : band.shape[-1]])
