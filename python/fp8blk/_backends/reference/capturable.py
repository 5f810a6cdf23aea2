"""The expert products, made safe for offsets and counts that nobody has checked.

A CUDA graph cannot read which rows meet which expert, so during capture every row is multiplied by every
expert, which gives the same bits.
"""

from typing import Any

import torch
from torch import Tensor

from .. import composed
from . import experts, products, quantizers


def _may_read(tensor: Tensor) -> bool:
    return tensor.is_cpu or (tensor.numel() > 0 and not torch.cuda.is_current_stream_capturing())


def grouped_gemm_without_reading(
    a: Tensor, a_scales: Tensor, w: Tensor, w_scales: Tensor, offsets: Tensor, **rest: Any
) -> Tensor:
    rows = torch.arange(len(a), device=a.device)[:, None]
    out = a.new_zeros((len(a), w.shape[1]), dtype=rest["out_dtype"])
    for e in reversed(range(len(w))):
        out = torch.where(rows < offsets[e], products.gemm(a, a_scales, w[e], w_scales[e], None, **rest), out)
    return out


def grouped_gemm(
    a: Tensor, a_scales: Tensor, w: Tensor, w_scales: Tensor, offsets: Tensor, **rest: Any
) -> Tensor:
    if not _may_read(a):
        return grouped_gemm_without_reading(a, a_scales, w, w_scales, offsets, **rest)
    return experts.grouped_gemm(a, a_scales, w, w_scales, offsets.clamp(0, len(a)), **rest)


def masked_gemm(a: Tensor, masked_m: Tensor, **rest: Any) -> Tensor:
    capacity = a.shape[1]
    counts = masked_m.clamp(0, capacity) if _may_read(a) else torch.full((len(a),), capacity, device="cpu")
    return experts.masked_gemm(a, masked_m=counts, **rest)


def moe(x: Tensor, **rest: Any) -> Tensor:
    return composed.moe(grouped_gemm, quantizers.quantize, x, **rest)
