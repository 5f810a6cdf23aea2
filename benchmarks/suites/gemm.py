"""`gemm` on quantized activations."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

import fp8blk

from .. import peers
from ..contest import Case, Contest, Entrant, Selection
from ..dense import dense_cases, dense_contest
from ..operands import (
    OWN_CODES,
    SAME_CODES,
    column_major,
    dequantize,
    quantize,
    random_activations,
    relative_error,
    rotating_weights,
)


def cases(selection: Selection) -> Iterator[Case]:
    return dense_cases("gemm", _contest, selection)


def _contest(m: int, n: int, k: int, cutlass: bool) -> Contest:
    weights = rotating_weights(n, k)
    a, a_scales = quantize(random_activations(m, k))
    error = partial(relative_error, dequantize(a, a_scales) @ weights[-1].dequantized().T)

    def ours(index: int) -> Tensor:
        return fp8blk.gemm(a, a_scales, weights[index].codes, weights[index].scales)

    def peer(name: str, gemm: peers.Gemm, align: int) -> Entrant:
        scales = column_major(a_scales, align)
        return Entrant(name, "peer", lambda index: gemm(a, scales, weights[index]), error, OWN_CODES)

    rivals = [peer(name, gemm, align) for name, (gemm, align) in peers.GEMMS.items()]
    return dense_contest(Entrant("fp8blk", "ours", ours, error, SAME_CODES), rivals, a, weights, cutlass)
