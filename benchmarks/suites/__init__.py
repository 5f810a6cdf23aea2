"""Each suite is a module whose `cases(selection)` lists the rows of its table."""

from importlib import import_module

from fp8blk._command.bench.contest import Case, Selection

SUITES = (
    "gemm",
    "linear",
    "quantize",
    "cliffs",
    "recipes",
    "layer",
    "host",
    "experts",
    "moe",
    "memory",
    "drop_in",
    "triton_backends",
)


def cases_of(suite: str, selection: Selection) -> list[Case]:
    # Imported late: reports are made on machines without Triton.
    return list(import_module(f"{__name__}.{suite}").cases(selection))
