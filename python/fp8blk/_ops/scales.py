"""Scales from one storage or layout to another."""

import math

import torch
from torch import Tensor

from .. import _scales
from .._backends.interface import Kind
from .._backends.reference import quantizers, swizzle
from .._backends.reference.pieces import leading_pieces
from . import expectations as expect
from .expectations import Refusal
from .registry import define


def powers_of_two(scales: Tensor, **_: object) -> None:
    if scales.dtype not in expect.FLOAT_DTYPES or (
        scales.is_cuda and torch.cuda.is_current_stream_capturing()
    ):
        return
    passed = 0
    for (piece,) in leading_pieces(scales.detach()):
        values = piece.cpu().float().flatten()
        inexact = (_scales.from_exponents(_scales.to_exponents(values)) != values) & ~values.isnan()
        if inexact.any():
            first = int(inexact.nonzero()[0])
            sizes = scales.shape
            index = [(passed + first) // math.prod(sizes[d + 1 :]) % size for d, size in enumerate(sizes)]
            raise Refusal(
                f"scales{index} is {values[first].item()!r}, expected a power of two from 2**-127 to 2**127; "
                "rounding a scale alone would change the values, so quantize with scale_format='ue8m0', "
                "or requantize a weight (requantize_weight_ue8m0)"
            )
        passed += len(values)


def check_pack_ue8m0(scales: Tensor) -> None:
    remedy = "convert it with .float(), unless it is int32 and so packed already"
    expect.dtype("scales", scales, expect.UNPACKED_SCALE_DTYPES, remedy)
    expect.dims("scales", scales, "[..., G]")


def fake_pack_ue8m0(scales: Tensor) -> Tensor:
    return scales.new_empty((*scales.shape[:-1], _scales.word_count(scales.shape[-1])), dtype=torch.int32)


_PACK_UE8M0 = "pack_ue8m0(Tensor scales) -> Tensor"
_pack_ue8m0 = define(
    _PACK_UE8M0, Kind.CONVERSION, check_pack_ue8m0, fake_pack_ue8m0, quantizers.pack_ue8m0, powers_of_two
)


def pack_ue8m0(scales: Tensor) -> Tensor:
    """Pack scales `[..., G]` as exponent bytes, four to an int32: contiguous `[..., ceil(G / 4)]`.

    The first group is in the low byte, and spare bytes are 0. A scale that is neither NaN nor a power of two
    from 2**-127 to 2**127 is an error. On CUDA that check waits for the GPU; during graph capture there is no
    check, and such a scale is rounded up.
    """
    return _pack_ue8m0(scales)


def check_unpack_ue8m0(packed: Tensor, groups: int) -> None:
    expect.dtype("packed", packed, (torch.int32,), "pass what fp8blk.pack_ue8m0 gives")
    expect.dims("packed", packed, "[..., words]")
    expect.count("groups", groups, "pass the number of scales in a row")
    expected = (*packed.shape[:-1], _scales.word_count(groups))
    expect.shape("packed", packed, expected, "a word holds four groups", groups=groups)


def fake_unpack_ue8m0(packed: Tensor, groups: int) -> Tensor:
    return packed.new_empty((*packed.shape[:-1], groups), dtype=torch.float32)


_UNPACK_UE8M0 = "unpack_ue8m0(Tensor packed, int groups) -> Tensor"
_unpack_ue8m0 = define(_UNPACK_UE8M0, Kind.CONVERSION, check_unpack_ue8m0, fake_unpack_ue8m0, _scales.unpack)


def unpack_ue8m0(packed: Tensor, groups: int) -> Tensor:
    """Undo `pack_ue8m0`: contiguous float32 `[..., groups]`. Spare bytes are ignored."""
    return _unpack_ue8m0(packed, groups)


def check_tma_layout(scales: Tensor) -> None:
    expect.scale_storage("scales", scales)
    expect.dims("scales", scales, "[..., G]")


def fake_tma_layout(scales: Tensor) -> Tensor:
    return _scales.empty_in_layout(scales, scales.shape, scales.dtype, "tma")


_TMA_LAYOUT = "tma_layout(Tensor scales) -> Tensor"
_tma_layout = define(_TMA_LAYOUT, Kind.PYTORCH, check_tma_layout, fake_tma_layout, quantizers.tma_layout)


def tma_layout(scales: Tensor) -> Tensor:
    """Copy activation scales `[..., M, G]` to strides `(..., 1, M rounded up to 4)`, keeping their dtype."""
    return _tma_layout(scales)


def check_swizzle_scales(scales: Tensor) -> None:
    expect.scale_storage("scales", scales)
    expect.dims("scales", scales, "[..., M, G]")


def fake_swizzle_scales(scales: Tensor) -> Tensor:
    *batch, rows, columns = scales.shape
    return scales.new_empty((*batch, _scales.swizzled_length(rows, columns, scales.dtype)))


_SWIZZLE_SCALES = "swizzle_scales(Tensor scales) -> Tensor"
_swizzle_scales = define(
    _SWIZZLE_SCALES, Kind.PYTORCH, check_swizzle_scales, fake_swizzle_scales, swizzle.swizzle_scales
)


def swizzle_scales(scales: Tensor) -> Tensor:
    """Reorder scales `[..., M, G]` into the atoms of 128 rows by 4 groups that Blackwell's MXFP8 MMA reads.

    Packed scales `[..., M, ceil(G / 4)]` give the same bytes as their exponent bytes do.

    Returns:
        Each matrix flat, in the dtype it came in, padded to whole atoms with zero bits.
    """
    return _swizzle_scales(scales)


def check_unswizzle_scales(swizzled: Tensor, rows: int, groups: int) -> None:
    expect.scale_storage("swizzled", swizzled)
    expect.dims("swizzled", swizzled, "[..., length]")
    expect.count("rows", rows, "pass the number of rows before swizzling")
    expect.count("groups", groups, "pass the number of scales in a row")
    length = _scales.swizzled_length(rows, _scales.unswizzled_columns(groups, swizzled.dtype), swizzled.dtype)
    remedy = "pass each matrix flat, in whole atoms of 128 rows by 4 groups, as swizzle_scales gives it"
    expect.shape("swizzled", swizzled, (*swizzled.shape[:-1], length), remedy, rows=rows, groups=groups)


def fake_unswizzle_scales(swizzled: Tensor, rows: int, groups: int) -> Tensor:
    return swizzled.new_empty(
        (*swizzled.shape[:-1], rows, _scales.unswizzled_columns(groups, swizzled.dtype))
    )


_UNSWIZZLE_SCALES = "unswizzle_scales(Tensor swizzled, SymInt rows, int groups) -> Tensor"
_unswizzle_scales = define(
    _UNSWIZZLE_SCALES, Kind.PYTORCH, check_unswizzle_scales, fake_unswizzle_scales, swizzle.unswizzle_scales
)


def unswizzle_scales(swizzled: Tensor, rows: int, groups: int) -> Tensor:
    """Undo `swizzle_scales`: `[..., rows, groups]`, or `[..., rows, ceil(groups / 4)]` if packed."""
    return _unswizzle_scales(swizzled, rows, groups)
