"""The products that the cost model is fitted on."""

import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import fp8blk_host as host

ROUTINGS = (host.Routing.dense, host.Routing.masked, host.Routing.grouped)

# N x K. These, like the experts, count double in the fit.
DEEPSEEK_V3 = (
    (2112, 7168),
    (576, 7168),
    (24576, 1536),
    (32768, 512),
    (7168, 16384),
    (4096, 7168),
    (7168, 2048),
)
QWEN3_32B = ((10240, 5120), (5120, 8192), (51200, 5120), (5120, 25600))
USUAL_ROWS = (1, 16, 32, 64, 128, 129, 256, 257, 512, 1024, 1025, 4096)

# Of Qwen3 and Llama models: the hidden size, and the widths of QKV, the attention and the MLP.
MODELS = (
    (1024, 4096, 2048, 3072),
    (2048, 4096, 2048, 6144),
    (2560, 6144, 4096, 9728),
    (4096, 6144, 4096, 12288),
    (5120, 7168, 5120, 17408),
    (5120, 10240, 8192, 25600),
    (2048, 5120, 4096, 768),
    (4096, 9216, 8192, 1536),
    (4096, 6144, 4096, 14336),
    (8192, 10240, 8192, 28672),
)
RANKS = (1, 2, 4, 8)
OTHER_LAYERS = ((256, 4096), (512, 7168), (1024, 1024), (3072, 1536), (4608, 7168), (7168, 256), (7168, 2304))
EXPERTS = (
    (32, 4096, 7168),
    (32, 7168, 2048),
    (128, 1536, 2048),
    (128, 2048, 768),
    (8, 1536, 2048),
    (16, 4096, 512),
    (16, 3072, 4096),
    (16, 4096, 1536),
    (64, 512, 7168),
    (64, 7168, 256),
)
FINE_BLOCKS = ((128, 64), (32, 32))

# Each of those layers is tried with a number of rows from each range.
ROW_RANGES = ((1, 2), (3, 16), (17, 64), (65, 160), (161, 600), (601, 1500), (1501, 6000))
# Only against a narrow weight do still more rows change the best plan.
NARROW, LONG_PREFILLS = 1152, (6000, 8192, 12000, 16384, 32768)
MOST_PRODUCTS = 6e11  # larger problems take long, and get the same plans
MOST_VALUES = 1 << 28  # of tokens or results, that the sweep has memory for


class Problem(NamedTuple):
    routing: int
    batches: int
    m: int  # an expert's mean rows, unless dense
    n: int
    k: int
    block_n: int = 128
    block_k: int = 128
    quantize: int = 0
    num_sms: int = 0

    def request(self) -> Any:
        """As the sweep lays the problem out."""
        m = (self.m, (2 * self.m + 127) // 128 * 128, self.m * self.batches)[self.routing]
        return host.Request(
            *(m, self.n, self.k, self.batches, ROUTINGS[self.routing], self.m),
            block_size=(self.block_n, self.block_k),
            can_quantize=bool(self.quantize),
            num_sms=self.num_sms,
        )

    def counts_double(self) -> bool:
        return self.routing > 0 or (self.n, self.k) in DEEPSEEK_V3 + QWEN3_32B


def _sharded_layers() -> Iterator[tuple[int, int]]:
    for hidden, qkv, attention, intermediate in MODELS:
        for ranks in RANKS:
            yield from ((width // ranks, hidden) for width in (qkv, 2 * intermediate))
            yield from (
                (hidden, width // ranks) for width in (attention, intermediate) if width > 128 * ranks
            )


def _dense(m: int, n: int, k: int, num_sms: int = 0) -> Iterator[Problem]:
    return (Problem(0, 1, m, n, k, quantize=quantize, num_sms=num_sms) for quantize in (0, 1))


def problems(chooser: random.Random) -> Iterator[Problem]:
    def rows(least: int, most: int) -> int:
        return round(least * (most / least) ** chooser.random())

    for n, k in DEEPSEEK_V3 + QWEN3_32B:
        for m in USUAL_ROWS:
            yield from _dense(m, n, k)
        for least, most in ROW_RANGES:
            m = min(rows(least, most), MOST_VALUES // n)
            yield from _dense(m, n, k, chooser.choice((24, 64, 100, 112, 116, 120, 128)))
        for m in LONG_PREFILLS if n <= NARROW else ():
            yield from _dense(m, n, k)
        for least, most in ROW_RANGES:
            for block in FINE_BLOCKS:
                m = min(rows(least, most), MOST_VALUES // n, int(MOST_PRODUCTS / 2 / n / k))
                yield Problem(0, 1, m, n, k, *block, quantize=chooser.choice((0, 1, 1)))
    for batches, n, k in EXPERTS:
        yield from (Problem(2, batches, rows(2, 400), n, k, *block) for block in FINE_BLOCKS)
        for m in (2, 4, 8, 16, 32, 64, 128, 256, 1024):
            if batches * m <= 1 << 15:  # what the sweep has memory for
                yield Problem(chooser.choice((1, 2)) if m < 1024 else 2, batches, m, n, k)
    layers = sorted({*_sharded_layers(), *OTHER_LAYERS, *DEEPSEEK_V3})
    for n, k in chooser.sample(layers, len(layers)):
        counts = [rows(*bounds) for bounds in ROW_RANGES]
        if n <= NARROW:
            counts.append(rows(LONG_PREFILLS[0], LONG_PREFILLS[-1]))
        elif chooser.random() < 0.4:  # few of the others would have an M tail
            counts.append(chooser.choice((256, 512, 768, 1024)) + rows(1, 24))
        for m in counts:
            if m * n * k > MOST_PRODUCTS or m * max(n, k) >= MOST_VALUES:
                continue
            yield from _dense(m, n, k)
            if chooser.random() < 0.1:
                yield Problem(0, 1, m, n, k, 1, chooser.choice((32, 64, 128)))
