"""The host's time for an eager `fp8blk.linear` or `torch.ops.fp8blk.gemm`, beside bf16 `F.linear`."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import fp8blk
from fp8blk._command.bench.contest import Case, Contest, Entrant, Selection, label
from fp8blk._command.bench.operands import (
    OWN_CODES,
    SAME_CODES,
    dequantize,
    quantize,
    random_activations,
    relative_error,
    rotating_weights,
)
from fp8blk._command.bench.timing import race_on_host


def cases(selection: Selection) -> Iterator[Case]:
    for op in ("linear", "gemm"):
        for n, k in selection.shapes([(2112, 7168), (7168, 2048)]):
            for m in selection.m((1, 16, 64)):
                yield Case(
                    f"host {op}", label((n, k)), m, "all", partial(_contest, op, m, n, k), race_on_host
                )


def _contest(op: str, m: int, n: int, k: int) -> Contest:
    weights = rotating_weights(n, k)
    codes, scales, bf16 = zip(*((w.codes, w.scales, w.bf16) for w in weights), strict=True)
    x = random_activations(m, k)
    a, a_scales = quantize(x)
    error = partial(relative_error, dequantize(a, a_scales) @ weights[-1].dequantized().T)

    def linear(index: int) -> Tensor:
        return fp8blk.linear(x, codes[index], scales[index])

    def gemm(index: int) -> Tensor:
        return torch.ops.fp8blk.gemm(a, a_scales, codes[index], scales[index])

    entrants = [
        Entrant("fp8blk", "ours", linear if op == "linear" else gemm, error, SAME_CODES),
        Entrant("bf16", "bf16", lambda index: F.linear(x, bf16[index]), error, OWN_CODES),
    ]
    return Contest(entrants, len(weights))
