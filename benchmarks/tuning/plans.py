"""Prints the problems and plans that `fp8blk_sweep` should time, one on each line.

Needs `fp8blk_host` (`make host`, then `PYTHONPATH=build/host`). docs/tuning.md has the whole recipe.
"""

import argparse
import random
from typing import Any

from problems import Problem, problems

PLAN_FIELDS = (
    *("variant", "splits", "cluster_rows", "cluster_columns", "raster_group", "stages", "clusters"),
    *("single_tile", "prefetch_blocks", "prefetch_rows", "prefetch_depth", "stream_weights"),
    *("quantizer_sms", "quantizer_starts_wide", "quantizers_share_blocks"),
)
SLACK = 1.5  # plans that look slower than this many times the best are left out


def fields(plan: Any) -> tuple[int, ...]:
    return tuple(int(getattr(plan, name)) for name in PLAN_FIELDS)


def plans_to_time(problem: Problem, count: int, chooser: random.Random) -> list[Any]:
    """Mostly those that look best today, and some others, so that the fit learns what it now has wrong."""
    request = problem.request()
    plans = sorted(request.candidates(), key=request.estimate)
    plans = [plan for plan in plans if request.estimate(plan) <= SLACK * request.estimate(plans[0])]
    best, others = plans[: count * 2 // 3], plans[count * 2 // 3 :]
    return best + chooser.sample(others, min(count - len(best), len(others)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="another seed gives other numbers of rows")
    parser.add_argument("--plans", type=int, default=24, help="for each problem")
    args = parser.parse_args()
    chooser = random.Random(args.seed)
    # From small to large, so that no problem meets the power limit that a larger one has left behind.
    for problem in sorted(problems(chooser), key=lambda p: p.batches * p.m * p.n * p.k):
        for plan in plans_to_time(problem, args.plans, chooser):
            print(*problem, *fields(plan))


if __name__ == "__main__":
    main()
