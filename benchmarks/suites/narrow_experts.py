"""`moe` against Humming's FP8 experts at prefill, where an expert is as narrow as on one GPU of eight.

The shape is experts x top-k x hidden x intermediate. Humming's tokens are sorted before the timing.
"""

from collections.abc import Iterator
from functools import cache, partial

import fp8blk
from fp8blk._command.bench import operands
from fp8blk._command.bench.contest import Case, Contest, Entrant, label
from fp8blk._command.bench.operands import OWN_CODES, relative_error
from fp8blk._command.bench.timing import race

from .. import humming_calls
from ..mixture import random_mixture, random_routing
from . import Selection

SHAPES = [(256, 6, 4096, 256)]  # DeepSeek V4 Flash
OTHER_SHAPES = [(256, 8, 7168, 256)]  # DeepSeek-V3


def cases(selection: Selection) -> Iterator[Case]:
    for shape in selection.shapes(SHAPES, OTHER_SHAPES):
        for tokens in selection.m((4096,), (1025,)):
            yield Case("moe", label(shape), tokens, f"M={tokens}", partial(_contest, tokens, *shape), race)


def _contest(tokens: int, experts: int, top_k: int, hidden: int, intermediate: int) -> Contest:
    mixture, x = random_mixture(experts, hidden, intermediate), operands.random_activations(tokens, hidden)
    ids, weights = random_routing(x, experts, top_k)
    error = partial(relative_error, mixture.reference(x, ids, weights))
    both = mixture.operands()
    humming = cache(lambda: humming_calls.moe("H-group", x, both[:2], both[2:], [ids], weights))
    entrants = [
        Entrant("fp8blk", "ours", lambda _: fp8blk.moe(x, *both, ids, weights), error, OWN_CODES),
        Entrant("Humming", "peer", lambda index: humming()(index), error, 2 * OWN_CODES),
    ]
    expert_bytes = 3 * hidden * intermediate
    return Contest(entrants, bytes_moved=experts * expert_bytes, flops=2 * ids.numel() * expert_bytes)
