"""Turns a weight's fine blocks into wide ones, which multiply faster, by shifting its codes.

Scales that differ by powers of two can share one: the codes take up the difference in their exponents. Only
a code that falls among e4m3's subnormals changes its value. Scales of any other kind would round every code,
which the bound on a row's change rules out.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from . import _formats, _scales
from ._backends.gpu import architecture
from ._backends.reference.pieces import matrices, rows_per_piece, spans

MOST_ROW_CHANGE = 1e-4
"""As a share of the row's norm."""

WIDE_SIDE = 128  # of a prepared weight's blocks
_MOST_GROWTH = 1.1
_MOST_KEPT = 0.02  # of the codes; at five bytes each, that is a tenth of their memory
_FARTHEST_SHIFT = 2.0**40  # by less, every code but 0 has already left e4m3's range


class Changes(NamedTuple):
    """The codes that a shift cannot give back: their places in the flattened weight, and their old bytes."""

    places: Tensor
    codes: Tensor


class Shifted(NamedTuple):
    codes: Tensor
    scales: Tensor
    changes: Changes
    worst_row_change: float


class _Band(NamedTuple):
    """Some rows of a shifted matrix."""

    rows: slice
    codes: Tensor
    scales: Tensor
    changed: Tensor
    worst_row_change: Tensor


def _is_for_whole_rows(to: Sequence[int]) -> bool:
    """A single row's blocks all share one scale, which the kernels apply once, to the finished sums."""
    return to[0] == 1


def empty_scales(q: Tensor, to: Sequence[int]) -> Tensor:
    """For `shift` to fill. A stride of 0 along K is how the kernels see that a row has one scale."""
    shape = _scales.weight_shape(q.shape, to, packed=False)
    stored = (*shape[:-1], 1) if _is_for_whole_rows(to) else shape
    return q.new_empty(stored, dtype=torch.float32).expand(shape)


