"""`gemm` and `linear` against their rivals."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from ..._ops.gemm import gemm, linear
from . import peers
from .contest import Case, Contest, Entrant, label
from .operands import (
    OWN_CODES,
    SAME_CODES,
    column_major,
    dequantize,
    quantize,
    random_activations,
    relative_error,
    rotating_weights,
)
from .timing import race


def case(op: str, m: int, n: int, k: int, build: Callable[[], Contest]) -> Case:
    band = "M<=32" if m <= 32 else "M 33-512" if m <= 512 else "M>512"
    return Case(op, label((n, k)), m, band, build, race)


def _gemm_contest(m: int, n: int, k: int) -> Contest:
    weights = rotating_weights(n, k)
    a, a_scales = quantize(random_activations(m, k))
    error = partial(relative_error, dequantize(a, a_scales) @ weights[-1].dequantized().T)

    def ours(index: int) -> Tensor:
        return gemm(a, a_scales, weights[index].codes, weights[index].scales)

    def peer(name: str, theirs: peers.Gemm, align: int) -> Entrant:
        scales = column_major(a_scales, align)
        return Entrant(name, "peer", lambda index: theirs(a, scales, weights[index]), error, OWN_CODES)

    entrants = [Entrant("fp8blk", "ours", ours, error, SAME_CODES)]
    entrants += [peer(name, theirs, align) for name, (theirs, align) in peers.GEMMS.items()]
    return Contest(entrants, len(weights), bytes_moved=n * k, flops=2 * m * n * k)


def _linear_contest(m: int, n: int, k: int) -> Contest:
    weights = rotating_weights(n, k)
    x = random_activations(m, k)
    error = partial(relative_error, dequantize(*quantize(x)) @ weights[-1].dequantized().T)

    def ours(index: int) -> Tensor:
        return linear(x, weights[index].codes, weights[index].scales)

    def peer(name: str, theirs: peers.Linear) -> Entrant:
        return Entrant(name, "peer", lambda index: theirs(x, weights[index]), error, OWN_CODES)

    entrants = [Entrant("fp8blk", "ours", ours, error, SAME_CODES)]
    entrants += [peer(name, theirs) for name, theirs in peers.LINEARS.items()]
    entrants.append(Entrant("bf16", "bf16", lambda index: F.linear(x, weights[index].bf16), error, OWN_CODES))
    return Contest(entrants, len(weights), bytes_moved=n * k, flops=2 * m * n * k)


CONTESTS = {"gemm": _gemm_contest, "linear": _linear_contest}
"""Each takes M, N and K. Its first entrant is ours."""
