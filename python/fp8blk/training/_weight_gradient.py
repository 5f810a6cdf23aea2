"""The weight gradient alone, for frameworks that write their own backward passes."""

import torch
from torch import Tensor

from .. import _scales
from .._config import state
from .._ops import expectations as expect
from .._ops.gemm import offsets_in_order
from .._ops.no_gradient import refuse_gradient
from .._scales import unpacked_format
from . import _arguments

_ops = torch.ops.fp8blk


def _check(
    grad: Tensor,
    x: Tensor,
    offsets: Tensor | None,
    add_to: Tensor | None,
    out_dtype: torch.dtype,
    scale_format: str,
) -> None:
    for name, operand, form in (("grad", grad, "[T, N]"), ("x", x, "[T, K]")):
        expect.floats(name, operand)
        expect.dims(name, operand, form)
    expect.shape("x", x, (grad.shape[0], x.shape[1]), "pass a row of each for every token", grad=grad.shape)
    shape = (grad.shape[1], x.shape[1])
    if offsets is not None:
        expect.dtype("offsets", offsets, (torch.int32,), "convert it with .int()")
        expect.dims("offsets", offsets, "[E]", remedy="pass each expert's end row")
        if not torch.compiler.is_compiling():
            offsets_in_order(grad, offsets)
    if add_to is not None:
        expect.dtype("add_to", add_to, (torch.float32,), "keep sums of gradients in fp32")
        expected = shape if offsets is None else (offsets.shape[0], *shape)
        expect.shape("add_to", add_to, expected, "pass the weight's shape", grad=grad.shape, x=x.shape)
    expect.choice("out_dtype", out_dtype, expect.FLOAT_DTYPES)
    expect.choice("scale_format", scale_format, _scales.FORMATS)


def weight_gradient(
    grad: Tensor,
    x: Tensor,
    offsets: Tensor | None = None,
    *,
    add_to: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    scale_format: str = "fp32",
) -> Tensor:
    """`grad.T @ x`, with both quantized in groups of 128 tokens.

    Args:
        grad, x: `[T, N]` and `[T, K]`, bf16, fp16 or fp32.
        offsets: int32 `[E]`, each expert's end row, as for `grouped_gemm`. Each expert then gets the product
            of its own rows, and its groups start at its first row.
        add_to: an fp32 tensor to add the product into, in place.
        out_dtype: of the result, without `add_to`.

    Returns:
        `[N, K]`, or `[E, N, K]` with `offsets`. With `add_to`, that tensor.
    """
    tensors = {"grad": grad, "x": x, "offsets": offsets, "add_to": add_to}
    _arguments.check("weight_gradient", _check, **tensors, out_dtype=out_dtype, scale_format=scale_format)
    with torch.no_grad():
        unpacked = unpacked_format(scale_format)
        a, b = (_ops._quantize_both.default(t, None, offsets, False, True, unpacked)[2:] for t in (grad, x))
        if add_to is not None:
            _ops._add_weight_gradient.default(add_to, *a, *b, offsets, options=state.options)
            return add_to
        out: Tensor = _ops._weight_gradient.default(
            *a, *b, offsets, out_dtype=out_dtype, options=state.options
        )
    return refuse_gradient("training.weight_gradient", out, grad, x)
