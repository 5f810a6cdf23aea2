"""Measured results: their JSON form, and the ratios and means drawn from them."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Literal

Role = Literal["ours", "extra", "peer", "bf16", "floor"]
"""An "extra" is another backend of ours: it is shown and checked, but is in no ratio."""

Status = Literal["ok", "wrong", "absent", "refused", "failed"]

RIVALS: tuple[Role, ...] = ("peer", "bf16", "floor")


@dataclass
class Outcome:
    name: str
    role: Role
    status: Status = "ok"
    value: float | None = None
    """Microseconds a call; megabytes in the memory suite."""
    error: float | None = None
    message: str = ""


@dataclass
class Row:
    suite: str
    op: str
    shape: str
    m: int
    band: str
    outcomes: list[Outcome]
    note: str = ""

    @property
    def title(self) -> str:
        return f"{self.op} {self.shape} M={self.m}"

    def fastest(self, role: Role) -> Outcome | None:
        valid = [o for o in self.outcomes if o.role == role and o.status == "ok" and o.value is not None]
        return min(valid, key=lambda outcome: outcome.value or 0.0, default=None)

    def speedup(self, rival: Role = "peer") -> float | None:
        """Our speed over that of the fastest entrant in this role that gave the right result."""
        ours, theirs = self.fastest("ours"), self.fastest(rival)
        return theirs.value / ours.value if ours and ours.value and theirs and theirs.value else None


@dataclass
class Results:
    machine: dict[str, str]
    rows: list[Row] = field(default_factory=list)

    def suites(self) -> dict[str, list[Row]]:
        suites = defaultdict(list)
        for row in self.rows:
            suites[row.suite].append(row)
        return suites

    def ours_are_right(self) -> bool:
        return all(o.status == "ok" for r in self.rows for o in r.outcomes if o.role in ("ours", "extra"))

    def save(self, path: Path) -> None:
        # Renamed into place, so that a run killed while writing leaves the rows before it.
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(self)) + "\n")
        partial.replace(path)

    @staticmethod
    def load(path: Path) -> "Results":
        saved = json.loads(path.read_text())
        rows = [Row(**{**row, "outcomes": [Outcome(**o) for o in row["outcomes"]]}) for row in saved["rows"]]
        return Results(saved["machine"], rows)


def bands(rows: Iterable[Row]) -> dict[tuple[str, str], list[Row]]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[row.op, row.band].append(row)
    return grouped


def speedups(rows: Iterable[Row], rival: Role = "peer") -> list[float]:
    return [speedup for row in rows if (speedup := row.speedup(rival)) is not None]


def mean_speedup(rows: Iterable[Row], rival: Role = "peer") -> float | None:
    ratios = speedups(rows, rival)
    return geometric_mean(ratios) if ratios else None
