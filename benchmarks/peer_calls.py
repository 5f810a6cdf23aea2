"""The peers' calls that `fp8blk bench` has no use for."""

from typing import Any

import torch
from torch import Tensor

from fp8blk._command.bench.operands import Weight
from fp8blk._command.bench.peers import deep_gemm, sglang


def deep_gemm_contiguous(
    a: Tensor, a_scales: Tensor, w: Weight, layout: Tensor, *, pdl: bool, **options: Any
) -> Tensor:
    out = a.new_empty((len(a), w.codes.shape[1]), dtype=torch.bfloat16)
    deep_gemm(pdl).m_grouped_fp8_gemm_nt_contiguous(
        (a, a_scales), (w.codes, w.scales), out, layout, **options
    )
    return out


def deep_gemm_masked(
    a: Tensor, a_scales: Tensor, w: Weight, masked_m: Tensor, expected_m: int, *, pdl: bool
) -> Tensor:
    out = a.new_empty((*a.shape[:2], w.codes.shape[1]), dtype=torch.bfloat16)
    deep_gemm(pdl).fp8_m_grouped_gemm_nt_masked((a, a_scales), (w.codes, w.scales), out, masked_m, expected_m)
    return out


def sglang_silu_mul(gate_up: Tensor) -> Tensor:
    out = gate_up.new_empty((len(gate_up), gate_up.shape[1] // 2))
    sglang().silu_and_mul(out, gate_up)
    return out
