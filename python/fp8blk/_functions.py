"""The typed and documented faces of `torch.ops.fp8blk`.

Eager decoding is bound by the host, so these do little, and pass no keyword that has its default: each one
passed costs parsing time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._config import AMBIENT, state
from ._ops import ops
from ._ops.no_gradient import refuse_gradient

_quantize = ops.quantize.default
_dequantize = ops.dequantize.default
_silu_mul_quantize = ops.silu_mul_quantize.default
_rms_norm_quantize = ops.rms_norm_quantize.default
_quantize_weight = ops.quantize_weight.default
_dequantize_weight = ops.dequantize_weight.default
_pack_ue8m0 = ops.pack_ue8m0.default
_unpack_ue8m0 = ops.unpack_ue8m0.default
_tma_layout = ops.tma_layout.default
_gemm = ops.gemm.default
_gemm_silu_mul_quantize = ops.gemm_silu_mul_quantize.default
_bmm = ops.bmm.default
_linear = ops.linear.default
_grouped_gemm = ops.grouped_gemm.default
_masked_gemm = ops.masked_gemm.default
_moe = ops.moe.default


class _Default(float):
    """Marks a float left out. Under `dynamic=True` a plain float turns symbolic, and costs a second trace."""


_EPS, _NORM_EPS, _ONE = _Default(1e-10), _Default(1e-6), _Default(1.0)


def _quantizer_keywords(scale_format: str, scale_layout: str, eps: float) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    if scale_format != "fp32":
        keywords["scale_format"] = scale_format
    if scale_layout != "tma":
        keywords["scale_layout"] = scale_layout
    if type(eps) is not _Default:
        keywords["eps"] = eps
    return keywords


def _product_keywords(block_size: Sequence[int], out_dtype: torch.dtype = torch.bfloat16) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    if block_size != (128, 128):
        keywords["block_size"] = block_size
    if out_dtype is not torch.bfloat16:
        keywords["out_dtype"] = out_dtype
    if state.options != AMBIENT:  # as an argument it is part of a compiled graph, and of its guards
        keywords["options"] = state.options
    return keywords


def quantize(
    x: Tensor,
    group_size: int = 128,
    *,
    scale_format: str = "fp32",
    scale_layout: str = "tma",
    eps: float = _EPS,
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
    keywords = _quantizer_keywords(scale_format, scale_layout, eps)
    results: tuple[Tensor, Tensor] = _quantize(x, group_size, **keywords)
    return refuse_gradient("quantize", results, x)


def dequantize(
    q: Tensor, scales: Tensor, group_size: int = 128, *, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """Undo `quantize`: `code * scale` in fp32, rounded once to `dtype` (bf16, fp16 or fp32)."""
    x: Tensor = _dequantize(q, scales, group_size, dtype=dtype)
    return refuse_gradient("dequantize", x, q, scales)


def silu_mul_quantize(
    x: Tensor,
    group_size: int = 128,
    *,
    masked_m: Tensor | None = None,
    scale_format: str = "fp32",
    scale_layout: str = "tma",
    eps: float = _EPS,
) -> tuple[Tensor, Tensor]:
    """Quantize `silu(gate) * up`, computed in fp32. The other arguments are those of `quantize`.

    Args:
        x: `[..., 2I]`, with gate in the first half of each row and up in the second.
        masked_m: int32 `[E]`, the live rows of each matrix of an x `[E, M, 2I]`. The other rows may hold
            anything, and their results are unspecified.

    Returns:
        Codes `[..., I]` and their scales.
    """
    keywords = _quantizer_keywords(scale_format, scale_layout, eps)
    if masked_m is not None:
        keywords["masked_m"] = masked_m
    results: tuple[Tensor, Tensor] = _silu_mul_quantize(x, group_size, **keywords)
    return refuse_gradient("silu_mul_quantize", results, x)


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None = None,
    *,
    norm_eps: float = _NORM_EPS,
    group_size: int = 128,
    scale_format: str = "fp32",
    scale_layout: str = "tma",
    eps: float = _EPS,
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
    keywords = _quantizer_keywords(scale_format, scale_layout, eps)
    if type(norm_eps) is not _Default:
        keywords["norm_eps"] = norm_eps
    if group_size != 128:
        keywords["group_size"] = group_size
    results: tuple[Tensor, Tensor, Tensor] = _rms_norm_quantize(x, weight, residual, **keywords)
    return refuse_gradient("rms_norm_quantize", results, x, weight, residual)


def quantize_weight(
    w: Tensor, block_size: Sequence[int] = (128, 128), *, scale_format: str = "fp32"
) -> tuple[Tensor, Tensor]:
    """Quantize a weight, with one scale for each block, by the arithmetic of `quantize`.

    Args:
        w: `[N, K]` or `[E, N, K]`, bf16, fp16 or fp32.
        block_size: `(bn, bk)`, where -1 is the whole dimension. The last blocks may be short.
        scale_format: as for `quantize`.

    Returns:
        Codes of w's shape, and contiguous scales `[..., ceil(N / bn), ceil(K / bk)]`. Packed scales have a
        row for each weight row: `[..., N, ceil(ceil(K / bk) / 4)]`.
    """
    results: tuple[Tensor, Tensor] = _quantize_weight(w, block_size, scale_format=scale_format)
    return refuse_gradient("quantize_weight", results, w)


def dequantize_weight(
    q: Tensor, scales: Tensor, block_size: Sequence[int] = (128, 128), *, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """Undo `quantize_weight`: `code * scale` in fp32, rounded once to `dtype` (bf16, fp16 or fp32)."""
    w: Tensor = _dequantize_weight(q, scales, block_size, dtype=dtype)
    return refuse_gradient("dequantize_weight", w, q, scales)


def pack_ue8m0(scales: Tensor) -> Tensor:
    """Pack scales `[..., G]` as exponent bytes, four to an int32: contiguous `[..., ceil(G / 4)]`.

    The first group is in the low byte, and spare bytes are 0. A scale that is neither NaN nor a power of two
    from 2**-127 to 2**127 is an error. On CUDA that check waits for the GPU; during graph capture there is no
    check, and such a scale is rounded up.
    """
    packed: Tensor = _pack_ue8m0(scales)
    return packed


def unpack_ue8m0(packed: Tensor, groups: int) -> Tensor:
    """Undo `pack_ue8m0`: contiguous float32 `[..., groups]`. Spare bytes are ignored."""
    scales: Tensor = _unpack_ue8m0(packed, groups)
    return scales


def tma_layout(scales: Tensor) -> Tensor:
    """Copy activation scales `[..., M, G]` to strides `(..., 1, M rounded up to 4)`, keeping their dtype."""
    copy: Tensor = _tma_layout(scales)
    return copy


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
        a_scales: as from `quantize` with `group_size=bk`.
        w: codes `[N, K]`.
        w_scales: as from `quantize_weight` with this `block_size`.
        bias: `[N]`, bf16, fp16 or fp32.
        block_size: `(bn, bk)`, where -1 is the whole dimension. The native kernels need a bk of -1 or a
            multiple of 32.
        out_dtype: bf16, fp16 or fp32.

    Returns:
        `[M, N]`.
    """
    out: Tensor = _gemm(a, a_scales, w, w_scales, bias, **_product_keywords(block_size, out_dtype))
    return refuse_gradient("gemm", out, a, a_scales, w, w_scales, bias)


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
) -> tuple[Tensor, Tensor]:
    """The bits of `gemm` and then `silu_mul_quantize`. With many rows the product never reaches memory.

    Args:
        w: codes `[2I, K]`, the rows of gate and then those of up.
        block_size: as for `gemm`. The result's groups are `bk` wide too.
        product_dtype: what gate and up are rounded to, as by `gemm`'s `out_dtype`.

    Returns:
        Codes `[M, I]` and their scales, stored as `scale_format` and `scale_layout` tell `quantize` to.
    """
    keywords = _product_keywords(block_size) | _quantizer_keywords(scale_format, scale_layout, _EPS)
    if product_dtype is not torch.bfloat16:
        keywords["product_dtype"] = product_dtype
    results: tuple[Tensor, Tensor] = _gemm_silu_mul_quantize(a, a_scales, w, w_scales, bias, **keywords)
    return refuse_gradient("gemm_silu_mul_quantize", results, a, a_scales, w, w_scales, bias)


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
    out: Tensor = _bmm(a, a_scales, w, w_scales, bias, **_product_keywords(block_size, out_dtype))
    return refuse_gradient("bmm", out, a, a_scales, w, w_scales, bias)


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

    Args:
        x: `[..., K]`, bf16, fp16 or fp32. With a 3-D weight it is `[T, G, K]`.
        w, w_scales, bias, block_size: as for `gemm`, or as for `bmm` if w is `[G, N, K]`.
        scale_format: how x's scales are rounded, as for `quantize`.
        input_scale: one element, a checkpoint's static scale for all of x. Values past 448 times it
            saturate. It needs `scale_format="fp32"`.

    Returns:
        `[..., N]`, in x's dtype.
    """
    keywords = _product_keywords(block_size)
    if scale_format != "fp32":
        keywords["scale_format"] = scale_format
    if input_scale is not None:
        keywords["input_scale"] = input_scale
    out: Tensor = _linear(x, w, w_scales, bias, **keywords)
    return refuse_gradient("linear", out, x, w, w_scales, bias, input_scale)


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
    out: Tensor = _grouped_gemm(a, a_scales, w, w_scales, offsets, **_product_keywords(block_size, out_dtype))
    return refuse_gradient("grouped_gemm", out, a, a_scales, w, w_scales)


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
    keywords = _product_keywords(block_size, out_dtype)
    if expected_m is not None:
        keywords["expected_m"] = expected_m
    out: Tensor = _masked_gemm(a, a_scales, w, w_scales, masked_m, **keywords)
    return refuse_gradient("masked_gemm", out, a, a_scales, w, w_scales)


def moe(
    x: Tensor,
    w13: Tensor,
    w13_scales: Tensor,
    w2: Tensor,
    w2_scales: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    block_size: Sequence[int] = (128, 128),
    activation: str = "silu",
    routed_scaling_factor: float = _ONE,
    apply_router_weight_on_input: bool = False,
    combine: bool = True,
) -> Tensor:
    """Run each token through its experts' gated MLPs and sum their weighted outputs in slot order.

    Args:
        x: `[T, H]`, bf16, fp16 or fp32.
        w13, w13_scales: the gate and up projections `[E, 2I, H]`, gate first.
        w2, w2_scales: the down projections `[E, H, I]`.
        topk_ids: int32 or int64 `[T, top_k]`. A slot whose id is outside `[0, E)` contributes zero.
        topk_weights: `[T, top_k]`, bf16, fp16 or fp32.
        block_size: of both weights. The native kernels need a bk of 32, 64 or 128.
        activation: "silu", or "gelu" in its exact form.
        routed_scaling_factor: multiplies every output.
        apply_router_weight_on_input: weight each slot's input and not its output.
        combine: if False, return each slot's weighted output and not their sum.

    Returns:
        `[T, H]`, or `[T, top_k, H]` without `combine`, in x's dtype.
    """
    keywords = _product_keywords(block_size)
    if activation != "silu":
        keywords["activation"] = activation
    if type(routed_scaling_factor) is not _Default:
        keywords["routed_scaling_factor"] = routed_scaling_factor
    if apply_router_weight_on_input:
        keywords["apply_router_weight_on_input"] = True
    if not combine:
        keywords["combine"] = False
    out: Tensor = _moe(x, w13, w13_scales, w2, w2_scales, topk_ids, topk_weights, **keywords)
    return refuse_gradient("moe", out, x, w13, w13_scales, w2, w2_scales, topk_weights)
