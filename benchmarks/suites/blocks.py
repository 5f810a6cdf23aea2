"""`linear` and `moe` in other block sizes, against our own in 128 x 128 on the same codes.

Weights with power-of-two scales go through `prepare_weight` first, unless the recipe's name says "raw".
"tiny rows" is MXFP8 with rows that must keep scales of their own. A shape of `moe` is experts x top-k x
hidden x intermediate.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import torch
from torch import Tensor

import fp8blk
from fp8blk._command.bench import dense, operands
from fp8blk._command.bench.contest import Case, Contest, Entrant, label
from fp8blk._command.bench.operands import FP8_MAX, OWN_CODES, ceil_div, relative_error
from fp8blk._command.bench.results import Role
from fp8blk._command.bench.timing import race

from ..mixture import random_routing, silu_mul
from . import Selection

LINEAR_SHAPES = [(4096, 7168), (7168, 2048)]
MOE_SHAPES = [(128, 8, 2048, 768), (256, 6, 4096, 256)]
M = (16, 256, 4096)
BASELINE = "128x128"

_CHECKED_ROWS = 16

BlockSize = tuple[int, int]


@dataclass(frozen=True)
class Recipe:
    block_size: BlockSize
    powers_of_two: bool = False
    prepared: bool = False
    tiny_rows: bool = False


RECIPES = {
    BASELINE: Recipe((128, 128)),
    "MXFP8": Recipe((1, 32), powers_of_two=True, prepared=True),
    "32x32": Recipe((32, 32), powers_of_two=True, prepared=True),
    "tiny rows": Recipe((1, 32), powers_of_two=True, prepared=True, tiny_rows=True),
    "MXFP8 raw": Recipe((1, 32), powers_of_two=True),
    "32x32 fp32": Recipe((32, 32)),
    "128x64": Recipe((128, 64)),
    "128x32": Recipe((128, 32)),
    "1x128": Recipe((1, 128)),
    "channel": Recipe((1, -1)),
}


def cases(selection: Selection) -> Iterator[Case]:
    for name in list(RECIPES)[1:]:
        for n, k in selection.shapes(LINEAR_SHAPES):
            for m in selection.m(M):
                yield dense.case(f"linear {name}", m, n, k, partial(linear_contest, [name], m, n, k))
        for shape in selection.shapes(MOE_SHAPES):
            for m in selection.m(M):
                yield Case(
                    f"moe {name}", label(shape), m, f"M={m}", partial(moe_contest, [name], m, *shape), race
                )


@dataclass(frozen=True)
class _Stack:
    codes: Tensor
    scales: Tensor
    block_size: BlockSize

    def values(self, index: int) -> Tensor:
        codes, scales = self.codes[index], self.scales[index]
        factors = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales
        for dim, (side, size) in enumerate(zip(self.block_size, codes.shape, strict=True)):
            factors = factors.repeat_interleave(size if side == -1 else side, dim).narrow(dim, 0, size)
        return codes.float() * factors


@lru_cache(maxsize=2)
def _codes(*shape: int) -> Tensor:
    return operands.random_codes(*shape)


@lru_cache(maxsize=4)
def _stack(recipe: Recipe, count: int, n: int, k: int) -> tuple[_Stack, _Stack]:
    """Weights as they come, and as they are multiplied."""
    codes = _codes(count, n, k)
    blocks = (
        1 if side == -1 else ceil_div(size, side)
        for side, size in zip(recipe.block_size, (n, k), strict=True)
    )
    scales = (torch.rand((count, *blocks), device=codes.device) + 0.5) * 4 / (FP8_MAX * math.sqrt(k))
    if recipe.tiny_rows:
        scales[:, ::1000] *= 2.0**-20
    given = _Stack(
        codes, (scales.view(torch.int32) >> 23).byte() if recipe.powers_of_two else scales, recipe.block_size
    )
    if not recipe.prepared:
        return given, given
    return given, _Stack(*fp8blk.prepare_weight(given.codes, given.scales, given.block_size))


def _entrant(name: str, call: Callable[[int], Tensor], expected: Tensor, tolerance: float) -> Entrant:
    role: Role = "peer" if name == BASELINE else "ours"
    return Entrant(name, role, call, lambda out: relative_error(expected, out[-_CHECKED_ROWS:]), tolerance)


def _scale_format(recipe: Recipe) -> str:
    return "ue8m0" if recipe.powers_of_two else "fp32"


def linear_contest(names: Sequence[str], m: int, n: int, k: int) -> Contest:
    x, copies = operands.random_activations(m, k), operands.copies_to_rotate(n * k)

    def entrant(name: str) -> Entrant:
        given, w = _stack(RECIPES[name], copies, n, k)
        linear = partial(fp8blk.linear, x, block_size=w.block_size, scale_format=_scale_format(RECIPES[name]))
        expected = x[-_CHECKED_ROWS:].float() @ given.values(-1).T
        return _entrant(name, lambda index: linear(w.codes[index], w.scales[index]), expected, OWN_CODES)

    return Contest([*map(entrant, (*names, BASELINE))], copies, bytes_moved=n * k, flops=2 * m * n * k)


def moe_contest(names: Sequence[str], m: int, experts: int, top_k: int, hidden: int, inner: int) -> Contest:
    x = operands.random_activations(m, hidden)
    ids, weights = random_routing(x, experts, top_k)

    def entrant(name: str) -> Entrant:
        given13, w13 = _stack(RECIPES[name], experts, 2 * inner, hidden)
        given2, w2 = _stack(RECIPES[name], experts, hidden, inner)
        tokens, last_ids, last_weights = (part[-_CHECKED_ROWS:] for part in (x.float(), ids, weights))
        expected = torch.zeros_like(tokens)
        for e in last_ids.unique().tolist():
            shares = (last_weights * (last_ids == e)).sum(1, keepdim=True)
            expected += silu_mul(tokens @ given13.values(e).T) @ given2.values(e).T * shares
        operands = x, w13.codes, w13.scales, w2.codes, w2.scales, ids, weights
        moe = partial(
            fp8blk.moe, *operands, block_size=w2.block_size, scale_format=_scale_format(RECIPES[name])
        )
        return _entrant(name, lambda _: moe(), expected, 2 * OWN_CODES)  # it quantizes twice

    expert_bytes = 3 * hidden * inner
    return Contest(
        [*map(entrant, (*names, BASELINE))],
        bytes_moved=len(ids.unique()) * expert_bytes,
        flops=2 * ids.numel() * expert_bytes,
    )
