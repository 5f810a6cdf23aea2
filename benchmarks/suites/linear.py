"""`linear` on bf16 activations: quantize and multiply."""

from collections.abc import Iterator
from functools import partial

import torch.nn.functional as F
from torch import Tensor

import fp8blk

from .. import peers
from ..contest import Case, Contest, Entrant, Selection
from ..dense import dense_cases, dense_contest
from ..operands import (
    OWN_CODES,
    SAME_CODES,
    dequantize,
    quantize,
    random_activations,
    relative_error,
    rotating_weights,
)


def cases(selection: Selection) -> Iterator[Case]:
    return dense_cases("linear", _contest, selection)


def _contest(m: int, n: int, k: int, cutlass: bool) -> Contest:
    weights = rotating_weights(n, k)
    x = random_activations(m, k)
    a, a_scales = quantize(x)
    error = partial(relative_error, dequantize(a, a_scales) @ weights[-1].dequantized().T)

    def ours(index: int) -> Tensor:
        return fp8blk.linear(x, weights[index].codes, weights[index].scales)

    def peer(name: str, linear: peers.Linear) -> Entrant:
        return Entrant(name, "peer", lambda index: linear(x, weights[index]), error, OWN_CODES)

    rivals = [peer(name, linear) for name, linear in peers.LINEARS.items()]
    rivals.append(Entrant("bf16", "bf16", lambda index: F.linear(x, weights[index].bf16), error, OWN_CODES))
    return dense_contest(Entrant("fp8blk", "ours", ours, error, SAME_CODES), rivals, a, weights, cutlass)
