"""How a product is cut up. A plan depends on M only through its band, so a band is compiled once."""

from dataclasses import dataclass, replace

import triton

from .._backends.interface import Options
from .target import Target


@dataclass(frozen=True)
class Plan:
    rows: int
    columns: int
    warps: int
    stages: int
    """Steps of K that are in shared memory or on their way."""
    parts: int = 1
    """A tile is this many times `rows` high. The parts take turns with the registers for a step's sum."""
    swapped: bool = False
    """The weights take the long side of the tensor cores' instruction, which few rows cannot fill."""
    tma: bool = False
    splits: int = 1
    registers: int | None = None
    """The most for a thread, so that more programs fit an SM."""


@dataclass(frozen=True)
class Problem:
    weights: int
    m: int
    """The rows that one weight is expected to meet."""
    n: int
    k: int
    step: int
    a_bytes: int
    widens: bool
    routed: bool


def choose_plan(problem: Problem, options: Options, target: Target) -> Plan:
    if options.batch_invariant or 32 < problem.m <= 512:
        plan = Plan(64, 64, warps=4, stages=4)
    elif problem.m <= 32:
        plan = Plan(16 if problem.widens and problem.m <= 16 else 32, 64, warps=4, stages=4, swapped=True)
        if not (problem.routed or options.num_sms):
            tiles = problem.weights * triton.cdiv(problem.n, plan.columns)
            steps = triton.cdiv(problem.k, problem.step)
            splits = max(min(3 * target.sms // tiles, problem.k // 512, 16), 1)
            plan = replace(plan, splits=triton.cdiv(steps, triton.cdiv(steps, splits)))
    else:
        plan = Plan(64, 128, warps=4, stages=3)
    stage_bytes = (plan.parts * plan.rows * problem.a_bytes + plan.columns) * problem.step + 1024
    stages = min(plan.stages, target.shared_bytes // stage_bytes, 16 if target.capability else 2)
    return replace(plan, stages=stages)
