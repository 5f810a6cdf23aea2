"""The typed and documented faces of the ops that prepare a weight once, when it is loaded."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _shards
from ._ops import ops


def requantize_weight(
    q: Tensor, scales: Tensor, block_size: Sequence[int], *, to: Sequence[int], scale_format: str = "fp32"
) -> tuple[Tensor, Tensor]:
    """Quantize a weight again, in another recipe. This rounds its values a second time.

    The bytes are those of `quantize_weight` on the fp32 values, which are never held whole.

    Args:
        q, scales, block_size: a weight `[N, K]` or `[E, N, K]`, as for `dequantize_weight`.
        to: the new block size.
        scale_format: of the new scales, as for `quantize_weight`. MXFP8 is `to=(1, 32)` with "ue8m0".
    """
    results: tuple[Tensor, Tensor] = ops.requantize_weight.default(
        q, scales, block_size, to=to, scale_format=scale_format
    )
    return results


def requantize_weight_ue8m0(
    q: Tensor, scales: Tensor, block_size: Sequence[int] = (128, 128)
) -> tuple[Tensor, Tensor]:
    """Quantize a weight again in the same blocks, with powers of two as scales. This rounds its values.

    Returns:
        Codes, and packed int32 scales with a row for each weight row.
    """
    results: tuple[Tensor, Tensor] = ops.requantize_weight_ue8m0.default(q, scales, block_size)
    return results


def shard_weight(
    q: Tensor, scales: Tensor, *, dim: int, rank: int, world_size: int, block_size: Sequence[int] = (128, 128)
) -> tuple[Tensor, Tensor, tuple[int, int]]:
    """Copy one of a weight's equal shards, changing no code and no scale.

    Where shards cut blocks, the block's side becomes its greatest common divisor with the shard's, and
    scales are repeated: K = 384 in two gives blocks of (128, 64).

    Args:
        q, scales, block_size: a weight `[N, K]` or `[E, N, K]`, as for `dequantize_weight`.
        dim: the dimension of q to split. `world_size` must divide it.
        rank: which shard, from 0.

    Returns:
        Codes, scales in the dtype they came in, and the block size to use with them, the same on every rank.
    """
    shard, shard_scales = ops.shard_weight.default(
        q, scales, dim=dim, rank=rank, world_size=world_size, block_size=block_size
    )
    return shard, shard_scales, _shards.block_size(q.shape, dim, world_size, block_size)


def to_fnuz(q: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The same values as `float8_e4m3fnuz` codes, for AMD's kernels. Both tensors may have any shape.

    The same bits mean half as much there, so scales are doubled, in their own dtype. -0 becomes 0, and NaN
    stays NaN. A scale too large to double in its dtype becomes Inf, or NaN if it is an exponent byte.
    """
    results: tuple[Tensor, Tensor] = ops.to_fnuz.default(q, scales)
    return results


def dequantize_mxfp4(blocks: Tensor, scales: Tensor, *, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """The values of an MXFP4 tensor: `value * scale` in fp32, rounded once to `dtype` (bf16, fp16 or fp32).

    Args:
        blocks: uint8 `[..., G, 16]`, two E2M1 values a byte, the low half first.
        scales: exponent bytes `[..., G]`, or the same scales in any other storage.

    Returns:
        `[..., 32 G]`.
    """
    values: Tensor = ops.dequantize_mxfp4.default(blocks, scales, dtype=dtype)
    return values


def pack_weight_scales(q: Tensor, scales: Tensor, block_size: Sequence[int] = (128, 128)) -> Tensor:
    """A weight's scales as packed int32, with a row for each weight row. Only q's shape is read.

    As in `pack_ue8m0`, a scale that is not a power of two is an error, except during graph capture.
    """
    packed: Tensor = ops.pack_weight_scales.default(q, scales, block_size)
    return packed


def unpack_weight_scales(q: Tensor, scales: Tensor, block_size: Sequence[int] = (128, 128)) -> Tensor:
    """A weight's scales, from any storage, as float32 with one for each block. Only q's shape is read."""
    unpacked: Tensor = ops.unpack_weight_scales.default(q, scales, block_size)
    return unpacked


def swizzle_scales(scales: Tensor) -> Tensor:
    """Reorder scales `[..., M, G]` into the atoms of 128 rows by 4 groups that Blackwell's MXFP8 MMA reads.

    Packed scales `[..., M, ceil(G / 4)]` give the same bytes as their exponent bytes do.

    Returns:
        Each matrix flat, in the dtype it came in, padded to whole atoms with zero bits.
    """
    swizzled: Tensor = ops.swizzle_scales.default(scales)
    return swizzled


def unswizzle_scales(swizzled: Tensor, rows: int, groups: int) -> Tensor:
    """Undo `swizzle_scales`: `[..., rows, groups]`, or `[..., rows, ceil(groups / 4)]` if packed."""
    scales: Tensor = ops.unswizzle_scales.default(swizzled, rows, groups)
    return scales
