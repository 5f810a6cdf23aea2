"""Activations to codes and scales, alone or after SwiGLU or RMSNorm, and back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _scales
from .._activation import inputs_of
from .._backends.interface import Kind
from .._backends.reference import fused_quantizers, quantizers
from . import expectations as expect
from .activation import (
    ACTIVATION_KEYWORDS,
    DEFAULT_ALPHA,
    DEFAULT_BETA,
    activation_keywords,
    check_activation,
)
from .no_gradient import refuse_gradient
from .registry import Default, define

_SCALE_KEYWORDS = 'str scale_format="fp32", str scale_layout="tma", float eps=1e-10'
DEFAULT_EPS, _NORM_EPS = Default(1e-10), Default(1e-6)


def quantizer_keywords(scale_format: str, scale_layout: str, eps: float) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    if scale_format != "fp32":
        keywords["scale_format"] = scale_format
    if scale_layout != "tma":
        keywords["scale_layout"] = scale_layout
    if type(eps) is not Default:
        keywords["eps"] = eps
    return keywords


def empty_quantized(
    x: Tensor, shape: Sequence[int], group_size: int, scale_format: str, scale_layout: str
) -> tuple[Tensor, Tensor]:
    packed = scale_format == "ue8m0"
    scales_shape = _scales.activation_shape(shape, group_size, packed)
    scales = _scales.empty_in_layout(x, scales_shape, torch.int32 if packed else torch.float32, scale_layout)
    return x.new_empty(shape, dtype=torch.float8_e4m3fn), scales


def check_quantize(x: Tensor, group_size: int, scale_format: str, scale_layout: str, eps: float) -> None:
    expect.floats("x", x)
    expect.dims("x", x, "[..., K]")
    expect.group_size(group_size)
    expect.choice("scale_format", scale_format, _scales.FORMATS)
    expect.choice("scale_layout", scale_layout, _scales.LAYOUTS)
    expect.epsilon("eps", eps)


def fake_quantize(
    x: Tensor, group_size: int, scale_format: str, scale_layout: str, **_: object
) -> tuple[Tensor, Tensor]:
    return empty_quantized(x, x.shape, group_size, scale_format, scale_layout)


_QUANTIZE = f"quantize(Tensor x, int group_size=128, *, {_SCALE_KEYWORDS}) -> (Tensor, Tensor)"
_quantize = define(_QUANTIZE, Kind.QUANTIZER, check_quantize, fake_quantize, quantizers.quantize)


def quantize(
    x: Tensor,
    group_size: int = 128,
    *,
    scale_format: str = "fp32",
    scale_layout: str = "tma",
    eps: float = DEFAULT_EPS,
) -> tuple[Tensor, Tensor]:
    """Quantize activations, with one scale for each group of neighbouring values in a row.

    In fp32, `s = max(max(amax, eps) / 448, 2**-127)` and `code = x / s`, rounded to nearest even. CPU and
    GPU give the same bytes. A group that holds NaN or Inf gets a NaN scale and NaN codes.

    Args:
        x: `[..., K]`, bf16, fp16 or fp32.
        group_size: values in a group, or -1 for the whole row. The last group may be short.
        scale_format: "fp32"; "pow2", rounded up to a power of two; or "ue8m0", the same as exponent bytes,
            four to an int32.
        scale_layout: the strides of the scales' last two dimensions. "tma" is `(1, M rounded up to 4)`,
            "column" is `(1, M)` and "row" is contiguous.
        eps: the least amax.

    Returns:
        `float8_e4m3fn` codes `[..., K]`, and float32 scales `[..., G]` or packed `[..., ceil(G / 4)]`.
    """
    keywords = quantizer_keywords(scale_format, scale_layout, eps)
    results: tuple[Tensor, Tensor] = _quantize(x, group_size, **keywords)
    return refuse_gradient("quantize", results, x)


def check_dequantize(q: Tensor, scales: Tensor, group_size: int, dtype: torch.dtype) -> None:
    expect.codes("q", q, "quantize")
    expect.dims("q", q, "[..., K]")
    expect.group_size(group_size)
    expect.activation_scales("scales", scales, "q", q, group_size, group_size=group_size)
    expect.choice("dtype", dtype, expect.FLOAT_DTYPES)


def fake_dequantize(q: Tensor, dtype: torch.dtype, **_: object) -> Tensor:
    return q.new_empty(q.shape, dtype=dtype)


_DEQUANTIZE = (
    "dequantize(Tensor q, Tensor scales, int group_size=128, *, ScalarType dtype=bfloat16) -> Tensor"
)
_dequantize = define(_DEQUANTIZE, Kind.CONVERSION, check_dequantize, fake_dequantize, quantizers.dequantize)


def dequantize(
    q: Tensor, scales: Tensor, group_size: int = 128, *, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """Undo `quantize`: `code * scale` in fp32, rounded once to `dtype` (bf16, fp16 or fp32)."""
    x: Tensor = _dequantize(q, scales, group_size, dtype=dtype)
    return refuse_gradient("dequantize", x, q, scales)


def check_silu_mul_quantize(
    x: Tensor,
    masked_m: Tensor | None,
    activation: str,
    swiglu_limit: float | None,
    swiglu_alpha: float,
    swiglu_beta: float,
    **as_quantize: Any,
) -> None:
    check_quantize(x, **as_quantize)
    check_activation(activation, swiglu_limit, swiglu_alpha, swiglu_beta)
    if x.shape[-1] % inputs_of(activation) != 0:
        raise expect.bad_shape("x", x, "an even last dimension", "pass gate and up side by side, gate first")
    if masked_m is not None:
        expect.dims("x", x, "[E, M, 2I]", remedy="masked_m counts the live rows of each expert's matrix")
        expect.per_expert("masked_m", masked_m, "x", x)


def fake_silu_mul_quantize(
    x: Tensor, group_size: int, scale_format: str, scale_layout: str, activation: str, **_: object
) -> tuple[Tensor, Tensor]:
    shape = (*x.shape[:-1], x.shape[-1] // inputs_of(activation))
    return empty_quantized(x, shape, group_size, scale_format, scale_layout)


_silu_mul_quantize = define(
    f"silu_mul_quantize(Tensor x, int group_size=128, *, Tensor? masked_m=None, {_SCALE_KEYWORDS},"
    f" {ACTIVATION_KEYWORDS}) -> (Tensor, Tensor)",
    Kind.QUANTIZER,
    check_silu_mul_quantize,
    fake_silu_mul_quantize,
    fused_quantizers.silu_mul_quantize,
    expect.counts_in_capacity,
)


def silu_mul_quantize(
    x: Tensor,
    group_size: int = 128,
    *,
    masked_m: Tensor | None = None,
    scale_format: str = "fp32",
    scale_layout: str = "tma",
    eps: float = DEFAULT_EPS,
    activation: str = "silu",
    swiglu_limit: float | None = None,
    swiglu_alpha: float = DEFAULT_ALPHA,
    swiglu_beta: float = DEFAULT_BETA,
) -> tuple[Tensor, Tensor]:
    """Quantize SwiGLU, `silu(gate) * up`, computed in fp32. The other arguments are those of `quantize`.

    Args:
        x: `[..., 2I]`, with gate in the first half of each row and up in the second.
        masked_m: int32 `[E]`, the live rows of each matrix of an x `[E, M, 2I]`. The other rows may hold
            anything, and their results are unspecified.
        activation, swiglu_limit, swiglu_alpha, swiglu_beta: another activation, as for `moe`. With
            "relu2", which has no gate, x is `[..., I]`.

    Returns:
        Codes `[..., I]` and their scales.
    """
    keywords = quantizer_keywords(scale_format, scale_layout, eps)
    keywords |= activation_keywords(activation, swiglu_limit, swiglu_alpha, swiglu_beta)
    if masked_m is not None:
        keywords["masked_m"] = masked_m
    results: tuple[Tensor, Tensor] = _silu_mul_quantize(x, group_size, **keywords)
    return refuse_gradient("silu_mul_quantize", results, x)


def check_rms_norm(x: Tensor, weight: Tensor, residual: Tensor | None, norm_eps: float) -> None:
    expect.floats("x", x)
    expect.dims("x", x, "[..., K]")
    expect.floats("weight", weight)
    expect.shape("weight", weight, x.shape[-1:], "pass one value for each column of x", x=x.shape)
    if residual is not None:
        expect.dtype("residual", residual, (x.dtype,), "convert it with residual.to(x.dtype)")
        expect.shape("residual", residual, x.shape, "it is not broadcast, so expand it", x=x.shape)
    expect.epsilon("norm_eps", norm_eps)


rms_norm = define(
    "_rms_norm(Tensor x, Tensor weight, Tensor? residual, float norm_eps) -> (Tensor, Tensor)",
    Kind.COMPOSITE,
    check_rms_norm,
    lambda x, **_: (x.new_empty(x.shape), x.new_empty(x.shape)),
    fused_quantizers.rms_norm,
)
"""`rms_norm_quantize` without quantizing. Unlike a host's norm, it overlaps with the launches around it."""


