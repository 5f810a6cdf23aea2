"""The private ops of the backward pass.

A weight gradient sums over tokens, so its operands are quantized *by columns*: codes `[blocks, C, 128]` and
fp32 scales `[blocks, C]`, where a block is 128 tokens. Zeros fill up the last, and make at least two.
With `offsets`, expert e's rows start a block of their own, number `offsets[e - 1] // 128 + e`. That leaves
room for every expert without a sum over those before it. The blocks between experts are unspecified, and
never read.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _scales
from .._backends import composed_training as composed
from .._backends.composed_training import BLOCK
from .._backends.interface import Kind
from . import expectations as expect
from .expectations import Refusal
from .into import fake_nothing
from .quantize import empty_quantized
from .registry import define
from .weights import check_quantize_weight, fake_quantize_weight

_UNPACKED_FORMATS = ("fp32", "pow2")


def _check_offsets(offsets: Tensor | None) -> None:
    if offsets is not None:
        expect.dtype("offsets", offsets, (torch.int32,), "convert it with .int()")
        expect.dims("offsets", offsets, "[E]", remedy="pass each expert's end row")


def _empty_columns(x: Tensor, rows: int, columns: int, offsets: Tensor | None, wanted: bool) -> Any:
    blocks = composed.block_count(rows, offsets) if wanted else 0
    codes = x.new_empty((blocks, columns, BLOCK), dtype=torch.float8_e4m3fn)
    return codes, x.new_empty((blocks, columns), dtype=torch.float32)


def check_quantize_both(
    x: Tensor, index: Tensor | None, offsets: Tensor | None, scale_format: str, **_: object
) -> None:
    expect.floats("x", x)
    expect.dims("x", x, "[T, C]")
    if index is not None:
        expect.dtype("index", index, (torch.int64,), "convert it with .long()")
        expect.dims("index", index, "[rows]")
    _check_offsets(offsets)
    expect.choice("scale_format", scale_format, _UNPACKED_FORMATS)


def fake_quantize_both(
    x: Tensor,
    index: Tensor | None,
    offsets: Tensor | None,
    by_rows: bool,
    by_columns: bool,
    scale_format: str,
) -> tuple[Tensor, ...]:
    rows, columns = (x if index is None else index).shape[0], x.shape[1]
    return (
        *empty_quantized(x, (rows if by_rows else 0, columns), BLOCK, scale_format, "tma"),
        *_empty_columns(x, rows, columns, offsets, by_columns),
    )


# `x[index]` as `quantize` gives it, and by columns. What is not asked for is empty, and rows past the last
# offset are unspecified.
quantize_both = define(
    "_quantize_both(Tensor x, Tensor? index, Tensor? offsets, bool by_rows, bool by_columns,"
    " str scale_format) -> (Tensor, Tensor, Tensor, Tensor)",
    Kind.COMPOSITE,
    check_quantize_both,
    fake_quantize_both,
    composed.quantize_both,
)


def check_quantize_weight_both(w: Tensor, scale_format: str, **_: object) -> None:
    check_quantize_weight(w, (BLOCK, BLOCK), scale_format)
    expect.choice("scale_format", scale_format, _UNPACKED_FORMATS)


def fake_quantize_weight_both(w: Tensor, plain: bool, scale_format: str) -> tuple[Tensor, ...]:
    return (
        *fake_quantize_weight(w if plain else w[..., :0, :], (BLOCK, BLOCK), scale_format),
        *fake_quantize_weight(w.mT, (BLOCK, BLOCK), scale_format),
    )


# `quantize_weight` of w, which is empty unless `plain`, and of its transpose.
quantize_weight_both = define(
    "_quantize_weight_both(Tensor w, bool plain, str scale_format) -> (Tensor, Tensor, Tensor, Tensor)",
    Kind.COMPOSITE,
    check_quantize_weight_both,
    fake_quantize_weight_both,
    composed.quantize_weight_both,
)


def check_transpose_codes(q: Tensor) -> None:
    expect.codes("q", q, "quantize_weight")
    expect.dims("q", q, "[N, K]", "[E, N, K]")


def fake_transpose_codes(q: Tensor) -> Tensor:
    return q.new_empty(q.mT.shape)


transpose_codes = define(
    "_transpose_codes(Tensor q) -> Tensor",
    Kind.COMPOSITE,
    check_transpose_codes,
    fake_transpose_codes,
    composed.transpose_codes,
)


def _check_columns(name: str, codes: Tensor, scales: Tensor, blocks: int) -> None:
    expect.codes(name, codes, "quantize")
    expect.dims(name, codes, "[blocks, C, 128]")
    remedy = "pass both operands in blocks of 128 tokens"
    expect.shape(name, codes, (blocks, codes.shape[1], BLOCK), remedy, blocks=blocks)
    expect.dtype(f"{name}_scales", scales, (torch.float32,), "convert it with .float()")
    remedy = "pass one for each column of each block"
    expect.shape(f"{name}_scales", scales, codes.shape[:2], remedy, **{name: codes.shape})


def check_weight_gradient(
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    offsets: Tensor | None,
    out_dtype: torch.dtype,
    **_: object,
) -> None:
    expect.dims("a", a, "[blocks, C, 128]")
    _check_columns("a", a, a_scales, a.shape[0])
    _check_columns("b", b, b_scales, a.shape[0])
    _check_offsets(offsets)
    expect.choice("out_dtype", out_dtype, expect.FLOAT_DTYPES)


def fake_weight_gradient(
    a: Tensor, b: Tensor, offsets: Tensor | None, out_dtype: torch.dtype, **_: object
) -> Tensor:
    return a.new_empty(composed.gradient_shape(a, b, offsets), dtype=out_dtype)


def check_add_weight_gradient(
    out: Tensor, a: Tensor, b: Tensor, offsets: Tensor | None, **operands: Any
) -> None:
    expect.dtype("out", out, (torch.float32,), "keep sums of gradients in fp32")
    check_weight_gradient(a=a, b=b, offsets=offsets, out_dtype=out.dtype, **operands)
    expected = composed.gradient_shape(a, b, offsets)
    expect.shape("out", out, expected, "allocate it with the weight's shape", a=a.shape, b=b.shape)


# Without `spaced`, offsets are multiples of 128 and no blocks lie between the experts, as DeepGEMM has it.
_OPERANDS = "Tensor a, Tensor a_scales, Tensor b, Tensor b_scales, Tensor? offsets, *, bool spaced=True"
# `[N, K]` or `[E, N, K]`: the sum over blocks of `a[block] @ b[block].T`. An empty expert's is zero.
weight_gradient = define(
    f"_weight_gradient({_OPERANDS}, ScalarType out_dtype=bfloat16, int options=-1) -> Tensor",
    Kind.COMPOSITE,
    check_weight_gradient,
    fake_weight_gradient,
    composed.weight_gradient,
)
add_weight_gradient = define(
    f"_add_weight_gradient(Tensor(a!) out, {_OPERANDS}, int options=-1) -> ()",
    Kind.COMPOSITE,
    check_add_weight_gradient,
    fake_nothing,
    composed.add_weight_gradient,
)


def check_swiglu_gradient(
    h: Tensor, grad: Tensor, factors: Tensor, offsets: Tensor, scale_format: str, **_: object
) -> None:
    expect.dtype("grad", grad, (torch.bfloat16, torch.float16), "convert it with .bfloat16()")
    expect.dims("grad", grad, "[rows, I]")
    if grad.shape[1] % BLOCK != 0:
        raise Refusal(f"grad has shape {expect.show(grad.shape)}, expected whole groups of 128; pad it")
    expect.dtype("h", h, (grad.dtype,), "convert it to grad's dtype")
    expect.shape("h", h, (grad.shape[0], 2 * grad.shape[1]), "pass gate and then up", grad=grad.shape)
    expect.dtype("factors", factors, (torch.float32,), "convert it with .float()")
    expect.shape("factors", factors, grad.shape[:1], "pass one for each row", grad=grad.shape)
    _check_offsets(offsets)
    expect.choice("scale_format", scale_format, _UNPACKED_FORMATS)


def fake_swiglu_gradient(
    h: Tensor, grad: Tensor, offsets: Tensor, by_columns: bool, scale_format: str, **_: object
) -> tuple[Tensor, ...]:
    return (
        *fake_quantize_both(h, None, offsets, True, by_columns, scale_format),
        *_empty_columns(h, grad.shape[0], grad.shape[1], offsets, by_columns),
        h.new_empty((_scales.block_count(grad.shape[1], BLOCK), h.shape[0]), dtype=torch.float32),
    )


# For `a = swiglu(h)` and its gradient `factors * grad`: the gradient of h as from `_quantize_both`,
# `factors * a` by columns, and `[I / 128, rows]`, the sums of `grad * a` over each group. The first two
# are rounded to bf16 before they are quantized.
swiglu_gradient = define(
    "_swiglu_gradient(Tensor h, Tensor grad, Tensor factors, Tensor offsets, float? limit, float alpha,"
    f" float beta, bool by_columns, str scale_format) -> ({', '.join(['Tensor'] * 7)})",
    Kind.COMPOSITE,
    check_swiglu_gradient,
    fake_swiglu_gradient,
    composed.swiglu_gradient,
)


def check_sum_slots(rows: Tensor, places: Tensor) -> None:
    expect.floats("rows", rows)
    expect.dims("rows", rows, "[slots, H]")
    expect.dtype("places", places, (torch.int32,), "convert it with .int()")
    expect.dims("places", places, "[T, top_k]")


def fake_sum_slots(rows: Tensor, places: Tensor) -> Tensor:
    return rows.new_empty((places.shape[0], rows.shape[1]))


# For each token the sum of the rows at its places, in order and in fp32. A place of -1 adds nothing.
sum_slots = define(
    "_sum_slots(Tensor rows, Tensor places) -> Tensor",
    Kind.COMPOSITE,
    check_sum_slots,
    fake_sum_slots,
    composed.sum_slots,
)
