"""What the gemm and linear suites share: their shapes, and the floors."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

import fp8blk
from fp8blk._command.bench import dense
from fp8blk._command.bench.contest import Case, Contest
from fp8blk._command.bench.operands import quantize, random_activations, rotating_weights

from . import floors
from .suites import Selection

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

CONFIGS: dict[str, dict[str, Any]] = {
    "invariant": {"batch_invariant": True},
    "116 SMs": {"num_sms": 116},
    "cutlass": {"backend": "cutlass"},
}


def dense_cases(op: str, selection: Selection) -> Iterator[Case]:
    for n, k in selection.shapes(SHAPES, OTHER_SHAPES):
        for m in selection.m(M, OTHER_M):
            yield dense.case(op, m, n, k, partial(_with_floors, op, m, n, k, selection.configs))


def _with_floors(op: str, m: int, n: int, k: int, configs: bool) -> Contest:
    contest = dense.CONTESTS[op](m, n, k)
    ours, *rivals = contest.entrants

    def configured(settings: dict[str, Any], index: int) -> Tensor:
        with fp8blk.config(**settings):
            return ours.call(index)

    extras = [
        replace(ours, name=name, role="extra", call=partial(configured, settings))
        for name, settings in CONFIGS.items()
        if configs
    ]
    weights, (a, _) = rotating_weights(n, k), quantize(random_activations(m, k))
    read = floors.read_only([w.codes for w in weights])
    return replace(contest, entrants=[ours, *extras, *rivals, read, floors.per_tensor(a, weights)])