def check_rms_norm_quantize(
    x: Tensor, weight: Tensor, residual: Tensor | None, norm_eps: float, **as_quantize: Any
) -> None:
    check_quantize(x, **as_quantize)
    check_rms_norm(x, weight, residual, norm_eps)


def fake_rms_norm_quantize(
    x: Tensor, group_size: int, scale_format: str, scale_layout: str, **_: object
) -> tuple[Tensor, Tensor, Tensor]:
    return *empty_quantized(x, x.shape, group_size, scale_format, scale_layout), x.new_empty(x.shape)


_rms_norm_quantize = define(
    "rms_norm_quantize(Tensor x, Tensor weight, Tensor? residual=None, *, float norm_eps=1e-6,"
    f" int group_size=128, {_SCALE_KEYWORDS}) -> (Tensor, Tensor, Tensor)",
    Kind.QUANTIZER,
    check_rms_norm_quantize,
    fake_rms_norm_quantize,
    fused_quantizers.rms_norm_quantize,
)


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None = None,
    *,
    norm_eps: float = _NORM_EPS,
    group_size: int = 128,
    scale_format: str = "fp32",
    scale_layout: str = "tma",
    eps: float = DEFAULT_EPS,
) -> tuple[Tensor, Tensor, Tensor]:
    """Add a residual, apply RMSNorm and quantize. The other arguments are those of `quantize`.

    With `h = x + residual` in x's dtype, this quantizes `h * rsqrt(mean(h**2) + norm_eps) * weight`,
    computed in fp32.

    Args:
        x: `[..., K]`.
        weight: `[K]`, bf16, fp16 or fp32.
        residual: of x's shape and dtype.

    Returns:
        Codes, scales and `h`, which is a new tensor even without a residual.
    """
    keywords = quantizer_keywords(scale_format, scale_layout, eps)
    if type(norm_eps) is not Default:
        keywords["norm_eps"] = norm_eps
    if group_size != 128:
        keywords["group_size"] = group_size
    results: tuple[Tensor, Tensor, Tensor] = _rms_norm_quantize(x, weight, residual, **keywords)
    return refuse_gradient("rms_norm_quantize", results, x, weight, residual)
