"""The products over experts: one dense product for each expert's rows."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from .products import gemm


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
        if start < stop:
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
