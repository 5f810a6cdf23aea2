"""What `fp8blk_sweep` printed, compressed with xz, and how well estimates choose among it."""

import lzma
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from plans import fields
from problems import Problem

MAX_ERROR = 3e-3


class Measurement(NamedTuple):
    problem: Problem
    plan: Any
    microseconds: float
    sweep: Path


def read(paths: list[Path]) -> Iterator[Measurement]:
    candidates: dict[Problem, dict[tuple[int, ...], Any]] = {}
    for path in paths:
        for line in lzma.decompress(path.read_bytes()).decode().splitlines():
            case, _, result = line.partition(" : ")
            if not result:
                continue
            numbers = tuple(map(int, case.split()))
            problem, plan = Problem(*numbers[: len(Problem._fields)]), numbers[len(Problem._fields) :]
            microseconds, error, unwritten, _ = result.split()
            if not float(error) < MAX_ERROR or int(unwritten):
                raise SystemExit(f"a plan gave a wrong result: {line}")
            if problem not in candidates:
                candidates[problem] = {fields(each): each for each in problem.request().candidates()}
            if plan not in candidates[problem]:
                raise SystemExit(f"the planner has changed since {path}, and no longer offers: {case}")
            yield Measurement(problem, candidates[problem][plan], float(microseconds), path)


class Sample:
    """Measurements as arrays, grouped by race: another sweep met other clocks. All times are logarithms."""

    def __init__(self, measurements: list[Measurement]) -> None:
        races = {race: i for i, race in enumerate(dict.fromkeys((m.problem, m.sweep) for m in measurements))}
        self.cases = [(m.problem.request(), m.plan) for m in measurements]
        self.group = np.array([races[m.problem, m.sweep] for m in measurements])
        self.importance = np.array([1.0 + m.problem.counts_double() for m in measurements])
        self.measured = np.log([m.microseconds for m in measurements])

    def behind_best(self, times: np.ndarray) -> np.ndarray:
        best = np.full(self.group.max() + 1, np.inf)
        np.minimum.at(best, self.group, times)
        return times - best[self.group]

    def summary(self, estimated: np.ndarray) -> str:
        losses = np.exp(self.behind_best(self.measured)[self.behind_best(estimated) == 0])
        return (
            f"{self.group.max() + 1} problems, the chosen plan's time over the best one's: "
            f"mean {losses.mean():.3f}, 90th percentile {np.quantile(losses, 0.9):.3f}, "
            f"worst {losses.max():.3f}"
        )
