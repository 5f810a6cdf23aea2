"""`routed_moe` against its steps: torch's product for the logits, then `route` or torch's top-k, then `moe`.

The shape is experts x top-k x hidden x intermediate, and M is the number of tokens. The floor is `moe` alone,
on experts that were chosen beforehand.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import fp8blk
from fp8blk._command.bench import operands
from fp8blk._command.bench.contest import Case, Contest, Entrant, label
from fp8blk._command.bench.operands import OWN_CODES, relative_error
from fp8blk._command.bench.timing import race

from ..mixture import random_mixture
from . import Selection

SHAPES = [(128, 8, 2048, 768), (256, 6, 4096, 256)]
OTHER_SHAPES = [(256, 8, 7168, 256)]  # an eighth of DeepSeek-V3


def cases(selection: Selection) -> Iterator[Case]:
    for shape in selection.shapes(SHAPES, OTHER_SHAPES):
        for tokens in selection.m((1, 4, 16, 128), (2, 33)):
            yield Case(
                "routed_moe", label(shape), tokens, f"M={tokens}", partial(_contest, tokens, *shape), race
            )


def _torch_route(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    best, ids = logits.topk(top_k)
    return ids, best.softmax(-1, dtype=torch.float32)


def _contest(tokens: int, experts: int, top_k: int, hidden: int, intermediate: int) -> Contest:
    mixture = random_mixture(experts, hidden, intermediate)
    chosen_bytes = min(tokens * top_k, experts) * 3 * hidden * intermediate
    # Each call has its own tokens and router, and so its own experts.
    copies = operands.copies_to_rotate(chosen_bytes)
    xs = operands.random_activations(copies, tokens, hidden)
    routers = operands.random_activations(copies, experts, hidden) / hidden**0.5
    # The checked call's chosen experts lead by far, or a logit's last bit would decide between them.
    leaders = torch.rand(tokens, experts, device=xs.device).argsort(1)[:, :top_k]
    xs[-1] += 12 * routers[-1][leaders].sum(1)
    routings = [_torch_route(x @ router.T, top_k) for x, router in zip(xs, routers, strict=True)]
    error = partial(relative_error, mixture.reference(xs[-1], *routings[-1]))
    weights = mixture.operands()

    def after(route: Callable[[Tensor, int], tuple[Tensor, Tensor]], index: int) -> Tensor:
        return fp8blk.moe(xs[index], *weights, *route(xs[index] @ routers[index].T, top_k))

    entrants = [
        Entrant(
            "fp8blk",
            "ours",
            lambda i: fp8blk.routed_moe(xs[i], routers[i], *weights, top_k),
            error,
            OWN_CODES,
        ),
        Entrant("route", "peer", partial(after, fp8blk.route), error, OWN_CODES),
        Entrant("topk", "peer", partial(after, _torch_route), error, OWN_CODES),
        Entrant("moe", "floor", lambda i: fp8blk.moe(xs[i], *weights, *routings[i]), error, OWN_CODES),
    ]
    return Contest(entrants, copies, bytes_moved=chosen_bytes)
