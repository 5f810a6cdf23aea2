"""`backend="cutlass"` against SGLang's CUTLASS kernel, on the dense shapes whose N that kernel takes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from fp8blk._command.bench import dense
from fp8blk._command.bench.contest import Case, Contest

from ..dense import SHAPES, M
from . import Selection
from .triton_backends import on_backend


def cases(selection: Selection) -> Iterator[Case]:
    for n, k in selection.shapes([(n, k) for n, k in SHAPES if n % 128 == 0]):
        for m in selection.m(M):
            yield replace(dense.case("cutlass gemm", m, n, k, partial(_contest, m, n, k)), band=f"M={m}")


def _contest(m: int, n: int, k: int) -> Contest:
    contest = dense.CONTESTS["gemm"](m, n, k)
    ours, *rivals = contest.entrants
    return replace(
        contest, entrants=[on_backend("cutlass", ours), *(each for each in rivals if each.name == "S")]
    )
