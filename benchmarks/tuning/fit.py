"""Fits the cost model's constants to what `fp8blk_sweep` printed, and rewrites their source file.

Needs scipy and `fp8blk_host`.
"""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import fp8blk_host as host
import numpy as np
from plans import HEADLINE_LAYERS, Problem, fields
from scipy.optimize import least_squares

SOURCES = Path(__file__).parents[2] / "csrc" / "gemm"
MAX_ERROR = 3e-3
ROUNDS = 5


class Measurement(NamedTuple):
    problem: Problem
    plan: Any
    microseconds: float


def read(paths: list[Path]) -> Iterator[Measurement]:
    candidates: dict[Problem, dict[tuple[int, ...], Any]] = {}
    for path in paths:
        for line in path.read_text().splitlines():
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
            yield Measurement(problem, candidates[problem][plan], float(microseconds))


class Sample:
    """Measurements as arrays of logarithms, grouped by problem."""

    def __init__(self, measurements: list[Measurement]) -> None:
        problems = {problem: i for i, problem in enumerate(dict.fromkeys(m.problem for m in measurements))}
        self._estimate = host.estimator([(m.problem.request(), m.plan) for m in measurements])
        self.group = np.array([problems[m.problem] for m in measurements])
        self.importance = np.array(
            [
                1 + (m.problem.routing > 0 or (m.problem.n, m.problem.k) in HEADLINE_LAYERS)
                for m in measurements
            ]
        )
        self.measured = np.log([m.microseconds for m in measurements])

    def estimated(self, logs: np.ndarray) -> np.ndarray:
        return np.log(self._estimate(np.exp(logs)))

    def behind_best(self, times: np.ndarray) -> np.ndarray:
        best = np.full(self.group.max() + 1, np.inf)
        np.minimum.at(best, self.group, times)
        return times - best[self.group]

    def chosen(self, logs: np.ndarray) -> np.ndarray:
        return np.asarray(self.behind_best(self.estimated(logs)) == 0)

    def regret(self, logs: np.ndarray) -> float:
        return float(np.mean((self.importance * self.behind_best(self.measured))[self.chosen(logs)]))

    def summary(self, logs: np.ndarray) -> str:
        losses = np.exp(self.behind_best(self.measured)[self.chosen(logs)])
        return (
            f"{self.group.max() + 1} problems, the chosen plan's time over the best one's: "
            f"mean {losses.mean():.3f}, 90th percentile {np.quantile(losses, 0.9):.3f}, "
            f"worst {losses.max():.3f}"
        )


def fit(sample: Sample) -> np.ndarray:
    start = np.log(host.cost_constants)

    def residuals(logs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        error = sample.estimated(logs) - sample.measured
        # An error that all of a problem's plans share hardly matters.
        shared = np.bincount(sample.group, weights * error) / np.bincount(sample.group, weights)
        return np.concatenate(
            [sample.importance * weights * (error - 0.9 * shared[sample.group]), 0.02 * (logs - start)]
        )

    # The plans that count are the fastest, and those that the model mistakes for them.
    logs, weights = start, 0.05 + np.exp(-25 * sample.behind_best(sample.measured))
    fits = []
    for _ in range(ROUNDS):
        logs = least_squares(residuals, logs, args=(weights,), loss="soft_l1", f_scale=0.03, max_nfev=8).x
        fits.append(logs)
        # The more so, the more that a mistake costs.
        cost = 0.3 + 5 * sample.behind_best(sample.measured)
        weights = weights + cost * np.exp(-50 * sample.behind_best(sample.estimated(logs)))
    return min(fits, key=sample.regret)


def source(constants: np.ndarray) -> str:
    header = re.sub("//.*", "", (SOURCES / "cost_model.h").read_text())
    members = re.findall(
        r"(\w+)(?:\[([^]]+)\])?[,;]", header.split("struct CostConstants {")[1].split("};")[0]
    )
    sizes = {"": 1, "2": 2, "kVariantCount": len(host.variants), "kTraits * kRegimes": host.correction_count}
    values = iter(f"{value:.4g}" for value in constants)
    lines = []
    for name, size in members:
        text = ", ".join(next(values) for _ in range(sizes[size]))
        lines.append(f"    .{name} = {'{' + text + '}' if size else text},\n")
    return (
        "// Written by benchmarks/tuning/fit.py, from a sweep on an H100 80GB HBM3.\n"
        '#include "gemm/cost_model.h"\n\n'
        f"const fp8blk::sm90::CostConstants fp8blk::sm90::kCostConstants = {{\n{''.join(lines)}}};\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="+", type=Path)
    parser.add_argument(
        "--hold-out", action="store_true", help="judge on a third of the layers; write nothing"
    )
    args = parser.parse_args()
    measurements = list(read(args.sweeps))
    layers = sorted({(m.problem.n, m.problem.k) for m in measurements})
    held = layers[::3] if args.hold_out else []
    sample = Sample([m for m in measurements if (m.problem.n, m.problem.k) not in held])
    logs = fit(sample)
    print("fitted on", sample.summary(logs))
    if held:
        print(
            "held out", Sample([m for m in measurements if (m.problem.n, m.problem.k) in held]).summary(logs)
        )
    else:
        (SOURCES / "cost_constants.cpp").write_text(source(np.exp(logs)))


if __name__ == "__main__":
    main()
