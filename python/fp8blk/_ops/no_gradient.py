"""Lets the forward pass run on inputs that require grad, and makes the backward pass say that it cannot."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

_Results = TypeVar("_Results", Tensor, tuple[Tensor, Tensor], tuple[Tensor, Tensor, Tensor])


def _raise(grad: Tensor, size: Sequence[int], dtype: torch.dtype, op: str) -> Tensor:
    raise RuntimeError(
        f"fp8blk.{op}: there is no gradient, as this op is for inference only; "
        "call it under torch.no_grad(), or detach its inputs"
    )


def _fake(grad: Tensor, size: Sequence[int], dtype: torch.dtype, op: str) -> Tensor:
    return grad.new_empty(size, dtype=dtype)


# torch.compile traces the backward pass along with the forward, so the error hides in an op until it is run.
_fragment = torch.library.Library("fp8blk", "FRAGMENT")
_fragment.define(
    "_no_gradient(Tensor grad, SymInt[] size, ScalarType dtype, str op) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_fragment.impl("_no_gradient", _raise, "CompositeExplicitAutograd")
torch.library.register_fake("fp8blk::_no_gradient", _fake, lib=_fragment)
_no_gradient = torch.ops.fp8blk._no_gradient.default


class _NoGradient(torch.autograd.Function):
    """`result`, made to depend on `source`."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, source: Tensor, op: str) -> Tensor:
        ctx.size, ctx.dtype, ctx.op = source.shape, source.dtype, op
        return result.detach()  # an input returned as it is could not be written in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, _no_gradient(grad, ctx.size, ctx.dtype, ctx.op), None


def _link(op: str, result: Tensor, inputs: Sequence[object]) -> Tensor:
    if result.is_floating_point():
        result = result.detach()
        for source in inputs:
            if isinstance(source, Tensor) and source.requires_grad:
                result = _NoGradient.apply(result, source, op)
    return result


def refuse_gradient(op: str, results: _Results, *inputs: Tensor | None) -> _Results:
    """Return `results`, such that a backward pass from them to one of `inputs` raises."""
    if torch.is_grad_enabled():
        for source in inputs:
            if source is not None and source.requires_grad:
                if isinstance(results, Tensor):
                    return _link(op, results, inputs)
                return tuple(_link(op, result, inputs) for result in results)  # type: ignore[return-value]
    return results
