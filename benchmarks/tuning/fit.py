"""Fits the cost model to what `fp8blk_sweep` printed, and rewrites the source file of its numbers.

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

SOURCES = Path(__file__).parents[2] / "csrc/sm90/fp8_gemm/plan"
SWEEPS = Path(__file__).with_name("sweeps")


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


def declaration(header: str, start: str) -> str:
    """What stands in the braces after `start`, without comments."""
    return re.sub("//.*", "", (SOURCES / header).read_text()).split(start + " {")[1].split("};")[0]


def named(constants: np.ndarray) -> dict[str, Any]:
    """The members of `CostConstants`."""
    members = re.findall(
        r"(kVariantCount> )?(\w+)(?:\[(\d)\])?[,;]",
        declaration("cost_model.h", "struct CostConstants").replace("<double,", ""),
    )
    values = iter(constants)
    sizes = {name: len(host.variants) if by_variant else int(size or 0) for by_variant, name, size in members}
    return {
        name: [next(values) for _ in range(size)] if size else next(values) for name, size in sizes.items()
    }


def literal(value: Any) -> str:
    if isinstance(value, list):
        return "{" + ", ".join(map(literal, value)) + "}"
    return value if isinstance(value, str) else f"{value:.4g}"


def write(constants: dict[str, Any], weights: dict[str, Any]) -> None:
    kinds = re.findall(r"\w+", declaration("variants.h", "enum class Kind"))
    columns = constants["block"], constants["tile"], weights["of_variant"]
    rows = [
        [[f"Kind::{kinds[variant.kind]}", variant.tokens, variant.weights, variant.buffers, variant.parts]]
        + [column[index] for column in columns]
        for index, variant in enumerate(host.variants)
        if host.swept_variant(index) == index
    ]
    keyed = {"block": "block", "tile": "tile", "of_variant": "units"}

    def definition(struct: str, members: dict[str, Any]) -> str:
        lines = (
            f".{name} = by_variant(kRows, &FittedRow::{keyed[name]}),\n"
            if name in keyed
            else f".{name} = {literal(value)},\n"
            for name, value in members.items()
        )
        return f"constinit const {struct} k{struct} = {{\n{''.join(lines)}}};\n\n"

    (SOURCES / "fitted_numbers.cpp").write_text(
        "// Written by benchmarks/tuning/fit.py, from the sweeps in benchmarks/tuning/sweeps.\n"
        '#include "sm90/fp8_gemm/plan/cost_model.h"\n#include "sm90/fp8_gemm/plan/fitted_rows.h"\n\n'
        "namespace fp8blk::sm90::fp8 {\n\nconstexpr FittedRow kRows[] = {\n"
        + "".join(literal(row) + ",\n" for row in rows)
        + "};\n\n"
        + definition("CostConstants", constants)
        + definition("CorrectionWeights", weights)
        + "}  // namespace fp8blk::sm90::fp8\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="*", type=Path, default=sorted(SWEEPS.glob("*.xz")))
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
        write(named(constants), network.weights())
    for name, each in samples.items():
        formula = by_formula(each, constants)
        print(name, "by the formula alone:", each.summary(formula))
        print(name, "with the correction:", each.summary(formula + network.of(each)))


if __name__ == "__main__":
    main()
