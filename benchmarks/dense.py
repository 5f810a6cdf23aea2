"""What the gemm and linear suites share: their shapes, and the entrants beside the peers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

import fp8blk

from . import floors
from .contest import Case, Contest, Entrant, Selection, label
from .operands import Weight
from .timing import race

SHAPES = [  # N x K of DeepSeek-V3's and Qwen3-MoE's layers
    (2112, 7168),
    (576, 7168),
    (24576, 1536),
    (32768, 512),
    (7168, 16384),
    (4096, 7168),
    (7168, 2048),
]
M = (1, 16, 64, 128, 512, 4096)

OTHER_SHAPES = [
    (6144, 4096),  # Qwen3-8B, QKV
    (5120, 25600),  # Qwen3-32B, down
    (1280, 8192),  # Llama-70B, QKV on one of eight ranks
    (5120, 3200),  # Qwen3-32B, down on one of eight ranks: an odd number of groups
    (2048, 192),  # Qwen3-30B-A3B, down on one of four ranks: a short last group
]
OTHER_M = (3, 24, 33, 100, 200, 333, 1025)


def dense_cases(
    op: str, build: Callable[[int, int, int, bool], Contest], selection: Selection
) -> Iterator[Case]:
    for n, k in selection.shapes(SHAPES, OTHER_SHAPES):
        for m in selection.m(M, OTHER_M):
            band = "M<=32" if m <= 32 else "M 33-512" if m <= 512 else "M>512"
            yield Case(op, label((n, k)), m, band, partial(build, m, n, k, selection.cutlass), race)


def dense_contest(
    ours: Entrant, rivals: Sequence[Entrant], a: Tensor, weights: Sequence[Weight], cutlass: bool
) -> Contest:
    def with_cutlass(index: int) -> Tensor:
        with fp8blk.config(backend="cutlass"):
            return ours.call(index)

    extras = [replace(ours, name="cutlass", role="extra", call=with_cutlass)] if cutlass else []
    read = floors.read_only([w.codes for w in weights])
    entrants = [ours, *extras, *rivals, read, floors.per_tensor(a, weights)]
    size = weights[0].codes.numel()
    return Contest(entrants, len(weights), bytes_moved=size, flops=2 * len(a) * size)
