"""Asks the planner which paths through the GEMM it takes, and finds small problems that take each one.

Nothing here lists kernels, so a new variant or a new way of launching one is tested once it is chosen.
"""

import collections
import functools
import itertools
import random
import re
from typing import NamedTuple

import fp8blk
from fp8blk._library import describe_plan

H100 = -1
_SURVEYED = 48_000
_FINE_BLOCKS = ((128, 64), (128, 64), (64, 64), (1, 64), (32, 32), (16, 32), (1, 32))
_BLOCK_SIZES = ((128, 128),) * 8 + ((1, 128), (64, 128), (1, -1), (-1, -1)) + _FINE_BLOCKS
_NUM_SMS = (None, None, None, 2, 4, 8, 24)  # with few SMs, small problems get the plans of large ones
_LONGEST_RING = 16 * 128  # values of K that the most stages hold


class Case(NamedTuple):
    op: str
    m: int
    n: int
    k: int
    block_size: tuple[int, int]
    num_sms: int | None


def path_of(case, device):
    """The plan's description, without the counts that select no other code."""
    with fp8blk.config(num_sms=case.num_sms):
        description = describe_plan(*case[1:5], case.op == "linear", device)
    return re.sub(r", \d+ (stages|CTAs)|(?<=split) in \d+| on \d+ SMs", "", description)


def random_cases(count, seed):
    """Sizes from 1 to past a large model's, each power of two as likely as the next."""
    generator = random.Random(seed)

    def size(least_power, greatest_power, *multiples):
        multiple = generator.choice(multiples)
        return -(-int(2 ** generator.uniform(least_power, greatest_power)) // multiple) * multiple

    for _ in range(count):
        yield Case(
            generator.choice(("gemm", "linear")),
            size(0, 14, 1),
            size(5, 15, 1, 8, 8, 128),  # with a multiple of 8, 16-bit results leave through TMA
            size(7, 15, 16, 16, 128),
            generator.choice(_BLOCK_SIZES),
            generator.choice(_NUM_SMS),
        )


def _just_past_whole_tiles():
    """Few random sizes have an M tail."""
    for m, n, num_sms in itertools.product((513, 1025, 2050), (256, 512, 1024, 4096), _NUM_SMS[2:]):
        yield Case("gemm", m, n, 4096, (128, 128), num_sms)


def _size(case):
    return (case.m + case.n) * case.k + case.m * case.n


def _is_dull(case):
    """Whether it would hide a wrong scale index, or a wrong second lap of the ring of stages."""
    return case.n <= 128 or -1 in case.block_size, case.k <= _LONGEST_RING


@functools.cache
def _survey(device):
    found = collections.defaultdict(list)
    for case in (*random_cases(_SURVEYED, seed=0), *_just_past_whole_tiles()):
        found[path_of(case, device)].append(case)
    return dict(sorted(found.items()))


def _chosen(cases):
    """The two smallest cases among the least dull, and then the smallest of all."""
    return [*sorted(cases, key=lambda case: (_is_dull(case), _size(case)))[:2], min(cases, key=_size)]


@functools.cache
def cases_by_path(device):
    return {path: _chosen(cases) for path, cases in _survey(device).items()}


def can_be_specialized(case):
    """Given fp32 scales, a bf16 result and no bias. One token's scales are not loaded as columns."""
    return case.block_size in ((128, 128), (128, 64)) and case.n % 8 == 0 and case.k > 128 and case.m > 1


@functools.cache
def specialized_cases_by_path(device):
    found = {
        path: [case for case in cases if can_be_specialized(case)]
        for path, cases in _survey(device).items()
        if "beside" not in path and "in pairs" not in path
    }
    return {path: _chosen(cases) for path, cases in found.items() if cases}
