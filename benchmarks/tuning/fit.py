"""Fits the cost model to what `fp8blk_sweep` printed, and rewrites the source files of its numbers.

Needs scipy and `fp8blk_host`.
"""

import argparse
import re
from pathlib import Path
from typing import Any

import correction
import fp8blk_host as host
import numpy as np
from measurements import Sample, read
from scipy.optimize import least_squares

SOURCES = Path(__file__).parents[2] / "csrc" / "gemm"


def fit_constants(sample: Sample) -> np.ndarray:
    formula, start = host.formula(sample.cases), np.log(host.cost_constants)
    weights = sample.importance * (0.3 + np.exp(-15 * sample.behind_best(sample.measured)))

    def residuals(logs: np.ndarray) -> np.ndarray:
        error = np.log(formula(np.exp(logs))) - sample.measured
        # An error that all of a problem's plans share matters less.
        shared = np.bincount(sample.group, weights * error) / np.bincount(sample.group, weights)
        return np.concatenate([weights * (error - 0.6 * shared[sample.group]), 0.1 * (logs - start)])

    return np.exp(least_squares(residuals, start, loss="soft_l1", f_scale=0.03, max_nfev=15).x)


def by_formula(sample: Sample, constants: np.ndarray) -> np.ndarray:
    return np.log(host.formula(sample.cases)(constants))


def named(constants: np.ndarray) -> dict[str, Any]:
    """The members of `CostConstants`."""
    header = re.sub("//.*", "", (SOURCES / "cost_model.h").read_text())
    members = re.findall(
        r"(\w+)(?:\[([^]]+)\])?[,;]", header.split("struct CostConstants {")[1].split("};")[0]
    )
    sizes, values = {"2": 2, "kVariantCount": len(host.variants)}, iter(constants)
    return {
        name: [next(values) for _ in range(sizes[size])] if size else next(values) for name, size in members
    }


def literal(value: Any) -> str:
    return "{" + ", ".join(map(literal, value)) + "}" if isinstance(value, list) else f"{value:.4g}"


def write(file: str, header: str, struct: str, members: dict[str, Any]) -> None:
    lines = "".join(f"    .{name} = {literal(value)},\n" for name, value in members.items())
    (SOURCES / file).write_text(
        "// Written by benchmarks/tuning/fit.py, from a sweep on an H100 80GB HBM3.\n"
        f'#include "gemm/{header}"\n\n'
        f"const fp8blk::sm90::{struct} fp8blk::sm90::k{struct} = {{\n{lines}}};\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="+", type=Path)
    parser.add_argument(
        "--hold-out", action="store_true", help="judge on a fifth of the layers; write nothing"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the network's first weights")
    args = parser.parse_args()
    measurements = list(read(args.sweeps))
    layers = sorted({(m.problem.n, m.problem.k) for m in measurements})
    held = set(layers[::5] if args.hold_out else ())
    sample = Sample([m for m in measurements if (m.problem.n, m.problem.k) not in held])
    constants = fit_constants(sample)
    network = correction.train(sample, by_formula(sample, constants), args.seed)

    samples = {"fitted on": sample}
    if held:
        samples["held out"] = Sample([m for m in measurements if (m.problem.n, m.problem.k) in held])
    else:
        write("cost_constants.cpp", "cost_model.h", "CostConstants", named(constants))
        write("correction_weights.cpp", "cost_correction.h", "CorrectionWeights", network.weights())
    for name, each in samples.items():
        formula = by_formula(each, constants)
        print(name, "by the formula alone:", each.summary(formula))
        print(name, "with the correction:", each.summary(formula + network.of(each)))


if __name__ == "__main__":
    main()
