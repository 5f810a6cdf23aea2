"""How scales are stored: their shapes, their strides and their bytes."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

FORMATS = ("fp32", "pow2", "ue8m0")
LAYOUTS = ("tma", "column", "row")
EXPONENT_BYTES = (torch.uint8, torch.float8_e8m0fnu)
LARGEST_CODE = 448.0
SMALLEST_SCALE = 2.0**-127
NAN_EXPONENT = 255
ATOM_ROWS = 128

_SMALLEST_SCALE_BITS = 0x00400000  # a subnormal, so exponent byte 0 is a special case
_NAN_BITS = 0x7FC00000
_MANTISSA_BITS = 23


def unpacked_format(scale_format: str) -> str:
    """The format that gives the same scales as float32."""
    return "pow2" if scale_format == "ue8m0" else scale_format


def block_count(size: int, block: int) -> int:
    return 1 if block == -1 else (size + block - 1) // block


def block_width(size: int, block: int) -> int:
    """A positive width that cuts `size` as `block` does, and is no wider than it need be."""
    return max(size if block == -1 else min(block, size), 1)


def word_count(groups: int) -> int:
    return (groups + 3) // 4


def activation_shape(shape: Sequence[int], group_size: int, packed: bool) -> tuple[int, ...]:
    groups = block_count(shape[-1], group_size)
    return (*shape[:-1], word_count(groups) if packed else groups)


def weight_shape(shape: Sequence[int], block_size: Sequence[int], packed: bool) -> tuple[int, ...]:
    *experts, n, k = shape
    rows = n if packed else block_count(n, block_size[0])
    return activation_shape((*experts, rows, k), block_size[1], packed)


def atom_width(dtype: torch.dtype) -> int:
    """The elements across one of Blackwell's atoms, which holds four groups."""
    return 1 if dtype == torch.int32 else 4


def swizzled_length(rows: int, columns: int, dtype: torch.dtype) -> int:
    width = atom_width(dtype)
    return block_count(rows, ATOM_ROWS) * ATOM_ROWS * block_count(columns, width) * width


def unswizzled_columns(groups: int, dtype: torch.dtype) -> int:
    return word_count(groups) if dtype == torch.int32 else groups


def empty_in_layout(like: Tensor, shape: Sequence[int], dtype: torch.dtype, layout: str) -> Tensor:
    if layout == "row" or len(shape) == 1:
        return like.new_empty(shape, dtype=dtype)
    *batch, rows, columns = shape
    # Arithmetic and no branch, so that a symbolic M stays symbolic.
    column_stride = (rows + 3) // 4 * 4 if layout == "tma" else rows
    strides = [1, column_stride]
    stride = columns * column_stride
    for size in reversed(batch):
        strides.insert(0, stride)
        stride = stride * size
    return like.new_empty_strided(shape, strides, dtype=dtype)


def to_layout(scales: Tensor, layout: str) -> Tensor:
    return empty_in_layout(scales, scales.shape, scales.dtype, layout).copy_(scales)


def to_exponents(scales: Tensor) -> Tensor:
    """The exponent byte of the least power of two >= each float32 scale, and 255 for NaN."""
    bits = scales.view(torch.int32)
    exponents = (bits + (1 << _MANTISSA_BITS) - 1) >> _MANTISSA_BITS
    exponents.masked_fill_(bits <= _SMALLEST_SCALE_BITS, 0).masked_fill_(scales.isnan(), NAN_EXPONENT)
    return exponents.to(torch.uint8)


def from_exponents(exponents: Tensor) -> Tensor:
    bits = exponents.to(torch.int32) << _MANTISSA_BITS
    bits.masked_fill_(exponents == 0, _SMALLEST_SCALE_BITS).masked_fill_(exponents == NAN_EXPONENT, _NAN_BITS)
    return bits.view(torch.float32)


def pack(scales: Tensor) -> Tensor:
    exponents = F.pad(to_exponents(scales), (0, -scales.shape[-1] % 4)).to(torch.int32)
    words = sum((exponents[..., byte::4] << 8 * byte for byte in range(1, 4)), exponents[..., ::4])
    return words.contiguous()


def unpack(packed: Tensor, groups: int) -> Tensor:
    exponents = torch.stack([packed >> 8 * byte & 0xFF for byte in range(4)], dim=-1)
    return from_exponents(exponents.flatten(-2)[..., :groups].contiguous())


def to_float(scales: Tensor, groups: int) -> Tensor:
    """The float32 value of scales in any storage; `groups` says how many a packed row holds."""
    if scales.dtype == torch.int32:
        return unpack(scales, groups)
    if scales.dtype in EXPONENT_BYTES:
        return from_exponents(scales.view(torch.uint8))
    return scales.float()


def from_float(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """float32 scales in another storage, which must be able to hold them."""
    if dtype == torch.int32:
        return pack(scales)
    if dtype in EXPONENT_BYTES:
        return to_exponents(scales).view(dtype)
    return scales.to(dtype)


def of_rows(scales: Tensor, rows: slice, shape: Sequence[int], block_size: Sequence[int]) -> Tensor:
    """float32 `[rows, G]`: the scales of some rows of a matrix of codes with this shape."""
    n, k = shape
    height = block_width(n, block_size[0])
    blocks = torch.arange(rows.start, rows.stop, rows.step or 1, device=scales.device) // height
    if scales.dtype == torch.float8_e8m0fnu:
        scales = scales.view(torch.uint8)
    stored_rows = blocks * height if scales.dtype == torch.int32 else blocks
    return to_float(scales[stored_rows], block_count(k, block_size[1]))
