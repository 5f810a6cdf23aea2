"""`gemm` on quantized activations."""

from collections.abc import Iterator

from fp8blk._command.bench.contest import Case, Selection

from ..dense import dense_cases


def cases(selection: Selection) -> Iterator[Case]:
    return dense_cases("gemm", selection)
