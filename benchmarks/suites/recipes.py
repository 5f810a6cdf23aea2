"""`linear` in MXFP8 against bf16, and with per-channel and per-tensor weights against `torch._scaled_mm`.

`_scaled_mm` keeps its default accumulation, and runs after SGLang's per-token quantizer (S+mm) or after a
Triton one (T+mm). A per-tensor weight may also meet one dynamic scale for all tokens (all+mm).
"""

# mypy: disable-error-code="no-untyped-def"

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

import fp8blk
from fp8blk._command.bench import dense, operands, peers
from fp8blk._command.bench.contest import Case, Contest, Entrant
from fp8blk._command.bench.operands import FP8, FP8_MAX, OWN_CODES, SAME_CODES, relative_error

from ..dense import OTHER_M, OTHER_SHAPES, SHAPES
from . import Selection

M = (1, 16, 32, 64, 128, 512, 4096)
_VALUES_A_PROGRAM = 2048


@dataclass(frozen=True)
class Recipe:
    block_size: tuple[int, int]
    scale_format: str = "fp32"
    static: bool = False


RECIPES = {
    "MXFP8": Recipe((1, 32), "ue8m0"),
    "channel": Recipe((1, -1)),
    "tensor": Recipe((-1, -1)),
    "static": Recipe((-1, -1), static=True),
}


def cases(selection: Selection) -> Iterator[Case]:
    for name, recipe in RECIPES.items():
        for n, k in selection.shapes(SHAPES, OTHER_SHAPES):
            for m in selection.m(M, OTHER_M):
                yield dense.case(name, m, n, k, partial(_contest, recipe, m, n, k))


def _quantized(x: Tensor, block_size: tuple[int, int], scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Codes, and float32 scales that are powers of two in groups of 32. Blocks must divide the matrix."""
    rows, columns = (size if side == -1 else side for size, side in zip(x.shape, block_size, strict=True))
    blocks = x.float().view(-1, rows, x.shape[1] // columns, columns)
    if scale is None:
        amax = blocks.abs().amax((1, 3), keepdim=True)
        scale = amax / torch.full_like(amax, FP8_MAX)
        if block_size[1] == 32:
            scale = ((scale.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    codes = (blocks / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8)
    return codes.view(x.shape), scale.expand_as(blocks)[:, 0, :, 0].contiguous()


def _values(codes: Tensor, scales: Tensor) -> Tensor:
    return (codes.float().unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1)


@dataclass(frozen=True)
class _Weight:
    bf16: Tensor
    codes: Tensor
    scales: Tensor
    stored_scales: Tensor
    """As a checkpoint holds them."""
    row_scales: Tensor
    """`[1, N]`, as `_scaled_mm` wants them beside per-token scales."""


@lru_cache(maxsize=1)
def _rotating_weights(n: int, k: int, block_size: tuple[int, int]) -> list[_Weight]:
    def weight() -> _Weight:
        bf16 = operands.random_activations(n, k) / math.sqrt(k)
        codes, scales = _quantized(bf16, block_size)
        stored = (scales.view(torch.int32) >> 23).byte() if block_size[1] == 32 else scales
        return _Weight(bf16, codes, scales, stored, scales[:, 0].expand(n).contiguous()[None])

    return [weight() for _ in range(operands.copies_to_rotate(n * k))]


def _contest(recipe: Recipe, m: int, n: int, k: int) -> Contest:
    weights, x = _rotating_weights(n, k, recipe.block_size), operands.random_activations(m, k)
    input_scale = x.float().abs().max() / FP8_MAX if recipe.static else None
    tokens = _values(*_quantized(x, (1, recipe.block_size[1]), input_scale))
    error = partial(relative_error, tokens @ _values(weights[-1].codes, weights[-1].scales).T)

    def ours(index: int) -> Tensor:
        w = weights[index]
        return fp8blk.linear(
            x,
            w.codes,
            w.stored_scales,
            block_size=recipe.block_size,
            scale_format=recipe.scale_format,
            input_scale=input_scale,
        )

    def peer(name: str, quantize: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Entrant:
        def call(index: int) -> Tensor:
            (a, a_scales), w = quantize(x), weights[index]
            w_scales = w.row_scales if a_scales.dim() == 2 else w.scales.view(())
            return torch._scaled_mm(a, w.codes.t(), a_scales, w_scales, out_dtype=torch.bfloat16)

        return Entrant(name, "peer", call, error, OWN_CODES)

    entrants = [Entrant("fp8blk", "ours", ours, error, SAME_CODES)]
    if input_scale is not None:
        entrants.append(peer("T+mm", partial(_with_scale, scale=input_scale)))
    elif recipe.block_size[1] == -1:
        entrants += [peer("S+mm", _sglang_per_token), peer("T+mm", _per_token)]
        if recipe.block_size[0] == -1:
            entrants.append(peer("all+mm", _per_tensor))
    entrants.append(Entrant("bf16", "bf16", lambda index: F.linear(x, weights[index].bf16), error, OWN_CODES))
    return Contest(entrants, len(weights), bytes_moved=n * k, flops=2 * m * n * k)


def _sglang_per_token(x: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = torch.empty_like(x, dtype=FP8), x.new_empty((len(x), 1), dtype=torch.float32)
    peers.sglang().sgl_per_token_quant_fp8(x, codes, scales)
    return codes, scales


@triton.jit
def _quantize_rows(x, codes, scales, K: tl.constexpr, LANES: tl.constexpr):
    column = tl.arange(0, LANES)
    index = tl.program_id(0).to(tl.int64) * K + column
    values = tl.load(x + index, mask=column < K, other=0.0).to(tl.float32)
    amax = tl.maximum(tl.max(tl.abs(values)), 1e-10)
    tl.store(codes + index, (values * (448.0 / amax)).to(tl.float8e4nv), mask=column < K)
    tl.store(scales + tl.program_id(0), amax / 448.0)


def _per_token(x: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = torch.empty_like(x, dtype=FP8), x.new_empty((len(x), 1), dtype=torch.float32)
    lanes = triton.next_power_of_2(x.shape[1])
    _quantize_rows[(len(x),)](x, codes, scales, x.shape[1], lanes, num_warps=min(max(lanes // 512, 1), 16))
    return codes, scales


@triton.jit
def _raise_scale(x, scale, count, VALUES: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    values = tl.load(x + index, mask=index < count, other=0.0).to(tl.float32)
    tl.atomic_max(scale, tl.max(tl.abs(values)) / 448.0, sem="relaxed")


@triton.jit
def _divide(x, codes, scale, count, VALUES: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    values = tl.load(x + index, mask=index < count).to(tl.float32)
    tl.store(codes + index, (values * (1.0 / tl.load(scale))).to(tl.float8e4nv), mask=index < count)


def _with_scale(x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    codes = torch.empty_like(x, dtype=FP8)
    _divide[(operands.ceil_div(x.numel(), _VALUES_A_PROGRAM),)](x, codes, scale, x.numel(), _VALUES_A_PROGRAM)
    return codes, scale


def _per_tensor(x: Tensor) -> tuple[Tensor, Tensor]:
    scale, values = x.new_zeros((), dtype=torch.float32), 4 * _VALUES_A_PROGRAM
    _raise_scale[(operands.ceil_div(x.numel(), values),)](x, scale, x.numel(), values, num_warps=8)
    return _with_scale(x, scale)
