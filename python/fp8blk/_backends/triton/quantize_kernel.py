"""The one quantizer, and the steps that can stand in front of it. A program has one group of a few rows."""

import triton
import triton.language as tl

from .codes import encode
from .portable import from_float, loop, store_rounded, to_float, wait_for_inputs
from .scales import INF_BITS, magnitude_bits, scale_for, store_scales


@triton.jit
def _clamped(x: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """NaN and infinities pass."""
    return tl.where(magnitude_bits(x) < INF_BITS, tl.minimum(tl.maximum(x, least), most), x)


@triton.jit
def _activated(gate: tl.tensor, up: tl.tensor, swiglu: tl.tuple, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "gelu":
        values = 0.5 * gate * (1 + tl.erf(gate * 0.5**0.5)) * up
    elif ACTIVATION == "gelu_tanh":
        values = gate / (1 + tl.exp(-1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))) * up
    elif ACTIVATION == "silu":
        values = gate / (1 + tl.exp(-gate)) * up
    else:
        limit, alpha, beta = swiglu
        gate = _clamped(gate, -float("inf"), limit)
        values = gate / (1 + tl.exp(-alpha * gate)) * (_clamped(up, -limit, limit) + beta)
    return values


@triton.jit
def _inputs(
    starts: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    row_factors: tl.tensor | None,
    biases: tl.tensor | None,
) -> tl.tensor:
    values = to_float(tl.load(starts[:, None] + columns, mask, other=0.0))
    if row_factors is not None:
        values *= row_factors[:, None]
    if biases is not None:
        values += to_float(tl.load(biases[:, None] + columns, mask, other=0.0))
    return values


@triton.jit
def _values(
    starts: tl.tensor,
    columns: tl.tensor,
    end: tl.tensor,
    live: tl.tensor,
    k: tl.tensor,
    row_factors: tl.tensor | None,
    column_factors: tl.tensor | None,
    biases: tl.tensor | None,
    swiglu: tl.tuple,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    """What is to be quantized, in fp32, and zero from column `end` on."""
    mask = live[:, None] & (columns < end)
    values = _inputs(starts, columns, mask, row_factors, biases)
    if column_factors is not None:
        values *= to_float(tl.load(column_factors + columns, columns < end, other=0.0))
    if ACTIVATION == "relu2":
        values = _clamped(values, 0.0, float("inf"))
        values *= values
    elif ACTIVATION is not None:
        values = _activated(
            values, _inputs(starts, k + columns, mask, row_factors, biases), swiglu, ACTIVATION
        )
    return values


@triton.jit
def _store_codes(
    starts: tl.tensor,
    columns: tl.tensor,
    end: tl.tensor,
    live: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    ENCODES: tl.constexpr,
) -> None:
    quotients = tl.div_rn(values, tl.broadcast_to(scales, values.shape))
    tl.store(starts[:, None] + columns, encode(quotients, ENCODES), live[:, None] & (columns < end))


@triton.jit(
    do_not_specialize=["row_count", "m", "groups", "matrix_stride", "row_stride", "group_stride"],
    do_not_specialize_on_alignment=["scales", "counts", "row_factors"],
)
def quantize_groups(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor | None,
    counts: tl.tensor | None,
    row_factors: tl.tensor | None,
    column_factors: tl.tensor | None,
    bias: tl.tensor | None,
    row_experts: tl.tensor | None,
    row_count: tl.int32,
    m: tl.int32,
    k: tl.int32,
    group_size: tl.int32,
    groups: tl.int32,
    x_stride: tl.int64,
    matrix_stride: tl.int64,
    row_stride: tl.int64,
    group_stride: tl.int64,
    eps: tl.float32,
    limit: tl.float32,
    alpha: tl.float32,
    beta: tl.float32,
    SCALING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ONE_PASS: tl.constexpr,
    ENCODES: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """`SCALING` is a scale format, "static" if `scales` holds one to use, or None to store the values.

    `ACTIVATION` is an activation's name, or "swiglu" for "silu" with `limit`, `alpha` and `beta`. `bias` has
    a row like x's for each expert.
    """
    wait_for_inputs(OVERLAPS)
    group = tl.program_id(0) % groups
    rows = tl.program_id(0) // groups * ROWS + tl.arange(0, ROWS)
    live = rows < row_count
    if counts is not None:
        live &= rows % m < tl.load(counts + rows // m, live, other=0)
    factors = None if row_factors is None else tl.load(row_factors + rows, live, other=0.0)
    biases = None if bias is None else bias + tl.load(row_experts + rows, live, other=0) * x_stride
    swiglu = (limit, alpha, beta)
    x_rows, out_rows = x + rows * x_stride, out + rows.to(tl.int64) * k
    first = group * group_size
    end = tl.minimum(first + group_size, k)
    columns = first + tl.arange(0, COLUMNS)[None, :]
    values = _values(x_rows, columns, end, live, k, factors, column_factors, biases, swiglu, ACTIVATION)

    if SCALING is None:
        store_rounded(out_rows[:, None] + columns, values, live[:, None] & (columns < end))
    elif SCALING == "static":
        values = tl.where(magnitude_bits(values) < INF_BITS, values, float("nan"))
        _store_codes(out_rows, columns, end, live, values, to_float(tl.load(scales)), ENCODES)
    else:
        largest = magnitude_bits(values)
        if not ONE_PASS:
            for skip in loop(COLUMNS, end - first, COLUMNS):
                more = _values(
                    x_rows, columns + skip, end, live, k, factors, column_factors, biases, swiglu, ACTIVATION
                )
                largest = tl.maximum(largest, magnitude_bits(more))
        scale = scale_for(tl.max(largest, axis=1), eps, SCALING != "fp32")
        _store_codes(out_rows, columns, end, live, values, scale[:, None], ENCODES)
        if not ONE_PASS:
            for skip in loop(COLUMNS, end - first, COLUMNS):
                more = _values(
                    x_rows, columns + skip, end, live, k, factors, column_factors, biases, swiglu, ACTIVATION
                )
                _store_codes(out_rows, columns + skip, end, live, more, scale[:, None], ENCODES)
        scale_rows = scales + rows // m * matrix_stride + rows % m * row_stride
        store_scales(scale_rows, group, groups, group_stride, scale, live)


@triton.jit
def add_and_measure(
    x: tl.tensor,
    residual: tl.tensor | None,
    h: tl.tensor,
    inverse_rms: tl.tensor,
    k: tl.int32,
    x_stride: tl.int64,
    residual_stride: tl.int64,
    norm_eps: tl.float32,
    COLUMNS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """The first half of RMSNorm, for one row: `h = x + residual`, and the factor that normalizes it."""
    wait_for_inputs(OVERLAPS)
    row = tl.program_id(0).to(tl.int64)
    squares = tl.zeros((COLUMNS,), tl.float32)
    for first in loop(0, k, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        values = tl.load(x + row * x_stride + columns, columns < k, other=0.0)
        if residual is not None:
            added = tl.load(residual + row * residual_stride + columns, columns < k, other=0.0)
            values = from_float(to_float(values) + to_float(added), h.dtype.element_ty)
        tl.store(h + row * k + columns, values, columns < k)
        squares += to_float(values) * to_float(values)
    mean_square = tl.div_rn(tl.sum(squares), tl.full((), k, tl.float32))
    tl.store(inverse_rms + row, tl.div_rn(1.0, tl.sqrt_rn(mean_square + norm_eps)))
