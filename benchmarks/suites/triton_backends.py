"""The `triton` backend against the peers, and `weight_only` against bf16, on the dense suites' shapes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch.nn.functional as F
from torch import Tensor

import fp8blk
from fp8blk._command.bench import dense, operands
from fp8blk._command.bench.contest import Case, Contest, Entrant
from fp8blk._command.bench.operands import OWN_CODES, SAME_CODES, relative_error

from ..dense import OTHER_M, OTHER_SHAPES, SHAPES, M
from . import Selection


def cases(selection: Selection) -> Iterator[Case]:
    shapes, rows = selection.shapes(SHAPES, OTHER_SHAPES), selection.m(M, OTHER_M)
    for n, k in shapes:
        for op in dense.CONTESTS:
            for m in rows:
                yield dense.case(f"triton {op}", m, n, k, partial(_triton_contest, op, m, n, k))
        for m in rows:
            case = dense.case("weight_only", m, n, k, partial(_weight_only_contest, m, n, k))
            yield replace(case, band="M<=16") if m <= 16 else case


def on_backend(backend: str, entrant: Entrant) -> Entrant:
    def call(index: int) -> Tensor:
        with fp8blk.config(backend=backend):
            return entrant.call(index)

    return replace(entrant, call=call)


def _triton_contest(op: str, m: int, n: int, k: int) -> Contest:
    contest = dense.CONTESTS[op](m, n, k)
    ours, *rivals = contest.entrants
    return replace(contest, entrants=[on_backend("triton", ours), *rivals])


def _weight_only_contest(m: int, n: int, k: int) -> Contest:
    weights, x = operands.rotating_weights(n, k), operands.random_activations(m, k)
    error = partial(relative_error, x.float() @ weights[-1].dequantized().T)

    def ours(index: int) -> Tensor:
        return fp8blk.linear(x, weights[index].codes, weights[index].scales)

    entrants = [
        on_backend("weight_only", Entrant("fp8blk", "ours", ours, error, SAME_CODES)),
        Entrant("bf16", "bf16", lambda index: F.linear(x, weights[index].bf16), error, OWN_CODES),
    ]
    return Contest(entrants, len(weights), bytes_moved=n * k, flops=2 * m * n * k)
