"""Each suite is a module whose `cases(selection)` lists the rows of its table."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module

from fp8blk._command.bench.contest import Case, Shape

SUITES = (
    "gemm",
    "linear",
    "quantize",
    "cliffs",
    "recipes",
    "blocks",
    "layer",
    "chain",
    "host",
    "experts",
    "moe",
    "training",
    "mxfp4",
    "routed_moe",
    "narrow_experts",
    "memory",
    "drop_in",
    "triton_backends",
    "cutlass",
)


@dataclass(frozen=True)
class Selection:
    """The command line's choice of shapes and entrants."""

    given_shapes: tuple[Shape, ...] = ()
    given_m: tuple[int, ...] = ()
    other_models: bool = False
    configs: bool = False

    def shapes(self, usual: Sequence[Shape], other: Sequence[Shape] = ()) -> Sequence[Shape]:
        given = [shape for shape in self.given_shapes if len(shape) == len(usual[0])]
        return given or (other if self.other_models and other else usual)

    def m(self, usual: Sequence[int], other: Sequence[int] = ()) -> Sequence[int]:
        return self.given_m or (other if self.other_models and other else usual)


def cases_of(suite: str, selection: Selection) -> list[Case]:
    # Imported late: reports are made on machines without Triton.
    return list(import_module(f"{__name__}.{suite}").cases(selection))
