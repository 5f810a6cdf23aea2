"""`linear` on bf16 activations: quantize and multiply."""

from collections.abc import Iterator

from fp8blk._command.bench.contest import Case, Selection

from ..dense import dense_cases


def cases(selection: Selection) -> Iterator[Case]:
    return dense_cases("linear", selection)
