"""The dense and expert products. With `upconverts` they are the `weight_only` backend's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._formats import activation_group
from ..._ops.gemm import fake_product
from ..._scales import block_count, unpacked_format
from .gemm import multiply
from .quantizers import quantize, quantize_static


def _stack(matrix: Tensor | None) -> Tensor | None:
    return None if matrix is None else matrix[None]


def gemm(
    a: Tensor, a_scales: Tensor | None, w: Tensor, w_scales: Tensor, out_dtype: torch.dtype, **rest: Any
) -> Tensor:
    out = fake_product(a, w, out_dtype)
    multiply(a[None], _stack(a_scales), w[None], w_scales[None], out[None], **rest)
    return out


def bmm(
    a: Tensor, a_scales: Tensor | None, w: Tensor, w_scales: Tensor, out_dtype: torch.dtype, **rest: Any
) -> Tensor:
    out = fake_product(a, w, out_dtype)
    a_scales = None if a_scales is None else a_scales.transpose(0, 1)
    multiply(a.transpose(0, 1), a_scales, w, w_scales, out.transpose(0, 1), **rest)
    return out


def linear(
    x: Tensor,
    w: Tensor,
    block_size: Sequence[int],
    scale_format: str,
    input_scale: Tensor | None,
    upconverts: bool,
    **rest: Any,
) -> Tensor:
    a, a_scales = x if w.dim() == 3 else x.reshape(-1, x.shape[-1]), None
    group = activation_group(w, block_size)
    if not upconverts and input_scale is None:
        a, a_scales = quantize(a, group, unpacked_format(scale_format))
    elif not upconverts and input_scale is not None:
        a, a_scales = quantize_static(a, group, input_scale)
    product = bmm if w.dim() == 3 else gemm
    out = product(a, a_scales, w, out_dtype=x.dtype, block_size=block_size, upconverts=upconverts, **rest)
    return out.view(*x.shape[:-1], w.shape[-2])


def grouped_gemm(
    a: Tensor,
    a_scales: Tensor | None,
    w: Tensor,
    w_scales: Tensor,
    offsets: Tensor,
    out_dtype: torch.dtype,
    a_rows: Tensor | None = None,
    **rest: Any,
) -> Tensor:
    m = len(a if a_rows is None else a_rows)
    out = a.new_empty((m, w.shape[1]), dtype=out_dtype)
    routing: dict[str, Any] = {"routing": "grouped", "routes": offsets, "expected_m": block_count(m, len(w))}
    multiply(a[None], _stack(a_scales), w, w_scales, out[None], a_rows=a_rows, **routing, **rest)
    return out


def masked_gemm(
    a: Tensor,
    a_scales: Tensor,
    w: Tensor,
    w_scales: Tensor,
    masked_m: Tensor,
    out_dtype: torch.dtype,
    **rest: Any,
) -> Tensor:
    out = fake_product(a, w, out_dtype)
    multiply(a, a_scales, w, w_scales, out, routing="masked", routes=masked_m, **rest)
    return out
