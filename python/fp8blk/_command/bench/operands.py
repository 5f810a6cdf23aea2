"""Random operands and reference results, in plain PyTorch so that no entrant is its own judge."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

DEVICE = "cuda"
BLOCK = 128
FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
ROTATION_BYTES = 200_000_000

SAME_CODES = 3e-3
"""Tolerance where only the rounding of a bf16 result separates an entrant from the reference."""
OWN_CODES = 5e-2
"""Tolerance where an entrant quantizes in its own way, or not at all: e4m3 rounding is 2.7e-2."""

_CODE_DEVIATION = FP8_MAX / 4  # The largest of a block's normal values is about four deviations.


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def copies_to_rotate(nbytes: int) -> int:
    # The cap leaves only operands under 400 KB in L2, and keeps graphs quick to capture.
    return min(ceil_div(ROTATION_BYTES, nbytes), 512)


def random_activations(*shape: int, device: str | None = None) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device or DEVICE)


def random_codes(*shape: int, device: str | None = None) -> Tensor:
    """Normal values that fill the e4m3 range. Zeros would draw less power and run faster."""
    codes = torch.empty(shape, dtype=FP8, device=device or DEVICE)
    for part in codes.view(-1).split(2**27):
        part.copy_(
            random_activations(len(part), device=device).mul_(_CODE_DEVIATION).clamp_(-FP8_MAX, FP8_MAX)
        )
    return codes


def random_scales(codes: Tensor) -> Tensor:
    """Block scales that differ enough to expose a misread one, and keep products near unit size."""
    *stack, n, k = codes.shape
    scales = torch.rand((*stack, ceil_div(n, BLOCK), ceil_div(k, BLOCK)), device=codes.device)
    return (scales + 0.5) / (_CODE_DEVIATION * math.sqrt(k))


@dataclass(frozen=True)
class Weight:
    """One weight. The forms that only some entrants take are made once, outside the timing."""

    codes: Tensor
    scales: Tensor

    def dequantized(self) -> Tensor:
        return dequantize(self.codes, self.scales.repeat_interleave(BLOCK, dim=0)[: len(self.codes)])

    @cached_property
    def bf16(self) -> Tensor:
        return self.dequantized().bfloat16()

    @cached_property
    def padded_scales(self) -> Tensor:
        return F.pad(self.scales, (0, -self.scales.shape[1] % 4))


@lru_cache(maxsize=4)
def rotating_weights(n: int, k: int) -> list[Weight]:
    stack = random_codes(copies_to_rotate(n * k), n, k)
    weights = [Weight(codes, random_scales(codes)) for codes in stack]
    for weight in weights:
        # Made now: at first use they would be captured in the graph, and timed.
        _ = weight.bf16, weight.padded_scales
    return weights


def empty_scales(*shape: int, like: Tensor, align: int = 4, dtype: torch.dtype = torch.float32) -> Tensor:
    """Column-major `[..., M, G]` scales whose columns are `align` rows apart, or a multiple of it."""
    *stack, m, groups = shape
    return like.new_empty((*stack, groups, round_up(m, align)), dtype=dtype).mT[..., :m, :]


def column_major(scales: Tensor, align: int = 4) -> Tensor:
    return empty_scales(*scales.shape, like=scales, align=align).copy_(scales)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    k = x.shape[-1]
    groups = F.pad(x.float(), (0, -k % BLOCK)).unflatten(-1, (-1, BLOCK))
    amax = groups.abs().amax(-1).clamp_min(1e-10)
    scales = amax / torch.full_like(amax, FP8_MAX)  # CUDA would multiply by a Python number's inverse.
    codes = (groups / scales[..., None]).clamp(-FP8_MAX, FP8_MAX).flatten(-2)[..., :k]
    return codes.contiguous().to(FP8), column_major(scales)


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    if scales.dtype == torch.int32:
        exponents = torch.stack([(scales >> shift) & 0xFF for shift in (0, 8, 16, 24)], dim=-1)
        scales = torch.exp2(exponents.flatten(-2).float() - 127)
    return codes.float() * scales.repeat_interleave(BLOCK, dim=-1)[..., : codes.shape[-1]]


def relative_error(expected: Tensor, result: Tensor) -> float:
    if result.shape != expected.shape:
        return math.inf
    return float((result.float() - expected).norm() / expected.norm())
