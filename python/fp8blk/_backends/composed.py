"""The larger products, for a backend that has only `gemm` or `grouped_gemm`. None waits for the GPU."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .reference.fused_quantizers import glu
from .reference.pieces import as_rows
from .reference.quantizers import quantize_static

Product = Callable[..., Tensor]


def take_rows(matrix: Tensor, rows: Tensor) -> Tensor:
    # Torch cannot index every one-byte float type.
    is_bytes = matrix.element_size() == 1
    return matrix.view(torch.uint8)[rows].view(matrix.dtype) if is_bytes else matrix[rows]


def sort_by_expert(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Which ids name an expert, the order that sorts those to the front, and the experts' offsets in it."""
    live = (ids >= 0) & (ids < experts)
    sorted_ids, order = torch.where(live, ids.long(), experts).sort(stable=True)
    every_expert = torch.arange(experts, device=ids.device)
    return live, order, torch.searchsorted(sorted_ids, every_expert, right=True, out_int32=True)


@torch.no_grad()
def gemm_silu_mul_quantize(
    product_dtype: torch.dtype, scale_format: str, scale_layout: str, **operands: Any
) -> tuple[Tensor, Tensor]:
    """Each step goes to the backend that it would have had as a call of its own."""
    ops = torch.ops.fp8blk
    results: tuple[Tensor, Tensor] = ops.silu_mul_quantize.default(
        ops.gemm.default(**operands, out_dtype=product_dtype),
        operands["block_size"][1],
        scale_format=scale_format,
        scale_layout=scale_layout,
    )
    return results


def bmm(
    gemm: Product, a: Tensor, a_scales: Tensor, w: Tensor, w_scales: Tensor, bias: Tensor | None, **rest: Any
) -> Tensor:
    biases = [None] * len(w) if bias is None else bias.reshape(w.shape[:2])
    return torch.stack(
        [gemm(a[:, g], a_scales[:, g], w[g], w_scales[g], biases[g], **rest) for g in range(len(w))], dim=1
    )


def linear(
    gemm: Product,
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    bias: Tensor | None,
    block_size: Sequence[int],
    scale_format: str,
    input_scale: Tensor | None,
    **rest: Any,
) -> Tensor:
    if input_scale is None:
        unpacked_format = "fp32" if scale_format == "fp32" else "pow2"
        a, a_scales = torch.ops.fp8blk.quantize(as_rows(x), block_size[1], scale_format=unpacked_format)
    else:
        a, a_scales = quantize_static(as_rows(x), block_size[1], input_scale)
    rest |= {"block_size": block_size, "out_dtype": x.dtype}
    if w.dim() == 3:
        return bmm(gemm, a.view(x.shape), a_scales.unflatten(0, x.shape[:2]), w, w_scales, bias, **rest)
    return gemm(a, a_scales, w, w_scales, bias, **rest).view(*x.shape[:-1], len(w))


def moe(
    grouped_gemm: Product,
    quantize: Callable[[Tensor, int], tuple[Tensor, Tensor]],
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
    combine: bool,
    **rest: Any,
) -> Tensor:
    live, order, offsets = sort_by_expert(topk_ids.flatten(), len(w13))
    tokens, weights = order // topk_ids.shape[1], topk_weights.flatten()[order, None].float()
    rest |= {"block_size": block_size, "out_dtype": x.dtype}
    a, a_scales = (take_rows(part, tokens) for part in quantize(x, block_size[1]))
    h = grouped_gemm(a, a_scales, w13, w13_scales, offsets, **rest).float()
    if apply_router_weight_on_input:
        h, weights = h * weights, torch.ones_like(weights)
    y = grouped_gemm(*quantize(glu(h, activation), block_size[1]), w2, w2_scales, offsets, **rest)
    slots = torch.empty_like(y, dtype=torch.float32)
    slots[order] = y.float() * (weights * routed_scaling_factor)
    slots = slots.masked_fill_(~live[:, None], 0).unflatten(0, topk_ids.shape)
    return (sum(slots.unbind(1), slots.new_zeros(x.shape)) if combine else slots).to(x.dtype)
