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


def label(shape: Shape) -> str:
    return "x".join(map(str, shape))
