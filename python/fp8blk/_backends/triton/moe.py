"""A mixture-of-experts layer: sort the slots, multiply, activate, multiply, combine.

A slot is one of a token's `top_k` choices. Sorted by expert, the slots with a valid id are the rows of two
grouped products.
"""

from collections.abc import Sequence
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._activation import Activation
from ..._formats import activation_group
from ..._ops.moe import fake_moe
from ..._scales import block_count, unpacked_format
from ..interface import Options
from ..reference.routing import local_ids
from .portable import loop, store_rounded, to_float, wait_for_inputs
from .products import grouped_gemm
from .quantizers import activate, quantize
from .target import target_of

_BLOCK = tl.constexpr(1024)


@triton.jit(do_not_specialize=["slot_count"], do_not_specialize_on_alignment=["ids", "slot_weights"])
def _sort_slots(
    ids: tl.tensor,
    slot_weights: tl.tensor,
    offsets: tl.tensor,
    slot_rows: tl.tensor,
    row_tokens: tl.tensor,
    row_weights: tl.tensor | None,
    row_experts: tl.tensor | None,
    slot_count: tl.int32,
    top_k: tl.int32,
    OVERLAPS: tl.constexpr,
) -> None:
    """Each program places one expert's slots, in their order, after those of the experts before it."""
    wait_for_inputs(OVERLAPS)
    expert = tl.program_id(0)
    earlier = tl.zeros((_BLOCK,), tl.int32)
    for first in loop(0, slot_count, _BLOCK):
        slots = first + tl.arange(0, _BLOCK)
        chosen = tl.load(ids + slots, slots < slot_count, other=-1)
        earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    end = tl.sum(earlier)
    for first in loop(0, slot_count, _BLOCK):
        slots = first + tl.arange(0, _BLOCK)
        own = tl.load(ids + slots, slots < slot_count, other=-1) == expert
        rows = end + tl.cumsum(own.to(tl.int32)) - 1
        tl.store(slot_rows + slots, rows, own)
        tl.store(row_tokens + rows, slots // top_k, own)
        if row_weights is not None:
            tl.store(row_weights + rows, to_float(tl.load(slot_weights + slots, own)), own)
        if row_experts is not None:
            tl.store(row_experts + rows, expert, own)
        end += tl.sum(own.to(tl.int32))
    tl.store(offsets + expert, end)


@triton.jit(do_not_specialize=["experts"], do_not_specialize_on_alignment=["ids", "slot_weights"])
def _combine_slots(
    y: tl.tensor,
    ids: tl.tensor,
    slot_weights: tl.tensor | None,
    slot_rows: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    experts: tl.int32,
    hidden: tl.int32,
    factor: tl.float32,
    SLOTS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Each row of `out` is the weighted sum of `SLOTS` neighbouring slots."""
    wait_for_inputs(OVERLAPS)
    blocks = tl.cdiv(hidden, _BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * _BLOCK + tl.arange(0, _BLOCK)
    total = tl.zeros((_BLOCK,), tl.float32)
    for choice in range(SLOTS):
        slot = row * SLOTS + choice
        expert = tl.load(ids + slot)
        valid = (expert >= 0) & (expert < experts)
        source = tl.load(slot_rows + slot, valid, other=0).to(tl.int64)
        mask = columns < tl.where(valid, hidden, 0)
        values = to_float(tl.load(y + source * hidden + columns, mask))
        if bias is not None:
            values += to_float(tl.load(bias + expert.to(tl.int64) * hidden + columns, mask))
        weight = factor if slot_weights is None else to_float(tl.load(slot_weights + slot)) * factor
        total += tl.where(valid, values * weight, 0.0)
    store_rounded(out + row * hidden + columns, total, columns < hidden)


def moe(
    x: Tensor,
    w13: Tensor,
    w13_scales: Tensor,
    w2: Tensor,
    w2_scales: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    block_size: Sequence[int],
    activation: str,
    routed_scaling_factor: float,
    apply_router_weight_on_input: bool,
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
    swiglu_limit: float | None,
    swiglu_alpha: float,
    swiglu_beta: float,
    scale_format: str,
    expert_map: Tensor | None,
    combine: bool,
    options: Options,
    upconverts: bool,
) -> Tensor:
    overlap = target_of(x.device).overlap
    experts, hidden, slots, top_k = len(w13), x.shape[1], topk_ids.numel(), topk_ids.shape[1]
    ids, slot_weights = local_ids(topk_ids, expert_map).contiguous(), topk_weights.contiguous()
    offsets, slot_rows, row_tokens = (
        x.new_empty(size, dtype=torch.int32) for size in (experts, slots, slots)
    )
    row_weights = x.new_empty(slots, dtype=torch.float32) if apply_router_weight_on_input else None
    row_experts = None if w13_bias is None else torch.empty_like(row_tokens)
    _sort_slots[(experts,)](
        ids, slot_weights, offsets, slot_rows, row_tokens, row_weights, row_experts, slots, top_k, **overlap
    )

    product = partial(
        grouped_gemm,
        offsets=offsets,
        out_dtype=x.dtype,
        block_size=block_size,
        options=options,
        upconverts=upconverts,
    )
    group_size = activation_group(w13, block_size)
    a, a_scales = (x, None) if upconverts else quantize(x, group_size, unpacked_format(scale_format))
    h = product(a, a_scales, w13, w13_scales, a_rows=row_tokens)
    a, a_scales = activate(
        h,
        Activation(activation, swiglu_limit, swiglu_alpha, swiglu_beta),
        None if upconverts else group_size,
        unpacked_format(scale_format),
        counts=offsets[-1:],
        row_factors=row_weights,
        bias=w13_bias,
        row_experts=row_experts,
    )
    y = product(a, a_scales, w2, w2_scales)

    out = fake_moe(x, topk_ids, combine)
    _combine_slots[(out.numel() // hidden * block_count(hidden, _BLOCK.value),)](
        y,
        ids,
        None if apply_router_weight_on_input else slot_weights,
        slot_rows,
        None if w2_bias is None else w2_bias.contiguous(),
        out,
        experts,
        hidden,
        routed_scaling_factor,
        SLOTS=top_k if combine else 1,
        **overlap,
    )
    return out
