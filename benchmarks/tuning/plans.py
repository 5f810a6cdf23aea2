"""Prints the problems and plans that `fp8blk_sweep` should time, one on each line.

Needs `fp8blk_host` (`make host`, then `PYTHONPATH=build/host`). docs/architecture.md has the whole recipe.
"""

import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import fp8blk_host as host

ROUTINGS = (host.Routing.dense, host.Routing.masked, host.Routing.grouped)
PLAN_FIELDS = (
    *("variant", "splits", "cluster_rows", "cluster_columns", "band", "stages", "clusters"),
    *("single_tile", "prefetch_blocks", "prefetch_rows", "prefetch_depth", "stream_weights"),
    *("quantizer_sms", "quantizer_starts_wide"),
)

# N x K of DeepSeek-V3, Qwen3 and Llama layers, whole and as tensor-parallel shards.
LAYERS = (
    *((2112, 7168), (576, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048)),
    *((10240, 5120), (5120, 8192), (51200, 5120), (5120, 25600), (6144, 4096), (4096, 4096), (24576, 4096)),
    *((4096, 12288), (1280, 8192), (8192, 1024), (8192, 3584), (3072, 1536), (1536, 2048), (2048, 768)),
    *((512, 7168), (7168, 256), (4608, 7168), (1024, 1024), (256, 4096)),
)
HEADLINE_LAYERS = LAYERS[:7]  # DeepSeek-V3's, which like the experts count double in the fit
ROW_BANDS = (
    (1, 4, 8),
    (12, 16),
    (24, 32, 48),
    (64, 80),
    (100, 128),
    (160, 200, 256),
    (333, 512),
    (768, 1025),
    (2048, 4096),
)
EXPERTS = (
    (32, 4096, 7168),
    (32, 7168, 2048),
    (128, 1536, 2048),
    (128, 2048, 768),
    (8, 1536, 2048),
    (16, 4096, 512),
)


class Problem(NamedTuple):
    routing: int
    batches: int
    m: int  # an expert's mean rows, unless dense
    n: int
    k: int
    block_n: int = 128
    block_k: int = 128
    quantize: int = 0
    bystanders: int = 0

    def request(self) -> Any:
        """As the sweep lays the problem out."""
        m = (self.m, (2 * self.m + 127) // 128 * 128, self.m * self.batches)[self.routing]
        block_size = (self.block_n, self.block_k)
        return host.Request(
            m, self.n, self.k, self.batches, ROUTINGS[self.routing], self.m, block_size, bool(self.quantize)
        )


def fields(plan: Any) -> tuple[int, ...]:
    return tuple(int(getattr(plan, name)) for name in PLAN_FIELDS)


def problems(seed: int) -> Iterator[Problem]:
    chooser = random.Random(seed)
    for n, k in LAYERS:
        usual = (1, 16, 64, 128, 129, 257, 512, 4096) if (n, k) in HEADLINE_LAYERS else ()
        for m in sorted({*usual, *(chooser.choice(band) for band in ROW_BANDS)}):
            yield Problem(0, 1, m, n, k)
            yield Problem(0, 1, m, n, k, quantize=1)
    for n, k in HEADLINE_LAYERS[::2]:
        for m in (4, 40, 128, 1024):
            yield from (Problem(0, 1, m, n, k, 1, block_k) for block_k in (128, 32))
    for batches, n, k in EXPERTS:
        for m in (2, 8, 16, 32, 64, 128, 256, 1024):
            routing = chooser.choice((1, 2))
            if batches * m <= 1 << 15:  # what the sweep has memory for
                yield Problem(routing if m < 1024 else 2, batches, m, n, k)


def lines(problem: Problem, most: int, slack: float) -> Iterator[str]:
    """For the `most` plans that look best today, unless they look more than `slack` times slower."""
    request = problem.request()
    plans = sorted(request.candidates(), key=request.estimate)[:most]
    for plan in plans:
        if request.estimate(plan) <= slack * request.estimate(plans[0]):
            yield " ".join(map(str, (*problem, *fields(plan))))


if __name__ == "__main__":
    for each in problems(seed=0):
        print(*lines(each, most=40, slack=1.5), sep="\n")
