"""The dense products."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ... import _formats, _scales
from .pieces import as_rows, spans
from .quantizers import quantize, quantize_static

_PROMOTION_INTERVAL = 128
_TILE_M, _TILE_N = 512, 768


def _k_blocks(k: int, bk: int) -> Iterator[tuple[int, slice]]:
    """Each run of K that is summed before it is scaled, with its group."""
    for group, span in enumerate(spans(k, _scales.block_width(k, bk))):
        for block in spans(span.stop, _PROMOTION_INTERVAL, span.start):
            yield group, block


def _tile(a: Tensor, a_scales: Tensor, w: Tensor, w_scales: Tensor, bk: int) -> Tensor:
    """fp32 `a @ w.T`, from float32 scales for each row of both."""
    total = a_scales.new_zeros((a.shape[0], w.shape[0]))
    for group, block in _k_blocks(a.shape[1], bk):
        # 128 products of codes sum exactly in float64, so the order that BLAS picks does not matter.
        partial = (a[:, block].double() @ w[:, block].double().T).float()
        total += partial.mul_(torch.outer(a_scales[:, group], w_scales[:, group].contiguous()))
    return total


def gemm(
    a: Tensor,
    a_scales: Tensor,
    w: Tensor,
    w_scales: Tensor,
    bias: Tensor | None,
    block_size: Sequence[int],
    out_dtype: torch.dtype,
) -> Tensor:
    out = a.new_empty((a.shape[0], w.shape[0]), dtype=out_dtype)
    k, bk, widen = a.shape[1], block_size[1], _formats.format_of(w).widen
    group = _formats.given_group(a_scales, w, block_size)
    for rows in spans(a.shape[0], _TILE_M):
        row_scales = _scales.of_rows(a_scales, rows, a.shape, (1, group)).repeat_interleave(
            group // bk, dim=1
        )
        for columns in spans(w.shape[0], _TILE_N):
            column_scales = _scales.of_rows(w_scales, columns, (len(w), k), block_size)
            total = _tile(a[rows], row_scales, widen(w[columns]), column_scales, bk)
            out[rows, columns] = total if bias is None else total + bias[columns].float()
    return out


def bmm(
    a: Tensor,
    a_scales: Tensor,
    w: Tensor,
    w_scales: Tensor,
    bias: Tensor | None,
    block_size: Sequence[int],
    out_dtype: torch.dtype,
) -> Tensor:
    out = a.new_empty((*a.shape[:2], w.shape[1]), dtype=out_dtype)
    for g in range(w.shape[0]):
        matrix_bias = None if bias is None else bias.reshape(w.shape[:2])[g]
        out[:, g] = gemm(a[:, g], a_scales[:, g], w[g], w_scales[g], matrix_bias, block_size, out_dtype)
    return out


def linear(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    bias: Tensor | None,
    block_size: Sequence[int],
    scale_format: str,
    input_scale: Tensor | None,
) -> Tensor:
    group = _formats.activation_group(w, block_size)
    if input_scale is None:
        a, a_scales = quantize(as_rows(x), group, _scales.unpacked_format(scale_format))
    else:
        a, a_scales = quantize_static(as_rows(x), group, input_scale)
    if w.dim() == 3:
        a, a_scales = a.unflatten(0, x.shape[:2]), a_scales.unflatten(0, x.shape[:2])
        return bmm(a, a_scales, w, w_scales, bias, block_size, x.dtype)
    return gemm(a, a_scales, w, w_scales, bias, block_size, x.dtype).view(*x.shape[:-1], w.shape[0])
