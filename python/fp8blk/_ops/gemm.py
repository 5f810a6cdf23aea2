"""The products: dense, batched, and grouped by expert."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .. import _formats, _scales
from .._activation import inputs_of
from .._backends import composed
from .._backends.interface import Kind
from .._backends.reference import capturable, products
from .._config import AMBIENT, state
from .._gradients import frozen
from . import expectations as expect
from .activation import (
    ACTIVATION_KEYWORDS,
    DEFAULT_ALPHA,
    DEFAULT_BETA,
    activation_keywords,
    check_activation,
)
from .expectations import Refusal
from .no_gradient import refuse_gradient
from .quantize import DEFAULT_EPS, empty_quantized, quantizer_keywords
from .registry import define

OPERANDS = "Tensor a, Tensor a_scales, Tensor w, Tensor w_scales"
_KEYWORDS = "int[] block_size=[128, 128], ScalarType out_dtype=bfloat16, int options=-1"


def product_keywords(block_size: Sequence[int], out_dtype: torch.dtype = torch.bfloat16) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    if block_size != (128, 128):
        keywords["block_size"] = block_size
    if out_dtype is not torch.bfloat16:
        keywords["out_dtype"] = out_dtype
    if state.options != AMBIENT:  # as an argument it is part of a compiled graph, and of its guards
        keywords["options"] = state.options
    return keywords


def check_operand_weight(
    x_name: str, x: Tensor, name: str, w: Tensor, scales: Tensor, form: str, block_size: Sequence[int]
) -> None:
    expect.weight_codes(name, w)
    expect.dims(name, w, form, remedy="gemm takes one matrix, bmm and the expert ops a stack of them")
    remedy = f"the product is {x_name} @ {name}.T, so pass the weight as nn.Linear holds it"
    expect.weight_shape(name, w, (*w.shape[:-1], x.shape[-1]), remedy, **{x_name: x.shape})
    expect.block_size(block_size)
    expect.weight_scales(f"{name}_scales", scales, name, w, block_size)


def check_bias(bias: Tensor | None, w: Tensor) -> None:
    if bias is not None:
        expect.floats("bias", bias)
        expected, remedy = tuple(w.shape[:-1]), "pass one value for each row of w"
        if w.dim() == 3:
            remedy += ", as [G, N] or [G * N]"
            expected = (w.shape[0] * w.shape[1],) if bias.dim() == 1 else expected
        expect.shape("bias", bias, expected, remedy, w=w.shape)


def _check_row_for_each_matrix(name: str, x: Tensor, w: Tensor) -> None:
    expected = (x.shape[0], w.shape[0], x.shape[2])
    expect.shape(name, x, expected, "pass it as [T, G, K], with a row for each matrix of w", w=w.shape)


def check_expected_rows(expected_m: int | None) -> None:
    if expected_m is not None and expected_m < 0:
        raise Refusal(
            f"expected_m is {expect.show(expected_m)}, expected None or a count >= 0; "
            "pass the usual number of live rows an expert"
        )


def check_product(
    a_form: str,
    w_form: str,
    /,
    a: Tensor,
    a_scales: Tensor,
    w: Tensor,
    w_scales: Tensor,
    block_size: Sequence[int],
    out_dtype: torch.dtype,
) -> None:
    expect.codes("a", a, "quantize")
    expect.dims("a", a, a_form)
    check_operand_weight("a", a, "w", w, w_scales, w_form, block_size)
    group = _formats.given_group(a_scales, w, block_size)
    expect.activation_scales("a_scales", a_scales, "a", a, group, block_size=block_size)
    expect.choice("out_dtype", out_dtype, expect.FLOAT_DTYPES)


def fake_product(a: Tensor, w: Tensor, out_dtype: torch.dtype, **_: object) -> Tensor:
    return a.new_empty((*a.shape[:-1], w.shape[-2]), dtype=out_dtype)


def check_gemm(w: Tensor, bias: Tensor | None, **operands: Any) -> None:
    check_product("[M, K]", "[N, K]", w=w, **operands)
    check_bias(bias, w)


_GEMM = f"gemm({OPERANDS}, Tensor? bias=None, *, {_KEYWORDS}) -> Tensor"
_gemm = define(_GEMM, Kind.PRODUCT, check_gemm, fake_product, products.gemm)


def gemm(
    a: Tensor,
    a_scales: Tensor,
    w: Tensor,
    w_scales: Tensor,
    bias: Tensor | None = None,
    *,
    block_size: Sequence[int] = (128, 128),
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """Multiply quantized operands: `a @ w.T + bias`, summed in fp32 and rounded once.

    Scales may be float32, bf16, fp16, `float8_e8m0fnu`, uint8 exponent bytes or packed int32, and every
    tensor may have any strides.

    Args:
        a: codes `[M, K]`.
        a_scales: as from `quantize` with `group_size=bk`. With an MXFP4 weight, scales that are not packed
            may also be for groups of 128.
        w: e4m3 codes `[N, K]`, or MXFP4 as uint8 or `float4_e2m1fn_x2` `[N, K / 2]`.
        w_scales: as from `quantize_weight` with this `block_size`.
        bias: `[N]`, bf16, fp16 or fp32.
        block_size: `(bn, bk)`, where -1 is the whole dimension. The native kernels need a bk of -1 or a
            multiple of 32. MXFP4 has (1, 32).
        out_dtype: bf16, fp16 or fp32.

    Returns:
        `[M, N]`.
    """
    out: Tensor = _gemm(a, a_scales, w, w_scales, bias, **product_keywords(block_size, out_dtype))
    return refuse_gradient("gemm", out, a, a_scales, w, w_scales, bias)


def check_gemm_silu_mul_quantize(
    w: Tensor,
    product_dtype: torch.dtype,
    scale_format: str,
    scale_layout: str,
    activation: str,
    swiglu_limit: float | None,
    swiglu_alpha: float,
    swiglu_beta: float,
    **operands: Any,
) -> None:
    expect.choice("product_dtype", product_dtype, expect.FLOAT_DTYPES)
    check_gemm(w, out_dtype=product_dtype, **operands)
    check_activation(activation, swiglu_limit, swiglu_alpha, swiglu_beta)
    if w.shape[0] % inputs_of(activation) != 0:
        raise expect.bad_shape("w", w, "an even number of rows", "pass the rows of gate and then those of up")
    expect.choice("scale_format", scale_format, _scales.FORMATS)
    expect.choice("scale_layout", scale_layout, _scales.LAYOUTS)


def fake_gemm_silu_mul_quantize(
    a: Tensor,
    w: Tensor,
    block_size: Sequence[int],
    scale_format: str,
    scale_layout: str,
    activation: str,
    **_: object,
) -> tuple[Tensor, Tensor]:
    shape = (a.shape[0], w.shape[0] // inputs_of(activation))
    return empty_quantized(a, shape, block_size[1], scale_format, scale_layout)


_gemm_silu_mul_quantize = define(
    f"gemm_silu_mul_quantize({OPERANDS}, Tensor? bias=None, *, int[] block_size=[128, 128],"
    ' ScalarType product_dtype=bfloat16, str scale_format="fp32", str scale_layout="tma",'
    f" {ACTIVATION_KEYWORDS}, int options=-1) -> (Tensor, Tensor)",
    Kind.COMPOSITE,
    check_gemm_silu_mul_quantize,
    fake_gemm_silu_mul_quantize,
    composed.gemm_silu_mul_quantize,
)


def gemm_silu_mul_quantize(
    a: Tensor,
    a_scales: Tensor,
    w: Tensor,
    w_scales: Tensor,
    bias: Tensor | None = None,
    *,
    block_size: Sequence[int] = (128, 128),
    product_dtype: torch.dtype = torch.bfloat16,
    scale_format: str = "fp32",
    scale_layout: str = "tma",
    activation: str = "silu",
    swiglu_limit: float | None = None,
    swiglu_alpha: float = DEFAULT_ALPHA,
    swiglu_beta: float = DEFAULT_BETA,
) -> tuple[Tensor, Tensor]:
    """The bits of `gemm` and then `silu_mul_quantize`. With many rows the product never reaches memory.

    Args:
        w: codes `[2I, K]`, the rows of gate and then those of up.
        block_size: as for `gemm`. The result's groups are `bk` wide too.
        product_dtype: what gate and up are rounded to, as by `gemm`'s `out_dtype`.
        activation, swiglu_limit, swiglu_alpha, swiglu_beta: as for `silu_mul_quantize`.

    Returns:
        Codes `[M, I]` and their scales, stored as `scale_format` and `scale_layout` tell `quantize` to.
    """
    keywords = product_keywords(block_size) | quantizer_keywords(scale_format, scale_layout, DEFAULT_EPS)
    keywords |= activation_keywords(activation, swiglu_limit, swiglu_alpha, swiglu_beta)
    if product_dtype is not torch.bfloat16:
        keywords["product_dtype"] = product_dtype
    results: tuple[Tensor, Tensor] = _gemm_silu_mul_quantize(a, a_scales, w, w_scales, bias, **keywords)
    return refuse_gradient("gemm_silu_mul_quantize", results, a, a_scales, w, w_scales, bias)


def check_bmm(a: Tensor, w: Tensor, bias: Tensor | None, **operands: Any) -> None:
    check_product("[T, G, K]", "[G, N, K]", a=a, w=w, **operands)
    _check_row_for_each_matrix("a", a, w)
    check_bias(bias, w)


_BMM = f"bmm({OPERANDS}, Tensor? bias=None, *, {_KEYWORDS}) -> Tensor"
_bmm = define(_BMM, Kind.PRODUCT, check_bmm, fake_product, products.bmm)


def bmm(
    a: Tensor,
    a_scales: Tensor,
    w: Tensor,
    w_scales: Tensor,
    bias: Tensor | None = None,
    *,
    block_size: Sequence[int] = (128, 128),
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """Multiply by a stack of weights: `out[:, g] = a[:, g] @ w[g].T + bias[g]`. The rest is as in `gemm`.

    Args:
        a: codes `[T, G, K]`.
        a_scales: `[T, G, groups]`, as from `quantize` with `group_size=bk`.
        w: codes `[G, N, K]`.
        bias: `[G, N]` or `[G * N]`.

    Returns:
        `[T, G, N]`.
    """
    out: Tensor = _bmm(a, a_scales, w, w_scales, bias, **product_keywords(block_size, out_dtype))
    return refuse_gradient("bmm", out, a, a_scales, w, w_scales, bias)


def check_linear(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    bias: Tensor | None,
    block_size: Sequence[int],
    scale_format: str,
    input_scale: Tensor | None,
) -> None:
    expect.floats("x", x)
    expect.dims("x", x, "[..., K]")
    expect.dims("w", w, "[N, K]", "[G, N, K]")
    check_operand_weight("x", x, "w", w, w_scales, "[..., N, K]", block_size)
    if w.dim() == 3:
        expect.dims("x", x, "[T, G, K]", remedy="w is a stack [G, N, K], so flatten x's leading dimensions")
        _check_row_for_each_matrix("x", x, w)
    check_bias(bias, w)
    expect.choice("scale_format", scale_format, _scales.FORMATS)
    if input_scale is not None:
        expect.floats("input_scale", input_scale)
        if input_scale.numel() != 1:
            remedy = "for a scale per row or group, quantize x and call fp8blk.gemm"
            raise expect.bad_shape("input_scale", input_scale, "one element", remedy)
        if scale_format != "fp32":
            raise Refusal(
                f"scale_format is {scale_format!r}, expected 'fp32' with input_scale; "
                "a given scale is never rounded, so leave one of the two out"
            )


def fake_linear(x: Tensor, w: Tensor, **_: object) -> Tensor:
    return fake_product(x, w, x.dtype)


_LINEAR = (
    "linear(Tensor x, Tensor w, Tensor w_scales, Tensor? bias=None, *, int[] block_size=[128, 128],"
    ' str scale_format="fp32", Tensor? input_scale=None, int options=-1) -> Tensor'
)
_linear = define(_LINEAR, Kind.PRODUCT, check_linear, fake_linear, products.linear)


def linear(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    bias: Tensor | None = None,
    *,
    block_size: Sequence[int] = (128, 128),
    scale_format: str = "fp32",
    input_scale: Tensor | None = None,
) -> Tensor:
    """Quantize `x` in groups of `bk` and multiply: `quantize` and `gemm` in one op.

    With an MXFP4 weight the groups are 128 wide.

    Args:
        x: `[..., K]`, bf16, fp16 or fp32. With a 3-D weight it is `[T, G, K]`.
        w, w_scales, bias, block_size: as for `gemm`, or as for `bmm` if w is `[G, N, K]`.
        scale_format: how x's scales are rounded, as for `quantize`.
        input_scale: one element, a checkpoint's static scale for all of x. Values past 448 times it
            saturate. It needs `scale_format="fp32"`.

    Returns:
        `[..., N]`, in x's dtype.
    """
    keywords = product_keywords(block_size)
    if scale_format != "fp32":
        keywords["scale_format"] = scale_format
    if input_scale is not None:
        keywords["input_scale"] = input_scale
    out: Tensor = _linear(x, w, w_scales, bias, **keywords)
    if frozen.is_needed(x, w, w_scales, bias, input_scale):
        return frozen.linear(out, x, w, w_scales, bias, keywords)
    return out


def offsets_in_order(a: Tensor, offsets: Tensor, **_: object) -> None:
    if offsets.is_cpu:
        for e, (start, stop) in enumerate(pairwise([0, *offsets.tolist()])):
            if not start <= stop <= a.shape[0]:
                raise Refusal(
                    f"offsets[{e}] is {stop}, expected {start} to {a.shape[0]} for a {expect.show(a.shape)}; "
                    "pass each expert's end row, the cumulative sum of the row counts"
                )


def check_grouped_gemm(w: Tensor, offsets: Tensor, **operands: Any) -> None:
    check_product("[M, K]", "[E, N, K]", w=w, **operands)
    expect.per_expert("offsets", offsets, "w", w)


_GROUPED_GEMM = f"grouped_gemm({OPERANDS}, Tensor offsets, *, {_KEYWORDS}) -> Tensor"
_grouped_gemm = define(
    _GROUPED_GEMM, Kind.PRODUCT, check_grouped_gemm, fake_product, capturable.grouped_gemm, offsets_in_order
)


def grouped_gemm(
    a: Tensor,
    a_scales: Tensor,
    w: Tensor,
    w_scales: Tensor,
    offsets: Tensor,
    *,
    block_size: Sequence[int] = (128, 128),
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """Multiply each expert's run of rows by that expert's weight. The other arguments are those of `gemm`.

    Args:
        a: codes `[M, K]`, sorted by expert and not padded.
        w: codes `[E, N, K]`.
        offsets: int32 `[E]`, each expert's end row. Offsets that fall or pass M are an error on the CPU, and
            are clamped on the GPU.

    Returns:
        `[M, N]`. Rows past the last offset are unspecified.
    """
    out: Tensor = _grouped_gemm(a, a_scales, w, w_scales, offsets, **product_keywords(block_size, out_dtype))
    return refuse_gradient("grouped_gemm", out, a, a_scales, w, w_scales)


def check_masked_gemm(
    a: Tensor, w: Tensor, masked_m: Tensor, expected_m: int | None, **operands: Any
) -> None:
    check_product("[E, M, K]", "[E, N, K]", a=a, w=w, **operands)
    expect.shape("a", a, (w.shape[0], *a.shape[1:]), "pass one matrix for each expert", w=w.shape)
    expect.per_expert("masked_m", masked_m, "w", w)
    check_expected_rows(expected_m)


_masked_gemm = define(
    f"masked_gemm({OPERANDS}, Tensor masked_m, *, SymInt? expected_m=None, {_KEYWORDS}) -> Tensor",
    Kind.PRODUCT,
    check_masked_gemm,
    fake_product,
    capturable.masked_gemm,
    expect.counts_in_capacity,
)


def masked_gemm(
    a: Tensor,
    a_scales: Tensor,
    w: Tensor,
    w_scales: Tensor,
    masked_m: Tensor,
    *,
    expected_m: int | None = None,
    block_size: Sequence[int] = (128, 128),
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """Multiply each expert's live rows by that expert's weight. The other arguments are those of `gemm`.

    Args:
        a: codes `[E, M, K]`.
        w: codes `[E, N, K]`.
        masked_m: int32 `[E]`, each expert's number of live rows. Counts outside `[0, M]` are an error on the
            CPU, and are clamped on the GPU.
        expected_m: the usual count, a hint for speed. A wrong one changes no result beyond rounding.

    Returns:
        `[E, M, N]`. Rows past `masked_m[e]` are unspecified.
    """
    keywords = product_keywords(block_size, out_dtype)
    if expected_m is not None:
        keywords["expected_m"] = expected_m
    out: Tensor = _masked_gemm(a, a_scales, w, w_scales, masked_m, **keywords)
    return refuse_gradient("masked_gemm", out, a, a_scales, w, w_scales)
