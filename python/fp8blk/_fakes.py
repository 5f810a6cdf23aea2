"""Each op's results without their values: the shapes, dtypes and strides that the kernels give."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _scales


def _quantized(
    x: Tensor, shape: Sequence[int], group_size: int, scale_format: str, scale_layout: str
) -> tuple[Tensor, Tensor]:
    packed = scale_format == "ue8m0"
    scales_shape = _scales.activation_shape(shape, group_size, packed)
    scales = _scales.empty_in_layout(x, scales_shape, torch.int32 if packed else torch.float32, scale_layout)
    return x.new_empty(shape, dtype=torch.float8_e4m3fn), scales


def quantize(
    x: Tensor, group_size: int, scale_format: str, scale_layout: str, **_: object
) -> tuple[Tensor, Tensor]:
    return _quantized(x, x.shape, group_size, scale_format, scale_layout)


def silu_mul_quantize(
    x: Tensor, group_size: int, scale_format: str, scale_layout: str, **_: object
) -> tuple[Tensor, Tensor]:
    return _quantized(x, (*x.shape[:-1], x.shape[-1] // 2), group_size, scale_format, scale_layout)


def rms_norm_quantize(
    x: Tensor, group_size: int, scale_format: str, scale_layout: str, **_: object
) -> tuple[Tensor, Tensor, Tensor]:
    return *_quantized(x, x.shape, group_size, scale_format, scale_layout), x.new_empty(x.shape)


def quantize_weight(w: Tensor, block_size: Sequence[int], scale_format: str) -> tuple[Tensor, Tensor]:
    packed = scale_format == "ue8m0"
    scales_shape = _scales.weight_shape(w.shape, block_size, packed)
    scales = w.new_empty(scales_shape, dtype=torch.int32 if packed else torch.float32)
    return w.new_empty(w.shape, dtype=torch.float8_e4m3fn), scales


def dequantize(q: Tensor, dtype: torch.dtype, **_: object) -> Tensor:
    return q.new_empty(q.shape, dtype=dtype)


def pack_ue8m0(scales: Tensor) -> Tensor:
    return scales.new_empty((*scales.shape[:-1], _scales.word_count(scales.shape[-1])), dtype=torch.int32)


def unpack_ue8m0(packed: Tensor, groups: int) -> Tensor:
    return packed.new_empty((*packed.shape[:-1], groups), dtype=torch.float32)


def tma_layout(scales: Tensor) -> Tensor:
    return _scales.empty_in_layout(scales, scales.shape, scales.dtype, "tma")


def product(a: Tensor, w: Tensor, out_dtype: torch.dtype, **_: object) -> Tensor:
    return a.new_empty((*a.shape[:-1], w.shape[-2]), dtype=out_dtype)


def linear(x: Tensor, w: Tensor, **_: object) -> Tensor:
    return product(x, w, x.dtype)


def moe(x: Tensor, topk_ids: Tensor, combine: bool, **_: object) -> Tensor:
    return x.new_empty(x.shape if combine else (*topk_ids.shape, x.shape[1]))
