"""What a suite hands to the timing method: cases, each of which builds a contest among entrants."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .results import Outcome, Role

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Entrant:
    name: str
    role: Role
    call: Callable[[int], Any]
    """Does the work once, on the copy of the weights with this index."""
    error: Callable[[Any], float]
    """Relative error of what `call(-1)` gives."""
    tolerance: float
    in_place: bool = False
    """It overwrites its inputs, so only its first call can be checked."""


@dataclass(frozen=True)
class Contest:
    entrants: Sequence[Entrant]
    copies: int = 1
    """How many copies of the weights the calls rotate among."""
    bytes_moved: int = 0
    flops: int = 0
    note: str = ""


@dataclass(frozen=True)
class Case:
    """One row of a table. Nothing is allocated until `build` runs."""

    op: str
    shape: str
    m: int
    band: str
    """Rows of one op and band share a geometric mean."""
    build: Callable[[], Contest]
    measure: Callable[[Contest], list[Outcome]]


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


def label(shape: Shape) -> str:
    return "x".join(map(str, shape))
