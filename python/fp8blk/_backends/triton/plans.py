"""How a product is cut up. What is compiled depends on M only through the range that M is in.

The tiles are the fastest that were measured on an H100, apart from the one for upconverting many rows, which
is sized for sm80's registers.
"""

from dataclasses import dataclass, replace

from ..._scales import block_count
from ..interface import Options
from .target import Target

MOST_SPLITS = 16
_SCALE_BYTES = 1024
# Drivers up to CUDA 13.1 can encode a smaller tensor's descriptor wrongly, and Triton does not correct it.
_LEAST_TMA_BYTES = 128 * 1024


@dataclass(frozen=True)
class Plan:
    rows: int
    columns: int
    warps: int
    stages: int
    """Steps of K that are in shared memory or on their way."""
    parts: int = 1
    """A tile is this many times `rows` high. The parts take turns with the registers for a step's sum."""
    swap_ab: bool = False
    """The weights take the long side of the tensor cores' instruction, which few rows cannot fill."""
    a_by_tma: bool = False
    w_by_tma: bool = False
    may_split: bool = False
    """Whether K is split for any M of the range."""
    splits: int = 1


@dataclass(frozen=True)
class Problem:
    weights: int
    m: int
    """The rows that one weight is expected to meet."""
    n: int
    k: int
    step: int
    a_bytes: int
    upconverts: bool
    routed: bool
    gathers: bool
    packed: bool = False
    """Whether a byte of the weight holds two codes."""


def _tile(problem: Problem, batch_invariant: bool, target: Target) -> Plan:
    # One kernel for every M is what makes a row's bits the same on any GPU.
    m = 512 if batch_invariant else problem.m
    if problem.upconverts:
        if m <= 32:
            return Plan(16 if m <= 16 else 32, 64, warps=2, stages=4)
        is_large = m > 512 and problem.a_bytes < 4
        return Plan(128, 128, warps=8, stages=3) if is_large else Plan(64, 64, warps=4, stages=3)
    if m <= 32:
        return Plan(32, 64, warps=4, stages=4, swap_ab=True)
    tma = target.capability == 90 and problem.n * problem.k >= _LEAST_TMA_BYTES and not problem.packed
    if m <= 512:
        return Plan(64, 128, warps=4, stages=4, w_by_tma=tma)
    if tma and 512 * problem.k >= _LEAST_TMA_BYTES and not problem.gathers:
        return Plan(64, 128, warps=4, stages=3, parts=2, a_by_tma=True, w_by_tma=True)
    return Plan(64, 128, warps=4, stages=3, w_by_tma=tma)


def _stages_that_fit(plan: Plan, problem: Problem, target: Target) -> int:
    if not target.capability:
        return 2  # AMD's compiler keeps one step in shared memory and loads the next into registers.
    stage_bytes = (plan.parts * plan.rows * problem.a_bytes + plan.columns) * problem.step + _SCALE_BYTES
    return min(plan.stages, target.shared_bytes // stage_bytes)


def _splits(plan: Plan, problem: Problem, row_tiles: int, target: Target) -> int:
    """Enough for two programs an SM, if each has enough of K to pay for writing and adding its sums."""
    tiles = problem.weights * row_tiles * block_count(problem.n, plan.columns)
    worthwhile = problem.k // 512 if problem.m <= 32 else problem.k // 1024 if problem.k > 2048 else 1
    splits = max(min(2 * target.sms // tiles, worthwhile, MOST_SPLITS), 1)
    steps = block_count(problem.k, problem.step)
    return block_count(steps, block_count(steps, splits))


def choose_plan(problem: Problem, options: Options, target: Target) -> Plan:
    plan = _tile(problem, options.batch_invariant, target)
    stages = _stages_that_fit(plan, problem, target)
    if problem.m > 512 or problem.routed or options.batch_invariant or options.num_sms:
        return replace(plan, stages=stages)
    splits = _splits(plan, problem, block_count(problem.m, plan.rows), target)
    return replace(plan, stages=stages, may_split=_splits(plan, problem, 1, target) > 1, splits=splits)
