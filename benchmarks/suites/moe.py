"""`moe` against a pipeline of DeepGEMM's grouped GEMMs, SGLang's quantizer and Triton kernels.

The shape is experts x top-k x hidden x intermediate, and M is the number of tokens. The pipeline runs with
DeepGEMM's masked layout (mask) and with its contiguous one (cont); "+" adds programmatic dependent launch.
In both it touches only live rows. The floor reads as many bytes as the chosen experts' weights hold.
"""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

import fp8blk
from fp8blk._command.bench import operands, peers
from fp8blk._command.bench.contest import Case, Contest, Entrant, label
from fp8blk._command.bench.operands import OWN_CODES, Weight, relative_error
from fp8blk._command.bench.timing import race

from .. import floors, peer_calls, peer_kernels
from ..mixture import Mixture, random_mixture, random_routing, rotated_routings
from . import Selection

SHAPES = [(128, 8, 2048, 768), (32, 8, 7168, 2048)]  # Qwen3-30B-A3B, and a slice of DeepSeek-V3
OTHER_SHAPES = [(64, 6, 2048, 1408)]  # DeepSeek-V2-Lite


def cases(selection: Selection) -> Iterator[Case]:
    for shape in selection.shapes(SHAPES, OTHER_SHAPES):
        for routing in ("even", "skewed"):
            for tokens in selection.m((1, 16, 128, 4096), (3, 100, 1025)):
                build = partial(_contest, tokens, routing == "skewed", *shape)
                yield Case(f"moe {routing}", label(shape), tokens, f"M={tokens}", build, race)


def _pipeline(x: Tensor, mixture: Mixture, ids: Tensor, weights: Tensor, masked: bool, pdl: bool) -> Tensor:
    experts, slots = len(mixture.w13.codes), ids.numel()
    # Sized for the worst routing, as a captured graph must be.
    slabs = (
        (experts, operands.round_up(len(x), 128))
        if masked
        else (operands.round_up(slots + 127 * min(experts, slots), 128),)
    )
    ranks, counts = peer_kernels.rank_slots(ids, experts)
    a, scales, rows, layout = peer_kernels.scatter(*peers.sglang_quantize(x), ids, ranks, counts, slabs)

    def multiply(a: Tensor, scales: Tensor, w: Weight) -> Tensor:
        mean_rows = operands.ceil_div(slots, experts)
        if masked:
            return peer_calls.deep_gemm_masked(a, scales, w, layout, mean_rows, pdl=pdl)
        return peer_calls.deep_gemm_contiguous(
            a, scales, w, layout, pdl=pdl, use_psum_layout=True, expected_m_for_psum_layout=mean_rows
        )

    a, scales = peer_kernels.silu_mul_quantize(multiply(a, scales, mixture.w13), rows)
    return peer_kernels.combine(multiply(a, scales, mixture.w2), rows, weights)


def _contest(tokens: int, skewed: bool, experts: int, top_k: int, hidden: int, intermediate: int) -> Contest:
    mixture = random_mixture(experts, hidden, intermediate)
    x = operands.random_activations(tokens, hidden)
    ids, weights = random_routing(x, experts, top_k, skewed)
    expert_bytes = 3 * hidden * intermediate
    chosen_bytes = len(ids.unique()) * expert_bytes
    routings = rotated_routings(ids, experts, expert_bytes)
    copies = len(routings)
    error = partial(relative_error, mixture.reference(x, routings[-1], weights))

    def ours(index: int) -> Tensor:
        return fp8blk.moe(x, *mixture.operands(), routings[index], weights)

    def peer(masked: bool, pdl: bool) -> Entrant:
        name = ("mask" if masked else "cont") + "+" * pdl
        return Entrant(
            name, "peer", lambda i: _pipeline(x, mixture, routings[i], weights, masked, pdl), error, OWN_CODES
        )

    entrants = [
        Entrant("fp8blk", "ours", ours, error, OWN_CODES),
        *(peer(masked, pdl) for masked in (True, False) for pdl in (False, True)),
        floors.read_only(mixture.codes.split(chosen_bytes)[:copies]),
    ]
    return Contest(entrants, copies, bytes_moved=chosen_bytes, flops=2 * ids.numel() * expert_bytes)