def _bands(matrix: Tensor, to: Sequence[int]) -> Iterator[slice]:
    return spans(len(matrix), max(rows_per_piece(matrix) // to[0], 1) * to[0])


def _in_runs(matrix: Tensor, width: int) -> Tensor:
    """`[rows, runs, width]`, with zeros past the end of a row."""
    spare = -matrix.shape[1] % width
    return (F.pad(matrix, (0, spare)) if spare else matrix).unflatten(1, (-1, width))


def _block_maxima(matrix: Tensor, height: int, width: int) -> Tensor:
    return _in_runs(_in_runs(matrix, width).amax(2).T, height).amax(2).T


def _finite_magnitudes(values: Tensor) -> Tensor:
    return values.abs().nan_to_num_(nan=0, posinf=0)


def _shared_scales(codes: Tensor, old: Tensor, to: Sequence[int]) -> Tensor:
    """For each new block its largest old scale, halved as often as the block's values allow."""
    block = to[0], old.shape[1] if _is_for_whole_rows(to) else WIDE_SIDE // codes.shape[2]
    amax = _block_maxima(_finite_magnitudes(codes).amax(2) * _finite_magnitudes(old), *block)
    largest = _block_maxima(_finite_magnitudes(old), *block)
    # The least power of two >= `used`. frexp is exact, where log2 and exp2 need not be.
    used = amax / (largest * _scales.LARGEST_CODE)
    mantissas = used.frexp().mantissa
    scales = largest * torch.where(mantissas == 0.5, used, used / mantissas)
    scales = torch.where(amax > 0, scales, 1).float().clamp_(min=_scales.SMALLEST_SCALE)
    return scales.expand(-1, _scales.block_count(codes[0].numel(), WIDE_SIDE))


def _factors(old: Tensor, shared: Tensor, bk: int) -> Tensor:
    """`[rows, groups, 1]`: what each old group's codes are multiplied by."""
    ratios = old / shared.repeat_interleave(WIDE_SIDE // bk, dim=1)[:, : old.shape[1]]
    factors = ratios.abs().clamp_(1 / _FARTHEST_SHIFT, _FARTHEST_SHIFT).copysign_(ratios)
    return factors.masked_fill_(~old.isfinite(), torch.nan).float().unsqueeze(2)


def _shift_bands(q: Tensor, scales: Tensor, block_size: Sequence[int], to: Sequence[int]) -> Iterator[_Band]:
    k, bk = q.shape[1], block_size[1]
    for rows in _bands(q, to):
        # In float64 no scale, however large or small, spoils the sums of squares.
        codes, old = (
            _in_runs(q[rows].float(), bk),
            _scales.of_rows(scales, rows, q.shape, block_size).double(),
        )
        shared = _shared_scales(codes, old, to)
        factors = _factors(old, shared.repeat_interleave(to[0], dim=0)[: len(old)], bk)
        shifted = (codes * factors).to(torch.float8_e4m3fn)
        errors = shifted.float().div_(factors).sub_(codes)
        lost, whole = ((part.norm(dim=2) * old).norm(dim=1) for part in (errors, codes))
        # A row of zeros has nothing to lose, and one with a NaN has no finite product before or after.
        worst = (lost / whole).nan_to_num_(nan=0).max()
        yield _Band(rows, shifted.flatten(1)[:, :k], shared, errors.flatten(1)[:, :k] != 0, worst)


def _keeps_memory(q: Tensor, scales: Tensor, to: Sequence[int]) -> bool:
    new_scales = torch.Size(_scales.weight_shape(q.shape, to, packed=False)).numel() * torch.float32.itemsize
    return q.nbytes + new_scales <= _MOST_GROWTH * (q.nbytes + scales.nbytes)


@torch.no_grad()
def keeps_bound(
    q: Tensor, scales: Tensor, block_size: Sequence[int], to: Sequence[int], keeps_changes: bool = False
) -> bool:
    """Whether `shift` would change no row by more than `MOST_ROW_CHANGE`.

    With `keeps_changes`, also whether the changed codes are few enough to be kept for `unshift`.
    """
    changed = 0
    for codes, old in matrices(q, scales):
        for band in _shift_bands(codes, old, block_size, to):
            if band.worst_row_change > MOST_ROW_CHANGE:
                return False
            changed += int(band.changed.sum()) if keeps_changes else 0
    return changed <= _MOST_KEPT * q.numel()


def has_values(q: Tensor) -> bool:
    return not (q.is_meta or is_fake(q) or q.numel() == 0)


def are_powers_of_two(scales: Tensor) -> bool:
    """Layers prepare no others: those can be shared only by chance, on which a reload could not count."""
    return scales.dtype in _scales.EXPONENT_BYTES or bool((scales.float().frexp().mantissa == 0.5).all())


def _faster_block_sizes(q: Tensor, block_size: Sequence[int]) -> list[tuple[int, int]]:
    """The fastest first."""
    bn, bk = block_size
    if _formats.format_of(q) is not _formats.E4M3 or bk == -1 or WIDE_SIDE % bk != 0:
        return []
    if not has_values(q):
        return []
    if (bn, bk) == (1, 32) and architecture(q.device) == "sm100":
        return []  # Blackwell's tensor cores take MXFP8 as it is
    if bk == WIDE_SIDE and not 0 < bn < min(WIDE_SIDE, q.shape[-2]):
        return []
    # The second is for rows far smaller than their neighbours
    return [(WIDE_SIDE, WIDE_SIDE), (1, WIDE_SIDE)]


def choose_block_size(
    weights: Sequence[tuple[Tensor, Tensor]], block_size: Sequence[int], keeps_changes: bool = False
) -> tuple[int, int] | None:
    """The fastest block size that all these codes and scales can be shifted to, or None to leave them."""
    if all(scales.stride(-1) == 0 for _, scales in weights) and tuple(block_size) == (1, WIDE_SIDE):
        return None  # prepared already
    for to in _faster_block_sizes(weights[0][0], block_size):
        if all(
            _keeps_memory(q, scales, to) and keeps_bound(q, scales, block_size, to, keeps_changes)
            for q, scales in weights
        ):
            return to
    return None


@torch.no_grad()
def shift(
    q: Tensor,
    scales: Tensor,
    block_size: Sequence[int],
    to: Sequence[int],
    out: tuple[Tensor, Tensor] | None = None,
) -> Shifted:
    """The weight in blocks of `to`, with float32 scales, however much that changes it.

    Args:
        to: as from `choose_block_size`.
        out: the codes and scales to write. The codes may be `q` itself.
    """
    new_q, new_scales = out or (q.new_empty(q.shape), empty_scales(q, to))
    columns_stored = slice(1 if new_scales.stride(-1) == 0 else None)
    n, k = q.shape[-2:]
    places, old_codes, worst = [], [], []
    place_dtype = torch.int32 if q.numel() < 2**31 else torch.int64
    for index, (old, old_scales, codes, shared) in enumerate(matrices(q, scales, new_q, new_scales)):
        for band in _shift_bands(old, old_scales, block_size, to):
            rows, columns = band.changed.nonzero(as_tuple=True)
            rows = rows + band.rows.start
            places.append(((index * n + rows) * k + columns).to(place_dtype))
            old_codes.append(old.view(torch.uint8)[rows, columns])
            worst.append(band.worst_row_change)
            codes[band.rows] = band.codes
            shared[band.rows.start // to[0] :][: len(band.scales), columns_stored] = band.scales[
                :, columns_stored
            ]
    changes = Changes(torch.cat(places), torch.cat(old_codes))
    return Shifted(new_q, new_scales, changes, float(torch.stack(worst).max()))


@torch.no_grad()
def unshift(
    q: Tensor,
    scales: Tensor,
    block_size: Sequence[int],
    old_scales: Tensor,
    old_block_size: Sequence[int],
    changes: Changes,
    out: Tensor | None = None,
) -> Tensor:
    """The codes that `shift` was given, byte for byte, from what it gave. `out` may be `q`, or elsewhere."""
    old_q = q.new_empty(q.shape) if out is None else out
    k, bk = q.shape[-1], old_block_size[1]
    for codes, shared, old, matrix in matrices(q, scales, old_scales, old_q):
        for rows in _bands(codes, block_size):
            old_rows = _scales.of_rows(old, rows, codes.shape, old_block_size).double()
            factors = _factors(old_rows, _scales.of_rows(shared, rows, codes.shape, block_size), bk)
            matrix[rows] = (_in_runs(codes[rows].float(), bk) / factors).flatten(1)[:, :k].to(q.dtype)
    old_q.view(torch.uint8).view(-1)[changes.places] = changes.codes.to(old_q.device)
    return old_q
