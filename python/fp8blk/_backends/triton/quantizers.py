"""The ops that quantize activations, and the forms of them that `linear` and `moe` use."""

import math
from typing import Any

import torch
import triton
from torch import Tensor

from ... import _scales
from ..._activation import Activation, inputs_of
from ..._ops.quantize import fake_quantize, fake_rms_norm_quantize, fake_silu_mul_quantize
from ..reference.quantizers import EPS
from .quantize_kernel import add_and_measure, quantize_groups
from .target import target_of

_VALUES_A_PROGRAM = 2048


def _rows(x: Tensor) -> Tensor:
    matrix = x.reshape(-1, x.shape[-1])
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def _launch(
    x: Tensor,
    out: Tensor,
    scales: Tensor | None,
    scaling: str | None,
    group_size: int = 256,
    eps: float = EPS,
    *,
    activation: Activation | None = None,
    counts: Tensor | None = None,
    row_factors: Tensor | None = None,
    column_factors: Tensor | None = None,
    bias: Tensor | None = None,
    row_experts: Tensor | None = None,
) -> None:
    target = target_of(x.device)
    x, (m, k) = _rows(x), (1, *out.shape)[-2:]
    width, groups = _scales.block_width(k, group_size), _scales.block_count(k, group_size)
    columns = min(triton.next_power_of_2(width), _VALUES_A_PROGRAM)
    rows = min(_VALUES_A_PROGRAM // columns, 128)
    name, limit, alpha, beta = (None, *Activation()[1:]) if activation is None else activation
    quantize_groups[(_scales.block_count(len(x), rows) * groups,)](
        x,
        out.view(torch.uint8) if scaling else out,
        scales,
        None if counts is None else counts.contiguous(),
        row_factors,
        None if column_factors is None else column_factors.contiguous(),
        None if bias is None else bias.contiguous(),
        row_experts,
        len(x),
        m,
        k,
        width,
        groups,
        x.stride(0),
        *(0, 0, 0, *(() if scales is None else scales.stride()))[-3:],
        eps,
        math.inf if limit is None else limit,
        alpha,
        beta,
        SCALING=scaling,
        ACTIVATION=name if (limit, alpha, beta) == (None, 1, 0) else "swiglu",
        ROWS=rows,
        COLUMNS=columns,
        ONE_PASS=width <= columns,
        ENCODES=target.capability >= 90,  # On sm89 Triton would round twice, first to fp16.
        **target.overlap,
    )


def quantize(
    x: Tensor, group_size: int, scale_format: str = "fp32", scale_layout: str = "tma", eps: float = EPS
) -> tuple[Tensor, Tensor]:
    q, scales = fake_quantize(x, group_size, scale_format, scale_layout)
    _launch(x, q, scales, scale_format, group_size, eps)
    return q, scales


def quantize_static(x: Tensor, group_size: int, input_scale: Tensor) -> tuple[Tensor, Tensor]:
    q = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    _launch(x, q, input_scale, "static")
    return q, input_scale.reshape(()).expand(_scales.activation_shape(x.shape, group_size, packed=False))


def silu_mul_quantize(
    x: Tensor,
    group_size: int,
    masked_m: Tensor | None,
    scale_format: str,
    scale_layout: str,
    eps: float,
    activation: str,
    swiglu_limit: float | None,
    swiglu_alpha: float,
    swiglu_beta: float,
) -> tuple[Tensor, Tensor]:
    q, scales = fake_silu_mul_quantize(x, group_size, scale_format, scale_layout, activation)
    function = Activation(activation, swiglu_limit, swiglu_alpha, swiglu_beta)
    _launch(x, q, scales, scale_format, group_size, eps, activation=function, counts=masked_m)
    return q, scales


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    norm_eps: float,
    group_size: int,
    scale_format: str,
    scale_layout: str,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    q, scales, h = fake_rms_norm_quantize(x, group_size, scale_format, scale_layout)
    x, residual = _rows(x), None if residual is None else _rows(residual)
    inverse_rms = x.new_empty(len(x), dtype=torch.float32)
    strides = x.stride(0), 0 if residual is None else residual.stride(0)
    add_and_measure[(len(x),)](
        x,
        residual,
        h,
        inverse_rms,
        x.shape[1],
        *strides,
        norm_eps,
        _VALUES_A_PROGRAM,
        **target_of(x.device).overlap,
    )
    _launch(h, q, scales, scale_format, group_size, eps, row_factors=inverse_rms, column_factors=weight)
    return q, scales, h


def activate(
    x: Tensor, activation: Activation, group_size: int | None, scale_format: str, **per_row: Any
) -> tuple[Tensor, Tensor | None]:
    """The activation of a dense matrix's first rows: codes and scales, or values if no group_size."""
    if group_size is None:
        values = x.new_empty((*x.shape[:-1], x.shape[-1] // inputs_of(activation.name)))
        _launch(x, values, None, None, activation=activation, **per_row)
        return values, None
    q, scales = fake_silu_mul_quantize(x, group_size, scale_format, "tma", activation.name)
    _launch(x, q, scales, scale_format, group_size, activation=activation, **per_row)
    return q, scales
