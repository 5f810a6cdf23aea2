"""Our `gemm` and `linear` at every M of a range. All M of one shape race as entrants of one contest."""

from collections.abc import Iterator, Sequence
from functools import partial

from torch import Tensor

import fp8blk
from fp8blk._command.bench import operands
from fp8blk._command.bench.contest import Case, Contest, Entrant, label
from fp8blk._command.bench.operands import SAME_CODES, relative_error
from fp8blk._command.bench.timing import race

from . import Selection

M = (*range(1, 301), *range(1020, 1061))


def cases(selection: Selection) -> Iterator[Case]:
    sweep = selection.m(M)
    # Short graphs keep the sweep cheap. Their launch adds the same time at every M.
    measure = partial(race, graph_microseconds=100)
    for n, k in selection.shapes([(2112, 7168), (7168, 2048), (4096, 7168)], [(6144, 4096), (5120, 3200)]):
        for op in ("gemm", "linear"):
            yield Case(op, label((n, k)), max(sweep), "all", partial(_contest, op, sweep, n, k), measure)


def _contest(op: str, sweep: Sequence[int], n: int, k: int) -> Contest:
    weights = operands.rotating_weights(n, k)
    x = operands.random_activations(max(sweep), k)
    a, a_scales = operands.quantize(x)
    expected = operands.dequantize(a, a_scales) @ weights[-1].dequantized().T

    def entrant(m: int) -> Entrant:
        rows, codes, scales = x[:m], a[:m], operands.column_major(a_scales[:m])

        def call(index: int) -> Tensor:
            w = weights[index]
            if op == "gemm":
                return fp8blk.gemm(codes, scales, w.codes, w.scales)
            return fp8blk.linear(rows, w.codes, w.scales)

        return Entrant(str(m), "ours", call, partial(relative_error, expected[:m]), SAME_CODES)

    return Contest([entrant(m) for m in sweep], len(weights), bytes_moved=n * k)
