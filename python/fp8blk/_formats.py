"""The formats that a weight's codes come in. A format is told by the codes' dtype.

Whatever differs between formats is asked of a `WeightFormat`, so a new one is one more entry of `FORMATS`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from . import _scales


@dataclass(frozen=True)
class WeightFormat:
    """How a weight's codes are stored, and what the products ask of them.

    Attributes:
        dtypes: those that its codes may have.
        codes_per_byte: neighbours along K share a byte, the first in the low bits.
        widen: gives the codes `[..., K]` as e4m3 numbers of the same values.
        block_size: the only one that the format has, or None if it has any.
        activation_group: the groups in which `linear` and `moe` quantize, or None for the weight's own `bk`.
    """

    name: str
    dtypes: tuple[torch.dtype, ...]
    codes_per_byte: int
    widen: Callable[[Tensor], Tensor]
    block_size: tuple[int, int] | None = None
    activation_group: int | None = None


def _e2m1_to_e4m3(pairs: Tensor) -> Tensor:
    pairs = pairs.view(torch.uint8)
    halves = torch.stack([pairs, pairs >> 4], dim=-1).flatten(-2)
    magnitudes = halves & 0b0111
    # 0x30 is e4m3's 0.5. That is E2M1's one subnormal; from 1 on, its bits need only a new bias.
    codes = torch.where(magnitudes < 2, magnitudes * 0x30, magnitudes * 4 + 0x30)
    return (codes | (halves & 0b1000) << 4).view(torch.float8_e4m3fn)


E4M3 = WeightFormat("FP8", (torch.float8_e4m3fn,), codes_per_byte=1, widen=lambda codes: codes)
MXFP4 = WeightFormat(
    "MXFP4",
    (torch.uint8, torch.float4_e2m1fn_x2),
    codes_per_byte=2,
    widen=_e2m1_to_e4m3,
    block_size=(1, 32),
    activation_group=128,
)
FORMATS = (E4M3, MXFP4)

_BY_DTYPE = {dtype: weight_format for weight_format in FORMATS for dtype in weight_format.dtypes}
DTYPES = tuple(_BY_DTYPE)


def format_of(w: Tensor) -> WeightFormat:
    return _BY_DTYPE[w.dtype]


def weight_shape(w: Tensor) -> tuple[int, ...]:
    """`[..., N, K]`, counted in codes and not in bytes."""
    return (*w.shape[:-1], w.shape[-1] * format_of(w).codes_per_byte)


def activation_group(w: Tensor, block_size: Sequence[int]) -> int:
    """The groups in which `linear` and `moe` quantize what they multiply by `w`."""
    return format_of(w).activation_group or block_size[1]


def given_group(a_scales: Tensor, w: Tensor, block_size: Sequence[int]) -> int:
    """The groups of activations that come quantized: the weight's `bk`, or the format's wider ones.

    The number of scales in a row tells which. A packed word does not say how many it holds, so packed scales
    are always for groups of `bk`.
    """
    wide = format_of(w).activation_group
    if wide is None or a_scales.dtype == torch.int32 or a_scales.dim() == 0:
        return block_size[1]
    return wide if a_scales.shape[-1] == _scales.block_count(weight_shape(w)[-1], wide) else block_size[1]
