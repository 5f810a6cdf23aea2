"""DeepGEMM's casts, with its arithmetic and so its bytes: amax is at least 1e-4, and values are multiplied
by the scale's reciprocal. Like DeepGEMM's they are plain PyTorch; `fp8blk.quantize` is the fast way."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .... import _scales

__all__ = [
    "align",
    "cast_back_from_fp4",
    "cast_back_from_fp8",
    "ceil_div",
    "ceil_to_ue8m0",
    "pack_ue8m0_to_int",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_custom_dims_cast_to_fp8",
    "per_token_cast_to_fp4",
    "per_token_cast_to_fp8",
    "transpose_packed_fp4",
    "unpack_ue8m0_from_int",
]

_LEAST_AMAX = 1e-4
_E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def ceil_div(x: int, y: int) -> int:
    """`x / y`, rounded up."""
    return -(-x // y)


def align(x: int, y: int) -> int:
    """`x`, rounded up to a multiple of `y`."""
    return ceil_div(x, y) * y


def ceil_to_ue8m0(x: Tensor) -> Tensor:
    """The least power of two >= each magnitude, from 2**-126 to 2**127, in float32."""
    return _scales.from_exponents(_scales.to_exponents(x.float().abs()).clamp(1, 254))


def pack_ue8m0_to_int(x: Tensor) -> Tensor:
    """`fp8blk.pack_ue8m0`."""
    packed: Tensor = torch.ops.fp8blk.pack_ue8m0(x)
    return packed


def unpack_ue8m0_from_int(packed_sf: Tensor) -> Tensor:
    """Four float32 scales an int32. Unlike `fp8blk.unpack_ue8m0` it reads byte 0 as 0, and 255 as Inf."""
    return (packed_sf.contiguous().view(torch.uint8).int() << 23).view(torch.float32)


def _to_e2m1(values: Tensor) -> Tensor:
    """A code in each int8. A tie goes towards zero, and zero has no sign."""
    magnitudes = torch.bucketize(values.abs(), values.new_tensor(_E2M1_MIDPOINTS))
    return (magnitudes + 8 * ((values < 0) & (magnitudes > 0))).to(torch.int8)


def _cast(x: Tensor, block_dims: Sequence[int], use_ue8m0: bool, fp4: bool = False) -> tuple[Tensor, Tensor]:
    values = x.float()
    scales = values.abs().amax(tuple(block_dims), keepdim=True).clamp(min=_LEAST_AMAX) / (6 if fp4 else 448)
    scales = ceil_to_ue8m0(scales) if use_ue8m0 else scales
    values = values * scales.reciprocal()
    return _to_e2m1(values) if fp4 else values.to(torch.float8_e4m3fn), scales


def _cast_matrix(
    function: str, x: Tensor, rows: int, columns: int, use_ue8m0: bool, fp4: bool = False
) -> tuple[Tensor, Tensor]:
    if x.dim() != 2:
        raise ValueError(f"deep_gemm.{function}: x has shape {tuple(x.shape)}, expected a matrix; reshape it")
    if min(rows, columns) < 1:
        raise ValueError(f"deep_gemm.{function}: gran_k is {min(rows, columns)}, expected a positive size")
    (m, n), down, across = x.shape, ceil_div(x.shape[0], rows), ceil_div(x.shape[1], columns)
    blocks = F.pad(x, (0, across * columns - n, 0, down * rows - m)).reshape(down, rows, across, columns)
    codes, scales = _cast(blocks, (1, 3), use_ue8m0, fp4)
    return codes.reshape(down * rows, across * columns)[:m, :n].contiguous(), scales.reshape(down, across)


def _cast_tokens(
    function: str, x: Tensor, use_ue8m0: bool, gran_k: int, packs: bool, fp4: bool = False
) -> tuple[Tensor, Tensor]:
    if packs and not use_ue8m0:
        raise ValueError(
            f"deep_gemm.{function}: use_ue8m0 is False, expected True with use_packed_ue8m0; "
            "only powers of two can be packed"
        )
    codes, scales = _cast_matrix(function, x, 1, gran_k, use_ue8m0, fp4)
    return codes, _scales.pack(scales) if packs else scales


def _in_pairs(function: str, codes: Tensor) -> Tensor:
    if codes.shape[1] % 2:
        raise ValueError(
            f"deep_gemm.{function}: a row would have {codes.shape[1]} values, expected an even count"
        )
    return (codes[:, 0::2] | codes[:, 1::2] << 4).contiguous()


def _apart(pairs: Tensor) -> Tensor:
    return torch.stack((pairs & 15, pairs >> 4 & 15), -1).flatten(1)


def per_token_cast_to_fp4(
    x: Tensor, use_ue8m0: bool = False, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    """`per_token_cast_to_fp8` for E2M1 codes, two in an int8 with the low half first."""
    codes, scales = _cast_tokens("per_token_cast_to_fp4", x, use_ue8m0, gran_k, use_packed_ue8m0, fp4=True)
    return _in_pairs("per_token_cast_to_fp4", codes), scales


def transpose_packed_fp4(a: Tensor) -> Tensor:
    """Such codes of a matrix, `[M, N / 2]`, as those of its transpose, `[N, M / 2]`."""
    return _in_pairs("transpose_packed_fp4", _apart(a).T)


def per_token_cast_to_fp8(
    x: Tensor, use_ue8m0: bool = False, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    """Codes of a matrix, and a scale for each `gran_k` values of a row."""
    return _cast_tokens("per_token_cast_to_fp8", x, use_ue8m0, gran_k, use_packed_ue8m0)


def cast_back_from_fp8(
    x_fp8: Tensor, sf: Tensor, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> Tensor:
    """The float32 values that the results of `per_token_cast_to_fp8` stand for."""
    scales = unpack_ue8m0_from_int(sf) if use_packed_ue8m0 else sf
    return x_fp8.float() * scales.repeat_interleave(gran_k, dim=1)[:, : x_fp8.shape[1]]


def cast_back_from_fp4(
    packed: Tensor, sf: Tensor, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> Tensor:
    """The same for `per_token_cast_to_fp4`."""
    codes = _apart(packed)
    magnitudes = packed.new_tensor(_E2M1_VALUES, dtype=torch.float32)[(codes & 7).int()]
    return cast_back_from_fp8(torch.where(codes > 8, -magnitudes, magnitudes), sf, gran_k, use_packed_ue8m0)


def per_channel_cast_to_fp8(x: Tensor, use_ue8m0: bool = False, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    """Codes of a matrix, and a scale for each `gran_k` values of a column."""
    return _cast_matrix("per_channel_cast_to_fp8", x, gran_k, 1, use_ue8m0)


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool = False, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    """Codes of a matrix, and a scale for each square block of side `gran_k`."""
    return _cast_matrix("per_block_cast_to_fp8", x, gran_k, gran_k, use_ue8m0)


def per_custom_dims_cast_to_fp8(
    x: Tensor, dims: Sequence[int], use_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    """Codes, and a scale for each index along `dims`."""
    codes, scales = _cast(x, [dim for dim in range(x.dim()) if dim not in dims], use_ue8m0)
    return codes, scales.squeeze()
