"""One dense decoder layer at Qwen3-32B's sizes, without its attention.

`best` takes the fastest peer for each projection, found by a race on that projection alone. SGLang's
kernels do the peers' and bf16's norms and activation.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch.nn.functional as F
from torch import Tensor

import fp8blk
from fp8blk._command.bench import operands, peers
from fp8blk._command.bench.contest import Case, Contest, Entrant
from fp8blk._command.bench.operands import OWN_CODES, Weight, relative_error
from fp8blk._command.bench.results import Role
from fp8blk._command.bench.timing import race

from .. import peer_calls, peer_kernels
from ..mixture import silu_mul
from . import Selection

HIDDEN, ATTENTION, KEYS_AND_VALUES, INTERMEDIATE = 5120, 8192, 2048, 25600
PROJECTIONS = {
    "qkv": (ATTENTION + KEYS_AND_VALUES, HIDDEN),
    "output": (HIDDEN, ATTENTION),
    "gate_up": (2 * INTERMEDIATE, HIDDEN),
    "down": (HIDDEN, INTERMEDIATE),
}
NORM_EPS = 1e-6
TOLERANCE = 0.1  # Three quantizations lie between the input and the output.


def cases(selection: Selection) -> Iterator[Case]:
    for m in selection.m((1, 16, 128, 4096), (3, 100, 1025)):
        yield Case("layer", "Qwen3-32B", m, f"M={m}", partial(_contest, m), race)


def _after_silu(linear: peers.Linear, gate_up: Tensor, w: Weight) -> Tensor:
    return linear(peer_calls.sglang_silu_mul(gate_up), w)


def _after_fused_silu(gemm: peers.Gemm, align: int, gate_up: Tensor, w: Weight) -> Tensor:
    return gemm(*peer_kernels.silu_mul_quantize(gate_up, align=align), w)


def _candidates(projection: str) -> Mapping[str, peers.Linear]:
    """The peers' ways through a projection. That of `down` starts before the activation."""
    if projection != "down":
        return peers.LINEARS
    return {
        **{name: partial(_after_silu, linear) for name, linear in peers.LINEARS.items()},
        **{f"fused {name}": partial(_after_fused_silu, *gemm) for name, gemm in peers.GEMMS.items()},
    }


def _fastest_candidate(projection: str, m: int) -> str:
    n, k = PROJECTIONS[projection]
    weights = operands.rotating_weights(n, k)
    x = operands.random_activations(m, 2 * k if projection == "down" else k)
    activations = silu_mul(x) if projection == "down" else x.float()
    error = partial(relative_error, activations @ weights[-1].dequantized().T)

    def entrant(name: str, linear: peers.Linear) -> Entrant:
        return Entrant(name, "peer", lambda index: linear(x, weights[index]), error, OWN_CODES)

    entrants = [entrant(name, linear) for name, linear in _candidates(projection).items()]
    outcomes = race(Contest(entrants, len(weights), bytes_moved=n * k, flops=2 * m * n * k))
    # Where none works, the first is chosen, and the layer's row then shows its error.
    return min(outcomes, key=lambda o: o.value if o.status == "ok" and o.value else math.inf).name


def _contest(m: int) -> Contest:
    # The four weights are 487 MB together, so one copy of each is enough.
    w_qkv, w_output, w_gate_up, w_down = weights = [
        operands.rotating_weights(*nk)[-1] for nk in PROJECTIONS.values()
    ]
    x, residual, attended = (operands.random_activations(m, width) for width in (HIDDEN, HIDDEN, ATTENTION))
    norm_1, norm_2 = 1 + operands.random_activations(2, HIDDEN) / 4

    def reference() -> tuple[Tensor, Tensor]:
        stream = x.float() + residual.float()
        qkv = F.rms_norm(stream, [HIDDEN], norm_1.float(), NORM_EPS) @ w_qkv.dequantized().T
        stream += attended.float() @ w_output.dequantized().T
        gate_up = F.rms_norm(stream, [HIDDEN], norm_2.float(), NORM_EPS) @ w_gate_up.dequantized().T
        return qkv, silu_mul(gate_up) @ w_down.dequantized().T

    def ours(_: int, fused: bool = True) -> tuple[Tensor, Tensor]:
        a, scales, stream = fp8blk.rms_norm_quantize(x, norm_1, residual, norm_eps=NORM_EPS)
        qkv = fp8blk.gemm(a, scales, w_qkv.codes, w_qkv.scales)
        output = fp8blk.linear(attended, w_output.codes, w_output.scales)
        a, scales, stream = fp8blk.rms_norm_quantize(output, norm_2, stream, norm_eps=NORM_EPS)
        if fused:
            a, scales = fp8blk.gemm_silu_mul_quantize(a, scales, w_gate_up.codes, w_gate_up.scales)
        else:
            a, scales = fp8blk.silu_mul_quantize(fp8blk.gemm(a, scales, w_gate_up.codes, w_gate_up.scales))
        return qkv, fp8blk.gemm(a, scales, w_down.codes, w_down.scales)

    def composed(steps: Sequence[peers.Linear]) -> Callable[[int], tuple[Tensor, Tensor]]:
        to_qkv, to_output, to_gate_up, to_down = steps
        hidden, stream = x.clone(), residual.clone()  # SGLang's norm overwrites both.

        def call(_: int) -> tuple[Tensor, Tensor]:
            peers.sglang().fused_add_rmsnorm(hidden, stream, norm_1, NORM_EPS, True)
            qkv = to_qkv(hidden, w_qkv)
            output = to_output(attended, w_output)
            peers.sglang().fused_add_rmsnorm(output, stream, norm_2, NORM_EPS, True)
            return qkv, to_down(to_gate_up(output, w_gate_up), w_down)

        return call

    expected = reference()

    def error(results: tuple[Tensor, Tensor]) -> float:
        return math.hypot(*map(relative_error, expected, results))

    def rival(name: str, role: Role, steps: Sequence[peers.Linear]) -> Entrant:
        return Entrant(name, role, composed(steps), error, TOLERANCE, in_place=True)

    def chosen(names: Sequence[str]) -> list[peers.Linear]:
        return [_candidates(projection)[name] for projection, name in zip(PROJECTIONS, names, strict=True)]

    def bf16(x: Tensor, w: Weight) -> Tensor:
        return F.linear(x, w.bf16)

    best = [_fastest_candidate(projection, m) for projection in PROJECTIONS]
    entrants = [
        Entrant("fp8blk", "ours", ours, error, TOLERANCE),
        Entrant("unfused", "extra", partial(ours, fused=False), error, TOLERANCE),
        rival("best", "peer", chosen(best)),
        rival("D", "peer", chosen(["D", "D", "D", "fused D"])),
        rival("D+pdl", "peer", chosen(["D+pdl", "D+pdl", "D+pdl", "fused D+pdl"])),
        rival("bf16", "bf16", [bf16, bf16, bf16, partial(_after_silu, bf16)]),
    ]
    size = sum(w.codes.numel() for w in weights)
    note = "best is " + ", ".join(f"{name} for {p}" for p, name in zip(PROJECTIONS, best, strict=True))
    return Contest(entrants, bytes_moved=size, flops=2 * m * size, note=note)
