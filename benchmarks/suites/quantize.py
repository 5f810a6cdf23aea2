"""`quantize` and `silu_mul_quantize` against SGLang's quantizer. The shape is the result's K."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

import fp8blk
from fp8blk._command.bench import operands, peers
from fp8blk._command.bench.contest import Case, Contest, Entrant
from fp8blk._command.bench.operands import OWN_CODES, relative_error
from fp8blk._command.bench.timing import race

from .. import floors, peer_calls
from ..mixture import silu_mul
from . import Selection


def cases(selection: Selection) -> Iterator[Case]:
    for op, silu, widths in (("quantize", False, [(7168,), (2048,)]), ("silu_mul", True, [(2048,)])):
        for scale_format in ("ue8m0", "fp32"):
            for (k,) in selection.shapes(widths, [(3200,)]):
                for m in selection.m((1, 128, 4096, 16384), (3, 333, 1025)):
                    build = partial(_contest, m, k, silu, scale_format)
                    yield Case(f"{op} {scale_format}", str(k), m, "all", build, race)


def _contest(m: int, k: int, silu: bool, scale_format: str) -> Contest:
    width = 2 * k if silu else k
    inputs = operands.random_activations(operands.copies_to_rotate(2 * m * width), m, width).unbind()
    expected = silu_mul(inputs[-1]) if silu else inputs[-1].float()
    ue8m0 = scale_format == "ue8m0"

    def ours(index: int) -> tuple[Tensor, Tensor]:
        if silu:
            return fp8blk.silu_mul_quantize(inputs[index], scale_format=scale_format)
        return fp8blk.quantize(inputs[index], scale_format=scale_format)

    def sglang(index: int) -> tuple[Tensor, Tensor]:
        if silu and not ue8m0:  # Two launches: SGLang fuses them only for UE8M0 scales.
            return peers.sglang_quantize(peer_calls.sglang_silu_mul(inputs[index]))
        return peers.sglang_quantize(inputs[index], ue8m0=ue8m0, silu=silu)

    def error(result: tuple[Tensor, Tensor]) -> float:
        return relative_error(expected, operands.dequantize(*result))

    entrants = [
        Entrant("fp8blk", "ours", ours, error, OWN_CODES),
        Entrant("S", "peer", sglang, error, OWN_CODES),
        floors.read_only(inputs),
    ]
    return Contest(entrants, len(inputs), bytes_moved=m * (2 * width + k))
