"""The larger products, for a backend that has only `gemm` or `grouped_gemm`. None waits for the GPU."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._activation import Activation
from .._config import options_of
from .._formats import activation_group
from .._scales import unpacked_format
from .reference.fused_quantizers import activate
from .reference.pieces import as_rows
from .reference.quantizers import quantize_static
from .reference.routing import local_ids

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
    product_dtype: torch.dtype,
    scale_format: str,
    scale_layout: str,
    activation: str,
    swiglu_limit: float | None,
    swiglu_alpha: float,
    swiglu_beta: float,
    **operands: Any,
) -> tuple[Tensor, Tensor]:
    """Each step goes to the backend that it would have had as a call of its own."""
    ops = torch.ops.fp8blk
    results: tuple[Tensor, Tensor] = ops.silu_mul_quantize.default(
        ops.gemm.default(**operands, out_dtype=product_dtype),
        operands["block_size"][1],
        scale_format=scale_format,
        scale_layout=scale_layout,
        activation=activation,
        swiglu_limit=swiglu_limit,
        swiglu_alpha=swiglu_alpha,
        swiglu_beta=swiglu_beta,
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
        a, a_scales = torch.ops.fp8blk.quantize(
            as_rows(x), block_size[1], scale_format=unpacked_format(scale_format)
        )
    else:
        a, a_scales = quantize_static(as_rows(x), block_size[1], input_scale)
    rest |= {"block_size": block_size, "out_dtype": x.dtype}
    if w.dim() == 3:
        return bmm(gemm, a.view(x.shape), a_scales.unflatten(0, x.shape[:2]), w, w_scales, bias, **rest)
    return gemm(a, a_scales, w, w_scales, bias, **rest).view(*x.shape[:-1], len(w))


def moe(
    grouped_gemm: Product,
    quantize: Callable[..., tuple[Tensor, Tensor]],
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
    **rest: Any,
) -> Tensor:
    if len(w13) == 0:
        return x.new_zeros(x.shape if combine else (*topk_ids.shape, x.shape[1]))
    topk_ids = local_ids(topk_ids, expert_map)
    live, order, offsets = sort_by_expert(topk_ids.flatten(), len(w13))
    tokens, weights = order // topk_ids.shape[1], topk_weights.flatten()[order, None].float()
    rest |= {"block_size": block_size, "out_dtype": x.dtype}
    experts = topk_ids.flatten()[order].long().clamp(0, len(w13) - 1)
    quantized = partial(
        quantize, group_size=activation_group(w13, block_size), scale_format=unpacked_format(scale_format)
    )
    a, a_scales = (take_rows(part, tokens) for part in quantized(x))
    h = grouped_gemm(a, a_scales, w13, w13_scales, offsets, **rest).float()
    if apply_router_weight_on_input:
        h, weights = h * weights, torch.ones_like(weights)
    if w13_bias is not None:
        h = h + w13_bias[experts].float()
    h = activate(h, Activation(activation, swiglu_limit, swiglu_alpha, swiglu_beta))
    y = grouped_gemm(*quantized(h), w2, w2_scales, offsets, **rest).float()
    if w2_bias is not None:
        y = y + w2_bias[experts].float()
    slots = torch.empty_like(y)
    slots[order] = y * (weights * routed_scaling_factor)
    slots = slots.masked_fill_(~live[:, None], 0).unflatten(0, topk_ids.shape)
    return (sum(slots.unbind(1), slots.new_zeros(x.shape)) if combine else slots).to(x.dtype)


@torch.no_grad()
def moe_into(out: Tensor, **operands: Any) -> None:
    out.copy_(torch.ops.fp8blk.moe.default(**operands))


@torch.no_grad()
def routed_moe(
    x: Tensor,
    router: Tensor,
    router_bias: Tensor | None,
    fp32_logits: bool,
    **rest: Any,
) -> Tensor:
    logits_dtype = torch.float32 if fp32_logits else x.dtype
    if x.is_cpu or options_of(rest["options"]).batch_invariant:
        dtype = (
            torch.float64
        )  # where the order of a sum, which varies with the number of tokens, does not show
    elif router.dtype == logits_dtype and (router_bias is None or router_bias.dtype == logits_dtype):
        dtype = logits_dtype
    else:
        dtype = torch.float32
    with torch.autocast(x.device.type, enabled=False):
        logits = F.linear(
            x.to(dtype), router.to(dtype), None if router_bias is None else router_bias.to(dtype)
        )
    choice = {
        key: rest.pop(key)
        for key in ("top_k", "scoring", "renormalize", "bias", "groups", "top_groups", "is_padding")
    }
    ids, weights = torch.ops.fp8blk.route.default(logits.to(logits_dtype), **choice)
    out: Tensor = torch.ops.fp8blk.moe.default(x, topk_ids=ids, topk_weights=weights, **rest)
    return out
