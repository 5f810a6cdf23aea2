"""Triton kernels for the steps of a peer pipeline that SGLang's library lacks. SGLang uses Triton there too.

A slot is one of a token's top-k choices. Rows live in slabs of `slab_rows` rows, each with column-major
scales: one slab for each expert in DeepGEMM's masked layout, a single slab otherwise.
"""

# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8blk._command.bench.operands import BLOCK, FP8, ceil_div, empty_scales


@triton.jit
def _scale_offset(row, group, slab_rows, GROUPS: tl.constexpr):
    return ((row // slab_rows) * GROUPS + group) * slab_rows + row % slab_rows


@triton.jit
def _silu_mul_quantize(gate_up, codes, scales, rows, slab_rows, GROUPS: tl.constexpr):
    row = tl.program_id(0)
    if rows is not None:
        row = tl.load(rows + row)
    group = tl.program_id(1) * 8 + tl.arange(0, 8)
    column = group[:, None] * 128 + tl.arange(0, 128)[None, :]
    inside = group[:, None] < GROUPS
    start = row.to(tl.int64) * (GROUPS * 128)
    gate = tl.load(gate_up + 2 * start + column, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + 2 * start + GROUPS * 128 + column, mask=inside, other=0.0).to(tl.float32)
    value = gate * tl.sigmoid(gate) * up
    amax = tl.maximum(tl.max(tl.abs(value), axis=1), 1e-10)
    tl.store(codes + start + column, (value * (448.0 / amax)[:, None]).to(tl.float8e4nv), mask=inside)
    tl.store(scales + _scale_offset(row, group, slab_rows, GROUPS), amax / 448.0, mask=group < GROUPS)


def silu_mul_quantize(gate_up: Tensor, rows: Tensor | None = None, align: int = 4) -> tuple[Tensor, Tensor]:
    """With fp32 scales, on the listed rows only, or on all of them."""
    *leading, groups = *gate_up.shape[:-1], gate_up.shape[-1] // (2 * BLOCK)
    codes = gate_up.new_empty((*leading, groups * BLOCK), dtype=FP8)
    scales = empty_scales(*leading, groups, like=gate_up, align=align)
    grid = (len(gate_up if rows is None else rows), ceil_div(groups, 8))
    _silu_mul_quantize[grid](gate_up, codes, scales, rows, scales.stride(-1), groups)
    return codes, scales


@triton.jit
def _rank_slots(ids, ranks, counts, slots, STEP: tl.constexpr):
    expert = tl.program_id(0)
    count = 0
    for first in range(0, slots, STEP):
        slot = first + tl.arange(0, STEP)
        chosen = tl.load(ids + slot, mask=slot < slots, other=-1) == expert
        tl.store(ranks + slot, count + tl.cumsum(chosen.to(tl.int32), axis=0) - 1, mask=chosen)
        count += tl.sum(chosen.to(tl.int32))
    tl.store(counts + expert, count)


def rank_slots(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Each slot's place among those of its expert, and each expert's count of slots."""
    ranks, counts = ids.new_empty(ids.numel()), ids.new_empty(experts)
    step = min(max(triton.next_power_of_2(ids.numel()), 128), 8192)
    _rank_slots[(experts,)](ids, ranks, counts, ids.numel(), step, num_warps=16 if step > 1024 else 4)
    return ranks, counts


@triton.jit
def _scatter(
    codes,
    scales,
    scale_stride,
    ids,
    ranks,
    counts,
    out_codes,
    out_scales,
    slab_rows,
    rows,
    ends,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_LANES: tl.constexpr,
):
    slot = tl.program_id(0)
    token, expert = slot // TOP_K, tl.load(ids + slot)
    if ends is None:
        row = expert * slab_rows + tl.load(ranks + slot)
    else:
        each = tl.arange(0, EXPERT_LANES)
        count = tl.load(counts + each, mask=each < EXPERTS, other=0)
        padded = (count + 127) // 128 * 128
        row = tl.sum(tl.where(each < expert, padded, 0)) + tl.load(ranks + slot)
        if slot == 0:
            tl.store(ends + each, tl.cumsum(padded, axis=0) - padded + count, mask=each < EXPERTS)
    tl.store(rows + slot, row)

    column = tl.arange(0, GROUP_LANES * 128)
    inside = column < GROUPS * 128
    values = tl.load(codes + token.to(tl.int64) * (GROUPS * 128) + column, mask=inside)
    tl.store(out_codes + row.to(tl.int64) * (GROUPS * 128) + column, values, mask=inside)
    group = tl.arange(0, GROUP_LANES)
    scale = tl.load(scales + group * scale_stride + token, mask=group < GROUPS)
    tl.store(out_scales + _scale_offset(row, group, slab_rows, GROUPS), scale, mask=group < GROUPS)


def scatter(
    codes: Tensor, scales: Tensor, ids: Tensor, ranks: Tensor, counts: Tensor, slabs: tuple[int, ...]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Copies each token to its slots' rows. Gives codes, scales, each slot's row and DeepGEMM's layout.

    `slabs` is (experts, capacity) for the masked layout, which is described by the counts, or (rows,) for
    the contiguous one, described by each expert's end row. There experts start at multiples of 128.
    """
    groups, experts = scales.shape[1], len(counts)
    out_codes = codes.new_empty((*slabs, codes.shape[1]))
    out_scales = empty_scales(*slabs, groups, like=scales)
    rows = torch.empty_like(ranks)
    ends = torch.empty_like(counts) if len(slabs) == 1 else None
    _scatter[(len(rows),)](
        *(codes.view(torch.uint8), scales, scales.stride(1), ids, ranks, counts),
        *(out_codes.view(torch.uint8), out_scales, slabs[-1], rows, ends),
        *(ids.shape[1], groups, triton.next_power_of_2(groups), experts, triton.next_power_of_2(experts)),
    )
    return out_codes, out_scales, rows, counts if ends is None else ends


@triton.jit
def _combine(outputs, rows, weights, out, TOP_K: tl.constexpr, HIDDEN: tl.constexpr):
    token = tl.program_id(0)
    column = tl.program_id(1) * 1024 + tl.arange(0, 1024)
    total = tl.zeros((1024,), tl.float32)
    for choice in tl.static_range(TOP_K):
        row = tl.load(rows + token * TOP_K + choice).to(tl.int64)
        output = tl.load(outputs + row * HIDDEN + column, mask=column < HIDDEN, other=0.0)
        total += tl.load(weights + token * TOP_K + choice) * output.to(tl.float32)
    tl.store(out + token.to(tl.int64) * HIDDEN + column, total.to(tl.bfloat16), mask=column < HIDDEN)


def combine(outputs: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    (tokens, top_k), hidden = weights.shape, outputs.shape[-1]
    out = outputs.new_empty((tokens, hidden))
    _combine[(tokens, ceil_div(hidden, 1024))](outputs, rows, weights, out, top_k, hidden)
    return out
