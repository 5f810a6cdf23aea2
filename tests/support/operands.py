"""Builds operands without fp8blk, in every storage and with awkward strides."""

import math
from typing import NamedTuple

import torch

from support import oracle

FP8 = torch.float8_e4m3fn
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
SCALE_DTYPES = (*FLOATS, torch.float8_e8m0fnu, torch.uint8, torch.int32)


class Operand(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor
    values: torch.Tensor  # float64


def ones(*shape, device):
    return torch.full(shape, 0x38, dtype=torch.uint8, device=device).view(FP8)


def unit(*shape, device, block_size=(1, 128)):
    """Codes and scales that are all 1."""
    counts = map(oracle.blocks, shape[-2:], block_size)
    return ones(*shape, device=device), torch.ones(*shape[:-2], *counts, device=device)


def unit_weight(*shape, device):
    return unit(*shape, device=device, block_size=(128, 128))


def random_codes(*shape, device):
    return (torch.randn(shape, device=device) * 100).clamp(-448, 448).to(FP8)


def stored_as(scales, dtype, rows=None, bn=1):
    """float32 scales in another storage. Packed ones get a row for each of `rows` rows, and dirty spares."""
    if dtype == torch.int32:
        per_row = scales if bn == 1 else oracle.spread(scales, (rows, scales.shape[-1]), (bn, 1))
        return oracle.packed(per_row, spare=0xFF)
    if dtype in (torch.uint8, torch.float8_e8m0fnu):
        return oracle.exponent_bytes(scales).view(dtype)
    return scales.to(dtype)


def random_operand(*shape, device, block_size, scale_dtype=torch.float32):
    codes = random_codes(*shape, device=device)
    scales_shape = (*shape[:-2], *map(oracle.blocks, shape[-2:], block_size))
    scales = torch.tensor([2.0**-8, 2.0**-7, 2.0**-6], device=device)
    scales = scales[torch.randint(3, scales_shape, device=device)]
    if scale_dtype in FLOATS:
        scales = (scales * (1 + torch.rand_like(scales) / 2)).to(scale_dtype).float()
    stored = stored_as(scales, scale_dtype, shape[-2], block_size[0])
    return Operand(codes, stored, oracle.values(codes, scales, block_size))


def random_pair(a_shape, w_shape, device, block_size=(128, 128), scale_dtypes=(torch.float32,) * 2):
    """Activations, with their scales in the TMA layout, and a weight."""
    a = random_operand(*a_shape, device=device, block_size=(1, block_size[1]), scale_dtype=scale_dtypes[0])
    w = random_operand(*w_shape, device=device, block_size=block_size, scale_dtype=scale_dtypes[1])
    return a._replace(scales=restrided(a.scales, "tma")), w


STRIDINGS = ("contiguous", "tma", "transposed", "padded", "odd pitch", "misaligned", "every other")


def restrided(tensor, striding):
    """The same values with other strides. The gaps hold 0xFF bytes, which are NaN in every float type."""
    rows, columns = (1, 1, *tensor.shape)[-2:]
    row_stride, column_stride, offset = {
        "contiguous": (columns, 1, 0),
        "tma": (1, math.ceil(rows / 4) * 4, 0),
        "transposed": (1, rows, 0),
        "padded": (math.ceil(columns / 16) * 16 + 32, 1, 16),
        "odd pitch": (columns + 1 + columns % 2, 1, 0),
        "misaligned": (columns, 1, 1),
        "every other": (4 * columns, 2, 3),
    }[striding]
    strides, size = [row_stride, column_stride], max(rows * row_stride, columns * column_stride, 1)
    for batch in reversed(tensor.shape[:-2]):
        strides.insert(0, size)
        size *= max(batch, 1)
    storage = torch.full((size + offset + 64,), -1, device=tensor.device).to(oracle.bits(tensor).dtype)
    view = storage.as_strided(tensor.shape, strides[len(strides) - tensor.dim() :], offset)
    return view.copy_(oracle.bits(tensor)).view(tensor.dtype)


def spoil(operand, dead):
    """Makes the codes and scales of some rows NaN."""
    oracle.bits(operand.codes)[dead] = 0x7F
    oracle.bits(operand.scales)[dead] = 0xFF if operand.scales.element_size() == 1 else -1


def spoil_next_result(*shape, dtype, device):
    """Leaves NaN in the block that the allocator hands out next, where an old right answer might lie."""
    torch.full(shape, math.nan, dtype=dtype, device=device)


def hard_values(m, k, dtype):
    """Rows of ordinary values among rows that are zero, tiny, huge, not finite, or full of rounding ties."""
    info = torch.finfo(dtype)
    midpoints = (oracle.CODE_VALUES[:-1] + oracle.CODE_VALUES[1:]) / 2
    ties = midpoints[torch.randint(len(midpoints), (k,))] * torch.randn(k).sign()
    ties[::16] = 448

    def with_value(value):
        row = torch.randn(k)
        row[torch.randint(k, (1,))] = value
        return row

    kinds = [
        torch.randn(k),
        ties,
        ties * 0.37,  # near ties, which tell a division from a multiplication by the reciprocal
        ties * 3,
        torch.zeros(k),
        -torch.zeros(k),
        torch.randn(k).double() * info.tiny,
        torch.randn(k).double() * info.tiny * 300,
        torch.randn(k).double() * info.tiny * info.eps,
        (torch.rand(k).double() * 2 - 1) * info.max,
        torch.randn(k) * (torch.randn(k) * 3).exp().clamp(max=1e4),
        with_value(info.max),
        with_value(math.nan),
        with_value(-math.nan),
        with_value(math.inf),
        with_value(-math.inf),
    ]
    x = (torch.randn(m, k) * (torch.randn(m, 1) * 2).exp()).to(dtype)
    for row, kind in zip(range(m), kinds, strict=False):
        x[row] = kind.to(dtype)
    return x
