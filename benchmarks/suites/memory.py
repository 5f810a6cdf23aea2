"""Peak memory of one call beyond its operands and its result, in megabytes.

On the CPU it is the growth of the resident set; on the GPU it comes from the allocator's statistics.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fp8blk
from fp8blk._command.bench import operands
from fp8blk._command.bench.contest import Case, Contest, Entrant, label
from fp8blk._command.bench.operands import OWN_CODES, SAME_CODES, Weight, relative_error
from fp8blk._command.bench.results import Outcome
from fp8blk._command.bench.timing import checked_outcomes

from .. import peak_memory
from ..mixture import random_mixture, random_routing
from ..weight_tools import TOOLS, Tool
from . import Selection

MOE_SHAPES = [(experts, 8, 2048, 768) for experts in (32, 128, 512)]
WEIGHT_SHAPES = [(7168, 16384)]


def cases(selection: Selection) -> Iterator[Case]:
    on_cpu, on_gpu = (
        partial(checked_outcomes, measure=partial(_peak, method))
        for method in (peak_memory.on_cpu, peak_memory.on_gpu)
    )
    for n, k in selection.shapes(WEIGHT_SHAPES):
        for m in selection.m((16, 512)):
            yield Case("gemm cpu", label((n, k)), m, "all", partial(_gemm, m, n, k, "cpu"), on_cpu)
        for m in selection.m((1, 128, 4096)) if torch.cuda.is_available() else ():
            yield Case("gemm cuda", label((n, k)), m, "all", partial(_gemm, m, n, k, "cuda"), on_gpu)
        for device, measure in [("cpu", on_cpu), ("cuda", on_gpu)][: 1 + torch.cuda.is_available()]:
            for name, tool in TOOLS.items():
                build = partial(_weight_tool, tool, n, k, device)
                yield Case(f"weight tools {device}", f"{name} {label((n, k))}", n, "all", build, measure)
    for shape in selection.shapes(MOE_SHAPES) if torch.cuda.is_available() else ():
        for tokens in selection.m((16, 512, 4096)):
            yield Case("moe cuda", label(shape), tokens, "all", partial(_moe, tokens, *shape), on_gpu)


def _gemm(m: int, n: int, k: int, device: str) -> Contest:
    codes = operands.random_codes(n, k, device=device)
    w = Weight(codes, operands.random_scales(codes))
    a, a_scales = operands.quantize(operands.random_activations(m, k, device=device))

    def error(out: Tensor) -> float:
        return relative_error(operands.dequantize(a, a_scales) @ w.dequantized().T, out)

    return Contest(
        [Entrant("MB", "ours", lambda _: fp8blk.gemm(a, a_scales, w.codes, w.scales), error, SAME_CODES)]
    )


def _weight_tool(tool: Tool, n: int, k: int, device: str) -> Contest:
    codes = operands.random_codes(n, k, device=device)
    return Contest([tool(Weight(codes, operands.random_scales(codes)))])


def _moe(tokens: int, experts: int, top_k: int, hidden: int, intermediate: int) -> Contest:
    mixture = random_mixture(experts, hidden, intermediate)
    x = operands.random_activations(tokens, hidden)
    routing = random_routing(x, experts, top_k)
    error = partial(relative_error, mixture.reference(x, *routing))
    return Contest(
        [Entrant("MB", "ours", lambda _: fp8blk.moe(x, *mixture.operands(), *routing), error, OWN_CODES)]
    )


def _peak(method: Callable[..., tuple[Any, float]], entrant: Entrant, outcome: Outcome) -> Any:
    result, outcome.value = method(partial(entrant.call, -1))
    return result
