"""What no blockwise kernel is expected to beat: only reading the weights, and a per-tensor GEMM."""

from collections.abc import Sequence
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8blk._command.bench.contest import Entrant
from fp8blk._command.bench.operands import OWN_CODES, Weight, ceil_div, relative_error

_WORDS_A_PROGRAM = 4096


@triton.jit
def _sum_words(words, sums, count, WORDS: tl.constexpr):  # type: ignore[no-untyped-def]
    index = tl.program_id(0).to(tl.int64) * WORDS + tl.arange(0, WORDS)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(words + index, mask=index < count, other=0)))


def read_only(copies: Sequence[Tensor]) -> Entrant:
    words = [copy.view(-1).view(torch.int32) for copy in copies]
    count = len(words[0])

    def call(index: int) -> Tensor:
        sums = words[index].new_empty(ceil_div(count, _WORDS_A_PROGRAM))
        _sum_words[(len(sums),)](words[index], sums, count, _WORDS_A_PROGRAM, num_warps=8)
        return sums

    def error(sums: Tensor) -> float:
        return float(sums.sum(dtype=torch.int32) != words[-1].sum(dtype=torch.int32))

    return Entrant("read", "floor", call, error, tolerance=0)


def per_tensor(a: Tensor, weights: Sequence[Weight]) -> Entrant:
    one = torch.ones((), device=a.device)

    def call(index: int) -> Tensor:
        w = weights[index].codes
        return torch._scaled_mm(a, w.t(), one, one, out_dtype=torch.bfloat16, use_fast_accum=True)

    expected = a.float() @ weights[-1].codes.float().T
    return Entrant("tensor", "floor", call, partial(relative_error, expected), OWN_CODES)
