"""Each op's results without their values: the shapes, dtypes and strides that the kernels give."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _scales, _shards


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


def gemm_silu_mul_quantize(
    a: Tensor, w: Tensor, block_size: Sequence[int], scale_format: str, scale_layout: str, **_: object
) -> tuple[Tensor, Tensor]:
    return _quantized(a, (a.shape[0], w.shape[0] // 2), block_size[1], scale_format, scale_layout)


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


def nothing(**_: object) -> None:
    """For the ops that write into `out`."""


def linear(x: Tensor, w: Tensor, **_: object) -> Tensor:
    return product(x, w, x.dtype)


def moe(x: Tensor, topk_ids: Tensor, combine: bool, **_: object) -> Tensor:
    return x.new_empty(x.shape if combine else (*topk_ids.shape, x.shape[1]))


def requantize_weight(q: Tensor, to: Sequence[int], scale_format: str, **_: object) -> tuple[Tensor, Tensor]:
    return quantize_weight(q, to, scale_format)


def requantize_weight_ue8m0(q: Tensor, block_size: Sequence[int], **_: object) -> tuple[Tensor, Tensor]:
    return quantize_weight(q, block_size, "ue8m0")


def shard_weight(
    q: Tensor, scales: Tensor, dim: int, rank: int, world_size: int, block_size: Sequence[int]
) -> tuple[Tensor, Tensor]:
    shape = _shards.shape(q.shape, dim, world_size)
    block = _shards.block_size(q.shape, dim, world_size, block_size)
    return q.new_empty(shape), scales.new_empty(
        _scales.weight_shape(shape, block, scales.dtype == torch.int32)
    )


def to_fnuz(q: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape, dtype=torch.float8_e4m3fnuz), scales.new_empty(scales.shape)


def dequantize_mxfp4(blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return blocks.new_empty((*blocks.shape[:-2], blocks.shape[-2] * 32), dtype=dtype)


def pack_weight_scales(q: Tensor, scales: Tensor, block_size: Sequence[int]) -> Tensor:
    return scales.new_empty(_scales.weight_shape(q.shape, block_size, packed=True), dtype=torch.int32)


def unpack_weight_scales(q: Tensor, scales: Tensor, block_size: Sequence[int]) -> Tensor:
    return scales.new_empty(_scales.weight_shape(q.shape, block_size, packed=False), dtype=torch.float32)


def swizzle_scales(scales: Tensor) -> Tensor:
    *batch, rows, columns = scales.shape
    return scales.new_empty((*batch, _scales.swizzled_length(rows, columns, scales.dtype)))


def unswizzle_scales(swizzled: Tensor, rows: int, groups: int) -> Tensor:
    return swizzled.new_empty(
        (*swizzled.shape[:-1], rows, _scales.unswizzled_columns(groups, swizzled.dtype))
    )
