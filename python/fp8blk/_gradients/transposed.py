"""A weight turned round for the input's gradient, which sums over the weight's rows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _scales

_ops = torch.ops.fp8blk


class Transposed(NamedTuple):
    """Codes `[..., K, N]` and their scales. If there are `row_scales` `[..., N]`, the gradient takes them."""

    codes: Tensor
    scales: Tensor
    block_size: tuple[int, int] = (128, 128)
    row_scales: Tensor | None = None


def _lies_transposed(w: Tensor) -> bool:
    """As GPT-2, gpt-oss and Llama 4 hold their weights. The quantizers are fast only along rows."""
    return w.stride(-2) == 1 and w.stride(-1) != 1


def quantize_both(w: Tensor, scale_format: str) -> tuple[Any, ...]:
    """The codes and scales of a master weight, and of its transpose."""
    if _lies_transposed(w):
        results = _ops._quantize_weight_both.default(w.mT, True, scale_format)
        return *results[2:], *results[:2]
    return tuple(_ops._quantize_weight_both.default(w, True, scale_format))


def quantize_plain(w: Tensor, scale_format: str) -> tuple[Tensor, ...]:
    if _lies_transposed(w):
        return tuple(_ops._quantize_weight_both.default(w.mT, False, scale_format)[2:])
    return tuple(_ops.quantize_weight.default(w, scale_format=scale_format))


def quantize_transposed(w: Tensor, scale_format: str) -> Transposed:
    codes, scales = quantize_plain(w.mT, scale_format)
    return Transposed(codes, scales)


def transpose(w: Tensor, scales: Tensor, block_size: Sequence[int]) -> Transposed:
    """A quantized weight's transpose, with the same values wherever the tensor cores can take them."""
    (n, k), (bn, bk) = w.shape[-2:], block_size
    one_row_of_blocks, one_column_of_blocks = bn == -1 or bn >= n, bk == -1 or bk >= k
    if w.dtype != torch.float8_e4m3fn or not (one_row_of_blocks or one_column_of_blocks or bn % 32 == 0):
        # The scales change too often along the sum. If they are powers of two, this only shifts the codes.
        values = _ops.dequantize_weight.default(w, scales, block_size)
        return quantize_transposed(values, "pow2")
    if scales.dtype != torch.float32:
        scales = _ops.unpack_weight_scales.default(w, scales, block_size)
    codes, height = _ops._transpose_codes.default(w), _scales.block_width(n, bn)
    if one_row_of_blocks or bn % 32 == 0:
        group = 128 if one_row_of_blocks else math.gcd(bn, 128)
        if group != bn:
            scales = scales[..., torch.arange(0, n, group, device=w.device) // height, :]
        return Transposed(codes, scales.mT.contiguous(), (bk, group))
    # Relative to the largest, so that small gradients do not fall under the quantizer's eps.
    largest = scales.abs().amax(-2, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    row_scales = (scales / largest)[..., torch.arange(n, device=w.device) // height, 0]
    block_scales = largest.expand(*w.shape[:-2], 1, _scales.block_count(n, 128)).contiguous()
    return Transposed(codes, block_scales, (-1, 128), row_scales)
