"""`masked_gemm` and `grouped_gemm` against DeepGEMM. Shapes are E x N x K; M is an expert's mean rows."""

import random
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import fp8blk
from fp8blk._command.bench import operands
from fp8blk._command.bench.contest import Case, Contest, Entrant, label
from fp8blk._command.bench.operands import OWN_CODES, SAME_CODES, Weight, relative_error
from fp8blk._command.bench.timing import race

from .. import floors, peer_calls
from ..mixture import rotating_experts
from . import Selection

SHAPES = [(32, 4096, 7168), (32, 7168, 2048), (128, 1536, 2048), (128, 2048, 768)]
OTHER_SHAPES = [(16, 3072, 4096), (256, 512, 7168)]  # Qwen3-235B and DeepSeek-V3 on one of eight ranks
ALIGNMENT = 128  # Of each expert's first row in DeepGEMM's contiguous layout


def cases(selection: Selection) -> Iterator[Case]:
    for shape in selection.shapes(SHAPES, OTHER_SHAPES):
        for op in ("masked_gemm", "grouped_gemm"):
            for mean in selection.m((4, 32, 256), (9, 100)):
                band = "rows<=32" if mean <= 32 else "rows>32"
                yield Case(op, label(shape), mean, band, partial(_contest, op, mean, *shape), race)


def _contest(op: str, mean: int, experts: int, n: int, k: int) -> Contest:
    weights = rotating_experts(experts, n, k)
    sizes = random.Random(mean).choices(range(mean // 2, mean + mean // 2 + 1), k=experts)
    x = operands.random_activations(experts, operands.round_up(max(sizes), ALIGNMENT), k)
    counts = torch.tensor(sizes, dtype=torch.int32, device=x.device)
    place = torch.arange(x.shape[1], device=x.device)
    live = place < counts[:, None]
    a, a_scales = operands.quantize(x[live])
    products = zip(
        operands.dequantize(a, a_scales).split(sizes), weights[-1].codes, weights[-1].scales, strict=True
    )
    expected = torch.cat([rows @ Weight(codes, scales).dequantized().T for rows, codes, scales in products])

    def error_of(rows: Tensor | slice) -> Callable[[Tensor], float]:
        return lambda out: relative_error(expected, out[rows])

    if op == "masked_gemm":
        a, a_scales = peer_a, peer_scales = operands.quantize(x)
        our_error = peer_error = error_of(live)
    else:
        offsets = counts.cumsum(0, dtype=torch.int32)
        padded = place < ((counts + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT)[:, None]
        peer_a, peer_scales = operands.quantize(x[padded])
        row_ids = torch.where(live, torch.arange(experts, device=x.device)[:, None], -1)[padded].int()
        our_error, peer_error = error_of(slice(None)), error_of(row_ids >= 0)

    def ours(index: int) -> Tensor:
        w = weights[index]
        if op == "masked_gemm":
            return fp8blk.masked_gemm(a, a_scales, w.codes, w.scales, counts, expected_m=mean)
        return fp8blk.grouped_gemm(a, a_scales, w.codes, w.scales, offsets)

    def deep_gemm(index: int, pdl: bool) -> Tensor:
        if op == "masked_gemm":
            return peer_calls.deep_gemm_masked(peer_a, peer_scales, weights[index], counts, mean, pdl=pdl)
        return peer_calls.deep_gemm_contiguous(peer_a, peer_scales, weights[index], row_ids, pdl=pdl)

    entrants = [
        Entrant("fp8blk", "ours", ours, our_error, SAME_CODES),
        Entrant("D", "peer", partial(deep_gemm, pdl=False), peer_error, OWN_CODES),
        Entrant("D+pdl", "peer", partial(deep_gemm, pdl=True), peer_error, OWN_CODES),
        floors.read_only([w.codes for w in weights]),
    ]
    return Contest(entrants, len(weights), bytes_moved=experts * n * k, flops=2 * sum(sizes) * n * k)
