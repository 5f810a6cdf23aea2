"""The products over experts: one dense product for each expert's rows."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ..._activation import Activation
from ..._formats import activation_group
from ..._scales import unpacked_format
from .fused_quantizers import activate
from .products import gemm, linear
from .quantizers import quantize
from .routing import local_ids


def grouped_gemm(
    a: Tensor,
    a_scales: Tensor,
    w: Tensor,
    w_scales: Tensor,
    offsets: Tensor,
    block_size: Sequence[int],
    out_dtype: torch.dtype,
) -> Tensor:
    out = a.new_zeros((a.shape[0], w.shape[1]), dtype=out_dtype)
    for e, (start, stop) in enumerate(pairwise([0, *offsets.tolist()])):
        rows = slice(start, stop)
        out[rows] = gemm(a[rows], a_scales[rows], w[e], w_scales[e], None, block_size, out_dtype)
    return out


def masked_gemm(
    a: Tensor,
    a_scales: Tensor,
    w: Tensor,
    w_scales: Tensor,
    masked_m: Tensor,
    expected_m: int | None,
    block_size: Sequence[int],
    out_dtype: torch.dtype,
) -> Tensor:
    out = a.new_zeros((*a.shape[:2], w.shape[1]), dtype=out_dtype)
    for e, live in enumerate(masked_m.tolist()):
        out[e, :live] = gemm(a[e, :live], a_scales[e, :live], w[e], w_scales[e], None, block_size, out_dtype)
    return out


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
) -> Tensor:
    topk_ids = local_ids(topk_ids, expert_map)
    function = Activation(activation, swiglu_limit, swiglu_alpha, swiglu_beta)
    outputs = x.new_zeros((*topk_ids.shape, x.shape[1]), dtype=torch.float32)
    for e in topk_ids[(topk_ids >= 0) & (topk_ids < w13.shape[0])].unique().tolist():
        tokens, slots = torch.where(topk_ids == e)
        weights = topk_weights[tokens, slots, None].float()
        h = linear(x[tokens], w13[e], w13_scales[e], None, block_size, scale_format, None).float()
        if apply_router_weight_on_input:
            h, weights = h * weights, torch.ones_like(weights)
        if w13_bias is not None:
            h = h + w13_bias[e].float()
        a, a_scales = quantize(
            activate(h, function), activation_group(w2, block_size), unpacked_format(scale_format)
        )
        y = gemm(a, a_scales, w2[e], w2_scales[e], None, block_size, x.dtype).float()
        if w2_bias is not None:
            y = y + w2_bias[e].float()
        outputs[tokens, slots] = y * (weights * routed_scaling_factor)
    if combine:
        outputs = sum(outputs.unbind(1), outputs.new_zeros(x.shape))
    return outputs.to(x.dtype)
