"""The host's time for an eager `fp8blk.linear` or `torch.ops.fp8blk.gemm`, beside bf16 `F.linear`."""

import statistics
import time
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import fp8blk
from fp8blk._command.bench import operands
from fp8blk._command.bench.contest import Case, Contest, Entrant, label
from fp8blk._command.bench.operands import OWN_CODES, SAME_CODES, relative_error
from fp8blk._command.bench.results import Outcome
from fp8blk._command.bench.timing import ROUNDS, checked_outcomes, interleaved

from . import Selection

HOST_CALLS = 200  # Far fewer launches than CUDA's queue holds, so that no call waits for the GPU.


def cases(selection: Selection) -> Iterator[Case]:
    for op in ("linear", "gemm"):
        for n, k in selection.shapes([(2112, 7168), (7168, 2048)]):
            for m in selection.m((1, 16, 64)):
                yield Case(
                    f"host {op}", label((n, k)), m, "all", partial(_contest, op, m, n, k), race_on_host
                )


def _contest(op: str, m: int, n: int, k: int) -> Contest:
    weights = operands.rotating_weights(n, k)
    codes, scales, bf16 = zip(*((w.codes, w.scales, w.bf16) for w in weights), strict=True)
    x = operands.random_activations(m, k)
    a, a_scales = operands.quantize(x)
    error = partial(relative_error, operands.dequantize(a, a_scales) @ weights[-1].dequantized().T)

    def linear(index: int) -> Tensor:
        return fp8blk.linear(x, codes[index], scales[index])

    def gemm(index: int) -> Tensor:
        return torch.ops.fp8blk.gemm(a, a_scales, codes[index], scales[index])

    entrants = [
        Entrant("fp8blk", "ours", linear if op == "linear" else gemm, error, SAME_CODES),
        Entrant("bf16", "bf16", lambda index: F.linear(x, bf16[index]), error, OWN_CODES),
    ]
    return Contest(entrants, len(weights))


def race_on_host(contest: Contest) -> list[Outcome]:
    """Host time of one eager call of each entrant."""
    outcomes = checked_outcomes(contest, lambda entrant, _: entrant.call(-1))
    right = [(e, o) for e, o in zip(contest.entrants, outcomes, strict=False) if o.status == "ok"]
    samples: list[list[float]] = [[] for _ in right]
    for index in interleaved(len(right), 1 + ROUNDS):
        call = right[index][0].call
        torch.cuda.synchronize()
        start = time.perf_counter()
        for step in range(HOST_CALLS):
            call(step % contest.copies)
        samples[index].append((time.perf_counter() - start) * 1e6 / HOST_CALLS)
    for (_, outcome), microseconds in zip(right, samples, strict=True):
        outcome.value = statistics.median(microseconds[1:])
    return outcomes
