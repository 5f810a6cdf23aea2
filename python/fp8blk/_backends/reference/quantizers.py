"""Values to codes and scales, and back. An activation's group is a block that is one row high."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _formats, _scales
from .pieces import as_rows, matrices, row_pieces

EPS = 1e-10
NAN_CODE = 0x7F


def _group_amax(matrix: Tensor, group_size: int) -> Tensor:
    rows, k = matrix.shape
    groups, width = _scales.block_count(k, group_size), _scales.block_width(k, group_size)
    amax = matrix.new_empty((rows, groups), dtype=torch.float32)
    for piece in row_pieces(matrix):
        magnitudes = F.pad(matrix[piece].float().abs(), (0, groups * width - k))
        amax[piece] = magnitudes.unflatten(1, (groups, width)).amax(2)
    return amax


def _per_value(row_scales: Tensor, k: int, group_size: int) -> Tensor:
    return row_scales.repeat_interleave(_scales.block_width(k, group_size), dim=1)[:, :k]


def _saturated_quotients(x: Tensor, scales: Tensor) -> Tensor:
    return (x.float() / scales).clamp_(-_scales.LARGEST_CODE, _scales.LARGEST_CODE)


def block_amax(matrix: Tensor, block_size: Sequence[int]) -> Tensor:
    bn, bk = block_size
    return _group_amax(matrix, bk) if bn == 1 else _group_amax(_group_amax(matrix, bk).T, bn).T


def scales_for(amax: Tensor, scale_format: str, eps: float) -> Tensor:
    # On CUDA, division by a Python number would be a multiplication by its reciprocal.
    largest = amax.new_full((), _scales.LARGEST_CODE)
    scales = (amax.clamp(min=eps) / largest).clamp_(min=_scales.SMALLEST_SCALE)
    scales.masked_fill_(~amax.isfinite(), math.nan)
    return scales if scale_format == "fp32" else _scales.from_exponents(_scales.to_exponents(scales))


def encode(x: Tensor, row_scales: Tensor, group_size: int) -> Tensor:
    codes = _saturated_quotients(x, _per_value(row_scales, x.shape[1], group_size)).to(torch.float8_e4m3fn)
    # A NaN quotient's sign is the processor's choice. Asking a GPU whether there is one would wait for it.
    if not x.is_cpu or row_scales.isnan().any():
        codes.view(torch.uint8).masked_fill_(_per_value(row_scales.isnan(), x.shape[1], group_size), NAN_CODE)
    return codes


def decode(codes: Tensor, scales: Tensor, rows: slice, block_size: Sequence[int]) -> Tensor:
    """The float32 values of some rows of a matrix."""
    shape = _formats.weight_shape(codes)
    row_scales = _scales.of_rows(scales, rows, shape, block_size)
    return _formats.format_of(codes).widen(codes[rows]).float() * _per_value(
        row_scales, shape[1], block_size[1]
    )


def _quantize_matrix(
    matrix: Tensor, codes: Tensor, block_size: Sequence[int], scale_format: str, eps: float
) -> Tensor:
    """Fill `codes` and return the scales as `scale_format` stores them."""
    scales = scales_for(block_amax(matrix, block_size), scale_format, eps)
    for rows in row_pieces(matrix):
        codes[rows] = encode(
            matrix[rows], _scales.of_rows(scales, rows, matrix.shape, block_size), block_size[1]
        )
    if scale_format == "ue8m0":
        return _scales.pack(_scales.of_rows(scales, slice(0, len(matrix)), matrix.shape, block_size))
    return scales


def _dequantize_matrix(codes: Tensor, scales: Tensor, values: Tensor, block_size: Sequence[int]) -> None:
    for rows in row_pieces(values):
        values[rows] = decode(codes, scales, rows, block_size)


def quantize(
    x: Tensor, group_size: int, scale_format: str = "fp32", scale_layout: str = "row", eps: float = EPS
) -> tuple[Tensor, Tensor]:
    q = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    scales = _quantize_matrix(as_rows(x), as_rows(q), (1, group_size), scale_format, eps)
    return q, _scales.to_layout(scales.reshape(*x.shape[:-1], scales.shape[1]), scale_layout)


def encode_static(x: Tensor, scales: Tensor) -> Tensor:
    """Codes under scales that were not found from x: large values saturate, and Inf becomes NaN."""
    return _saturated_quotients(x, scales).masked_fill_(~x.isfinite(), math.nan).to(torch.float8_e4m3fn)


def quantize_static(x: Tensor, group_size: int, input_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize a matrix with a given scale for the whole of it."""
    scale = input_scale.float().reshape(1, 1)
    q = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    for rows in row_pieces(x):
        q[rows] = encode_static(x[rows], scale)
    return q, scale.expand(_scales.activation_shape(x.shape, group_size, packed=False))


def dequantize(q: Tensor, scales: Tensor, group_size: int, dtype: torch.dtype) -> Tensor:
    x = q.new_empty(q.shape, dtype=dtype)
    _dequantize_matrix(as_rows(q), as_rows(scales), as_rows(x), (1, group_size))
    return x


def quantize_weight(w: Tensor, block_size: Sequence[int], scale_format: str) -> tuple[Tensor, Tensor]:
    packed = scale_format == "ue8m0"
    q = w.new_empty(w.shape, dtype=torch.float8_e4m3fn)
    scales_shape = _scales.weight_shape(w.shape, block_size, packed)
    scales = w.new_empty(scales_shape, dtype=torch.int32 if packed else torch.float32)
    for matrix, codes, matrix_scales in matrices(w, q, scales):
        matrix_scales.copy_(_quantize_matrix(matrix, codes, block_size, scale_format, EPS))
    return q, scales


def dequantize_weight(q: Tensor, scales: Tensor, block_size: Sequence[int], dtype: torch.dtype) -> Tensor:
    w = q.new_empty(_formats.weight_shape(q), dtype=dtype)
    for codes, matrix_scales, values in matrices(q, scales, w):
        _dequantize_matrix(codes, matrix_scales, values, block_size)
    return w


def pack_ue8m0(scales: Tensor) -> Tensor:
    return _scales.pack(_scales.to_float(scales, scales.shape[-1]))


def tma_layout(out: Tensor, scales: Tensor) -> None:
    out.copy_(scales)
