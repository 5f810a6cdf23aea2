"""A dense layer from one attention to the next, as one kernel and as the separate ops.

The shape is the size of attention's output x hidden x intermediate x the rows of the QKV projection.
"""

import math
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import fp8blk
from fp8blk._command.bench import operands
from fp8blk._command.bench.contest import Case, Contest, Entrant, label
from fp8blk._command.bench.operands import Weight, relative_error
from fp8blk._command.bench.timing import race

from ..mixture import silu_mul
from . import Selection
from .layer import NORM_EPS, TOLERANCE

# Qwen3-4B, 8B and 32B, and then Llama-3.2-1B and Qwen2-7B.
SHAPES = [(4096, 2560, 9728, 6144), (4096, 4096, 12288, 6144), (8192, 5120, 25600, 10240)]
OTHER_SHAPES = [(2048, 2048, 8192, 3072), (3584, 3584, 18944, 4608)]


def cases(selection: Selection) -> Iterator[Case]:
    for shape in selection.shapes(SHAPES, OTHER_SHAPES):
        for m in selection.m((1, 16), (3, 9)):
            yield Case("chain", label(shape), m, f"M={m}", partial(_contest, m, *shape), race)


def _weight(n: int, k: int) -> Weight:
    codes = operands.random_codes(n, k)
    return Weight(codes, operands.random_scales(codes))


def _contest(m: int, attention: int, hidden: int, intermediate: int, qkv: int) -> Contest:
    shapes = [(hidden, attention), (2 * intermediate, hidden), (hidden, intermediate), (qkv, hidden)]
    size = sum(map(math.prod, shapes))
    layers = [[_weight(*shape) for shape in shapes] for _ in range(operands.copies_to_rotate(size))]
    x, residual = (operands.random_activations(m, width) for width in (attention, hidden))
    norm_1, norm_2 = 1 + operands.random_activations(2, hidden) / 4

    def reference() -> Tensor:
        output, gate_up, down, last = (w.dequantized().T for w in layers[-1])
        stream = x.float() @ output + residual
        stream += silu_mul(F.rms_norm(stream, [hidden], norm_1.float(), NORM_EPS) @ gate_up) @ down
        return F.rms_norm(stream, [hidden], norm_2.float(), NORM_EPS) @ last

    def joined(index: int) -> Tensor:
        output, gate_up, down, last = ((w.codes, w.scales) for w in layers[index])
        arguments = (x, residual, *output, norm_1, *gate_up, *down, norm_2, *last, None, NORM_EPS)
        return torch.ops.fp8blk._layer_chain(*arguments)[0]

    def apart(index: int) -> Tensor:
        output, gate_up, down, last = ((w.codes, w.scales) for w in layers[index])
        *a, stream = fp8blk.rms_norm_quantize(fp8blk.linear(x, *output), norm_1, residual, norm_eps=NORM_EPS)
        y = fp8blk.gemm(*fp8blk.gemm_silu_mul_quantize(*a, *gate_up), *down)
        return fp8blk.gemm(*fp8blk.rms_norm_quantize(y, norm_2, stream, norm_eps=NORM_EPS)[:2], *last)

    error = partial(relative_error, reference())
    entrants = [
        Entrant("fp8blk", "ours", joined, error, TOLERANCE),
        Entrant("apart", "peer", apart, error, TOLERANCE),
    ]
    return Contest(entrants, len(layers), bytes_moved=size, flops=2 * m * size)
