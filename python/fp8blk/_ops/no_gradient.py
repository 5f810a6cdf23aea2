"""Lets the forward pass run on inputs that require grad, and makes the backward pass say that it cannot."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

_Results = TypeVar("_Results", Tensor, tuple[Tensor, Tensor], tuple[Tensor, Tensor, Tensor])


def _raise(grad: Tensor, size: Sequence[int], dtype: torch.dtype, message: str) -> Tensor:
    raise RuntimeError(message)


def _fake(grad: Tensor, size: Sequence[int], dtype: torch.dtype, message: str) -> Tensor:
    return grad.new_empty(size, dtype=dtype)


# torch.compile traces the backward pass along with the forward, so the error hides in an op until it is run.
_fragment = torch.library.Library("fp8blk", "FRAGMENT")
_fragment.define(
    "_no_gradient(Tensor grad, SymInt[] size, ScalarType dtype, str message) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_fragment.impl("_no_gradient", _raise, "CompositeExplicitAutograd")
torch.library.register_fake("fp8blk::_no_gradient", _fake, lib=_fragment)
_no_gradient = torch.ops.fp8blk._no_gradient.default


class _NoGradient(torch.autograd.Function):
    """`result`, made to depend on `source`."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, source: Tensor, message: str) -> Tensor:
        ctx.size, ctx.dtype, ctx.message = source.shape, source.dtype, message
        return result.detach()  # an input returned as it is could not be written in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, _no_gradient(grad, ctx.size, ctx.dtype, ctx.message), None


def _link(op: str, result: Tensor, inputs: Sequence[object]) -> Tensor:
    if result.is_floating_point():
        message = (
            f"fp8blk.{op}: there is no gradient, as this op is for inference only; "
            "call it under torch.no_grad(), or detach its inputs"
        )
        result = result.detach()
        for source in inputs:
            if isinstance(source, Tensor) and source.requires_grad:
                result = _NoGradient.apply(result, source, message)
    return result


def refuse_tangents(inputs: Sequence[Tensor | None]) -> None:
    """Forward-mode differentiation would take the result for a constant."""
    if any(source is not None and forward_ad.unpack_dual(source).tangent is not None for source in inputs):
        raise RuntimeError(
            "fp8blk: there are no forward-mode derivatives, such as torch.func.jvp's; use a backward pass"
        )


def refuse_gradient(op: str, results: _Results, *inputs: Tensor | None) -> _Results:
    """Return `results`, such that a backward pass from them to one of `inputs` raises."""
    if forward_ad._current_level >= 0:
        refuse_tangents(inputs)
    if torch.is_grad_enabled():
        for source in inputs:
            if source is not None and source.requires_grad:
                if isinstance(results, Tensor):
                    return _link(op, results, inputs)
                return tuple(_link(op, result, inputs) for result in results)  # type: ignore[return-value]
    return results


def refuse_gradient_of(op: str, result: Tensor, **inputs: Tensor | None) -> Tensor:
    """The same for an op that has gradients for its other inputs."""
    for name, source in inputs.items():
        if source is not None and source.requires_grad:
            message = (
                f"fp8blk.{op}: there is no gradient for {name}, as codes and scales are frozen; "
                f"detach it, or train unquantized weights with fp8blk.training.{op}"
            )
            result = _NoGradient.apply(result, source, message)
    return result


def refuse_second_derivative(op: str) -> None:
    """For the start of a backward pass, where grad mode is on only if the pass is itself being recorded."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"fp8blk.{op}: there is no gradient of a gradient; call backward without create_graph=True"
        )
