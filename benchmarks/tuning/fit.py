"""Fits the cost model's constants to what `fp8blk_sweep` printed, and rewrites their source file.

    python benchmarks/tuning/fit.py SWEEP_OUTPUT...

Needs scipy and `fp8blk_host`.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fp8blk_host as host
import numpy as np
from plans import Problem, fields
from scipy.optimize import least_squares

SOURCES = Path(__file__).parents[2] / "csrc" / "gemm"
MAX_ERROR = 3e-3


def measurements(paths: list[str]) -> Iterator[tuple[Problem, Any, float]]:
    candidates: dict[Problem, dict[tuple[int, ...], Any]] = {}
    for path in paths:
        for line in Path(path).read_text().splitlines():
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
            yield problem, candidates[problem][plan], float(microseconds)


def source(constants: list[float]) -> str:
    declaration = (SOURCES / "cost_model.h").read_text().split("struct CostConstants {")[1].split("};")[0]
    values = iter(f"{value:.4g}" for value in constants)
    members = []
    for name, size in re.findall(r"(\w+)(?:\[(\w+)\])?[,;]", re.sub("//.*", "", declaration)):
        count = len(host.variants) if size == "kVariantCount" else int(size or 1)
        text = ", ".join(next(values) for _ in range(count))
        members.append(f"    .{name} = {'{' + text + '}' if size else text},\n")
    return (
        '// Written by benchmarks/tuning/fit.py, from a sweep on an H100 80GB HBM3.\n#include "gemm/cost_model.h"\n\n'
        f"const fp8blk::sm90::CostConstants fp8blk::sm90::kCostConstants = {{\n{''.join(members)}}};\n"
    )


def main(paths: list[str]) -> None:
    problems, plans, times = zip(*measurements(paths), strict=True)
    estimate = host.estimator(
        [(problem.request(), plan) for problem, plan in zip(problems, plans, strict=True)]
    )
    measured = np.log(times)
    # `linear` with and without the fused quantizer is one choice, so a problem is everything but its plan.
    numbers = {problem: index for index, problem in enumerate(dict.fromkeys(problems))}
    group = np.array([numbers[problem] for problem in problems])
    best = np.full(len(numbers), np.inf)
    np.minimum.at(best, group, measured)
    # Only the order within a problem matters, and most of all near its best plan.
    weights = 0.15 + np.exp(-8 * (measured - best[group]))
    start = np.log(host.cost_constants)

    def residuals(logs: np.ndarray) -> np.ndarray:
        error = np.log(estimate(np.exp(logs))) - measured
        shared = np.bincount(group, weights * error) / np.bincount(group, weights)
        return np.concatenate([weights * (error - 0.8 * shared[group]), 0.01 * (logs - start)])

    constants = np.exp(least_squares(residuals, start, loss="soft_l1", f_scale=0.03, max_nfev=25).x)
    (SOURCES / "cost_constants.cpp").write_text(source(constants.tolist()))

    estimates = np.array(estimate(constants))
    chosen = [measured[group == index][estimates[group == index].argmin()] for index in numbers.values()]
    losses = np.exp(chosen - best)
    print(f"{len(times)} plans of {len(numbers)} problems; the chosen plan's time over the best one's:")
    print(
        f"mean {losses.mean():.3f}, 90th percentile {np.quantile(losses, 0.9):.3f}, worst {losses.max():.3f}"
    )


if __name__ == "__main__":
    main(sys.argv[1:])
