"""`linear` and `moe` with MXFP4 weights, against Humming in each of its modes for the activations.

`moe`'s shape is experts x top-k x hidden x intermediate. Humming gets its slots sorted before the timing, and
fp8blk sorts them inside it. The floor reads as many bytes as the chosen weights' codes hold.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

import fp8blk
from fp8blk._command.bench import operands
from fp8blk._command.bench.contest import Case, Contest, Entrant, label
from fp8blk._command.bench.operands import OWN_CODES, SAME_CODES, dequantize, quantize, relative_error
from fp8blk._command.bench.timing import race

from .. import floors, humming_calls
from ..mixture import random_routing, rotated_routings, silu_mul
from . import Selection

BLOCK = (1, 32)
M, OTHER_M = (1, 16, 128, 4096), (3, 50, 600)
DENSE_SHAPES = [(4096, 7168), (7168, 2048), (24576, 1536)]
OTHER_DENSE_SHAPES = [(5120, 2880), (2048, 4096)]
# Qwen3-30B-A3B, and DeepSeek V4 Flash split over eight GPUs in two ways.
MOE_SHAPES = [(128, 8, 2048, 768), (256, 6, 4096, 256), (32, 6, 4096, 2048)]
OTHER_MOE_SHAPES = [(32, 4, 2880, 2880)]  # gpt-oss-20b

_E2M1_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
_TWICE_QUANTIZED = 2 * OWN_CODES


def cases(selection: Selection) -> Iterator[Case]:
    for op, contest, shapes in (
        ("MXFP4 linear", _linear_contest, selection.shapes(DENSE_SHAPES, OTHER_DENSE_SHAPES)),
        ("MXFP4 moe", _moe_contest, selection.shapes(MOE_SHAPES, OTHER_MOE_SHAPES)),
    ):
        for shape in shapes:
            for m in selection.m(M, OTHER_M):
                band = "M<=128" if m <= 128 else "M>128"
                yield Case(op, label(shape), m, band, partial(contest, m, *shape), race)


class _Weight(NamedTuple):
    codes: Tensor
    exponents: Tensor


@lru_cache(maxsize=2)
def _random_weight(*shape: int) -> _Weight:
    """Its three exponents keep products near unit size."""
    *rows, k = shape
    low = 126 - round(math.log2(4 * math.sqrt(k)))
    draw = partial(torch.randint, dtype=torch.uint8, device=operands.DEVICE)
    return _Weight(draw(256, (*rows, k // 2)), draw(low, low + 3, (*rows, k // 32)))


def _multiply(x: Tensor, codes: Tensor, exponents: Tensor) -> Tensor:
    halves = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2).int()
    scales = torch.exp2(exponents.float() - 127).repeat_interleave(32, dim=-1)
    return dequantize(*quantize(x)) @ (scales.new_tensor(_E2M1_VALUES)[halves] * scales).T


def _humming(
    prepare: Callable[[str], Callable[[int], Tensor]], error: Callable[[Tensor], float], tolerance: float
) -> list[Entrant]:
    prepared = cache(prepare)  # at the first call, so that a mode which fails is only reported
    return [
        Entrant(mode, "peer", lambda index, mode=mode: prepared(mode)(index), error, tolerance)
        for mode in humming_calls.MODES
    ]


def _linear_contest(m: int, n: int, k: int) -> Contest:
    w, x = _random_weight(n, k), operands.random_activations(m, k)
    copies = operands.copies_to_rotate(w.codes.numel())
    weights = [_Weight(*map(torch.clone, w)) for _ in range(copies)]
    error = partial(relative_error, _multiply(x, *w))
    entrants = [
        Entrant(
            "fp8blk", "ours", lambda i: fp8blk.linear(x, *weights[i], block_size=BLOCK), error, SAME_CODES
        ),
        *_humming(lambda mode: humming_calls.linear(mode, x, *w, copies), error, OWN_CODES),
        floors.read_only([copy.codes for copy in weights]),
    ]
    return Contest(entrants, copies, bytes_moved=w.codes.numel(), flops=2 * m * n * k)


def _moe_contest(tokens: int, experts: int, top_k: int, hidden: int, intermediate: int) -> Contest:
    w13, w2 = _random_weight(experts, 2 * intermediate, hidden), _random_weight(experts, hidden, intermediate)
    x = operands.random_activations(tokens, hidden)
    ids, weights = random_routing(x, experts, top_k)
    expert_bytes = 3 * hidden * intermediate // 2
    routings = rotated_routings(ids, experts, expert_bytes)
    expected = torch.zeros_like(x, dtype=torch.float32)
    for e in routings[-1].unique().tolist():
        rows, choices = (routings[-1] == e).nonzero(as_tuple=True)
        activations = silu_mul(_multiply(x[rows], w13.codes[e], w13.exponents[e]))
        products = _multiply(activations, w2.codes[e], w2.exponents[e])
        expected.index_add_(0, rows, products * weights[rows, choices, None])
    error = partial(relative_error, expected)

    def ours(index: int) -> Tensor:
        return fp8blk.moe(x, *w13, *w2, routings[index], weights, block_size=BLOCK)

    chosen_bytes = len(ids.unique()) * expert_bytes
    entrants = [
        Entrant("fp8blk", "ours", ours, error, OWN_CODES),
        *_humming(
            lambda mode: humming_calls.moe(mode, x, w13, w2, routings, weights), error, _TWICE_QUANTIZED
        ),
        floors.read_only(
            torch.cat([w13.codes.flatten(), w2.codes.flatten()]).split(chosen_bytes)[: len(routings)]
        ),
    ]
    return Contest(entrants, len(routings), bytes_moved=chosen_bytes, flops=4 * ids.numel() * expert_bytes)
