"""A quantized weight in another recipe, in shards or in another format. Each op fills its first argument."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ... import _formats, _scales, _shards
from .pieces import leading_pieces, matrices, row_pieces, rows_per_piece, spans
from .quantizers import EPS, NAN_CODE, block_amax, decode, encode, quantize_weight, scales_for

_NEGATIVE_ZERO = 0x80  # in e4m3fnuz these bits are the only NaN


def _requantize_band(
    q: Tensor,
    scales: Tensor,
    block_size: Sequence[int],
    band: slice,
    out: Tensor,
    to: Sequence[int],
    form: str,
) -> Tensor:
    """Fill `out` from a band of q's rows, which is one piece or one new block high. Returns its scales."""
    pieces = list(row_pieces(out))

    def values(rows: slice) -> Tensor:
        return decode(q, scales, slice(band.start + rows.start, band.start + rows.stop), block_size)

    amax = functools.reduce(torch.maximum, (block_amax(values(rows), to) for rows in pieces))
    band_scales = scales_for(amax, form, EPS)
    for rows in pieces:
        out[rows] = encode(values(rows), _scales.of_rows(band_scales, rows, out.shape, to), to[1])
    return band_scales


def requantize_weight(
    results: tuple[Tensor, Tensor],
    q: Tensor,
    scales: Tensor,
    block_size: Sequence[int],
    to: Sequence[int],
    scale_format: str,
) -> None:
    if q.numel() == 0:
        results[1].copy_(quantize_weight(results[0].float(), to, scale_format)[1])
        return
    for old, old_scales, new, new_scales in matrices(q, scales, *results):
        height = _scales.block_width(len(old), to[0])
        for band in spans(len(old), max(rows_per_piece(new) // height, 1) * height):
            band_scales = _requantize_band(old, old_scales, block_size, band, new[band], to, scale_format)
            if scale_format == "ue8m0":
                _copy_scales(new_scales[band], 1, band_scales, new[band].shape, to)
            else:
                new_scales[band.start // height :][: len(band_scales)] = band_scales


def requantize_weight_ue8m0(
    results: tuple[Tensor, Tensor], q: Tensor, scales: Tensor, block_size: Sequence[int]
) -> None:
    requantize_weight(results, q, scales, block_size, block_size, "ue8m0")


def _copy_scales(
    out: Tensor,
    row_step: int,
    scales: Tensor,
    shape: Sequence[int],
    block_size: Sequence[int],
    first_row: int = 0,
    groups: Tensor | slice = slice(None),
) -> None:
    """Fill `out`, in its storage, with the scales of every `row_step`-th row of a matrix of this shape."""
    unpacked_width = max(_scales.block_count(shape[1], block_size[1]), 4 * out.shape[1])
    for piece in spans(len(out), rows_per_piece(out, unpacked_width)):
        rows = slice(first_row + piece.start * row_step, first_row + piece.stop * row_step, row_step)
        out[piece] = _scales.from_float(
            _scales.of_rows(scales, rows, shape, block_size)[:, groups], out.dtype
        )


def pack_weight_scales(packed: Tensor, q: Tensor, scales: Tensor, block_size: Sequence[int]) -> None:
    for out, matrix_scales in matrices(packed, scales):
        _copy_scales(out, 1, matrix_scales, _formats.weight_shape(q)[-2:], block_size)


def unpack_weight_scales(unpacked: Tensor, q: Tensor, scales: Tensor, block_size: Sequence[int]) -> None:
    if q.shape[-2] == 0 and scales.dtype == torch.int32:
        unpacked.fill_(1)  # with bn = -1 there is a block, but no row to hold its scale
        return
    height = _scales.block_width(q.shape[-2], block_size[0])
    for out, matrix_scales in matrices(unpacked, scales):
        _copy_scales(out, height, matrix_scales, _formats.weight_shape(q)[-2:], block_size)


def shard_weight(
    results: tuple[Tensor, Tensor],
    q: Tensor,
    scales: Tensor,
    dim: int,
    rank: int,
    world_size: int,
    block_size: Sequence[int],
) -> None:
    shard, shard_scales = results
    starts = [0] * q.dim()
    starts[dim] = rank * _formats.weight_shape(shard)[dim]
    shape = _formats.weight_shape(q)
    shard.view(torch.uint8).copy_(q.view(torch.uint8).narrow(dim, rank * shard.shape[dim], shard.shape[dim]))
    if q.dim() == 3:
        scales = scales.narrow(0, starts[0], len(shard))

    bn, bk = _shards.block_size(shape, dim, world_size, block_size)
    n, k = _formats.weight_shape(shard)[-2:]
    row_step = 1 if scales.dtype == torch.int32 else _scales.block_width(n, bn)
    first_columns = starts[-1] + torch.arange(_scales.block_count(k, bk), device=q.device) * bk
    groups = first_columns // _scales.block_width(shape[-1], block_size[1])
    for out, matrix_scales in matrices(shard_scales, scales):
        _copy_scales(out, row_step, matrix_scales, shape[-2:], block_size, starts[-2], groups)


def to_fnuz(results: tuple[Tensor, Tensor], q: Tensor, scales: Tensor) -> None:
    fnuz, doubled = results
    for (codes,) in leading_pieces(fnuz.view(torch.uint8).copy_(q.view(torch.uint8))):
        is_nan = (codes & NAN_CODE) == NAN_CODE
        codes.masked_fill_(codes == _NEGATIVE_ZERO, 0).masked_fill_(is_nan, _NEGATIVE_ZERO)
    doubled.copy_(scales)
    if scales.dtype in (torch.int32, *_scales.EXPONENT_BYTES):
        doubled.view(-1).view(torch.uint8).clamp_(max=_scales.NAN_EXPONENT - 1).add_(1)
    else:
        doubled.mul_(2)


def dequantize_mxfp4(result: Tensor, blocks: Tensor, scales: Tensor, **_: object) -> None:
    for out, pairs, row_scales in leading_pieces(result, blocks, scales, whole_dims=1):
        values = _formats.MXFP4.widen(pairs).float()
        values.mul_(_scales.to_float(row_scales, blocks.shape[-2]).unsqueeze(-1))
        out.copy_(values.flatten(-2))
