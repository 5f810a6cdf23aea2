"""Experts as two `grouped_gemm`s, for the recipes and activations that `moe` lacks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _formats, _scales
from .._backends.reference.quantizers import encode_static
from .._ops.gemm import grouped_gemm
from .._ops.quantize import quantize
from .._ops.weights import dequantize_weight, quantize_weight


class Projection(NamedTuple):
    codes: Tensor
    scales: Tensor
    bias: Tensor | None
    input_scales: Tensor | None
    block_size: tuple[int, int]
    scale_format: str


def _product(rows: Tensor, experts: Tensor, offsets: Tensor, w: Projection, dtype: torch.dtype) -> Tensor:
    group = _formats.activation_group(w.codes, w.block_size)
    if w.input_scales is None:
        a, a_scales = quantize(rows, group, scale_format=w.scale_format.replace("ue8m0", "pow2"))
    else:
        static = w.input_scales.float()[experts, None]
        a, a_scales = (
            encode_static(rows, static),
            static.expand(_scales.activation_shape(rows.shape, group, False)),
        )
    return grouped_gemm(a, a_scales, w.codes, w.scales, offsets, block_size=w.block_size, out_dtype=dtype)


class _WithInputGradient(torch.autograd.Function):
    """`_product`, with quantizing taken as the identity."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, experts: Tensor, offsets: Tensor, w: Projection, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(offsets, w.codes, w.scales)
        ctx.block_size, ctx.dtype = w.block_size, rows.dtype
        return _product(rows, experts, offsets, w, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        offsets, codes, scales = ctx.saved_tensors
        transposed = quantize_weight(dequantize_weight(codes, scales, ctx.block_size).mT)
        result = grouped_gemm(*quantize(grad), *transposed, offsets, out_dtype=ctx.dtype)
        return result, None, None, None, None


def run(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    first: Projection,
    second: Projection,
    activate: Callable[[Tensor], Tensor],
    after_down: Callable[[Tensor, Tensor], Tensor] | None,
) -> Tensor:
    count = len(first.codes)
    is_live = (ids >= 0) & (ids < count)
    sorted_ids, slots = torch.where(is_live, ids, count).flatten().sort(stable=True)
    each_expert = torch.arange(count, device=x.device, dtype=sorted_ids.dtype)
    offsets = torch.searchsorted(sorted_ids, each_expert, right=True, out_int32=True)
    experts, has_expert = sorted_ids.clamp(max=count - 1), (sorted_ids < count)[:, None]

    def project(rows: Tensor, w: Projection) -> Tensor:
        if rows.requires_grad and torch.is_grad_enabled():
            # The products leave the rows past the last expert's unwritten.
            y = _WithInputGradient.apply(torch.where(has_expert, rows, 0), experts, offsets, w, x.dtype)
        else:
            y = _product(rows, experts, offsets, w, x.dtype)
        return torch.where(has_expert, y if w.bias is None else y + w.bias[experts].to(y.dtype), 0)

    y = project(activate(project(x[slots // ids.shape[1]], first)), second)
    if after_down is not None:
        y = after_down(y, experts)
    by_slot = torch.empty_like(y).index_copy(0, slots, y).unflatten(0, ids.shape)
    return (by_slot.float() * torch.where(is_live, weights.float(), 0)[..., None]).sum(1).to(x.dtype)
