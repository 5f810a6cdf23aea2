"""`define`, which makes an op of `torch.ops.fp8blk` from its parts."""

import traceback
from collections.abc import Callable
from typing import Any

import torch

from .. import _config, _library
from .._backends.choice import kernel_of
from .._backends.interface import Kind
from . import expectations
from .aotinductor import refuse_misread_dtype
from .no_gradient import refuse_gradient

_fragment = torch.library.Library("fp8blk", "FRAGMENT")


class Default(float):
    """Marks a float left out. Under `dynamic=True` a plain float turns symbolic, and costs a second trace."""


def defaults_of(overload: Any) -> dict[str, Any]:
    """Each argument's default, in order. A schema gives a dtype's as a number."""
    return {
        argument.name: torch.bfloat16 if argument.name.endswith("dtype") else argument.default_value
        for argument in overload._schema.arguments
    }


def _check_options(word: int) -> None:
    if not _config.is_options_word(word):
        raise expectations.Refusal(
            f"options is {word}, expected -1 or a word made by fp8blk.config; "
            "leave it out and call the op inside `with fp8blk.config(...)`"
        )


def define(
    schema: str,
    kind: Kind,
    check: Callable[..., None],
    fake: Callable[..., Any],
    reference: Callable[..., Any],
    check_values: Callable[..., None] | None = None,
) -> Callable[..., Any]:
    """Register an op, and return its overload. The callables take the schema's arguments by name.

    Args:
        schema: csrc/ops reads its arguments by position.
        check: raises a `Refusal`. It reads no values, so fake tensors pass through it, and does not get
            `options`. csrc/ops tests the same conditions, without words.
        fake: the results without their values: the shapes, dtypes and strides that the kernels give.
        reference: the op in plain PyTorch. With `Kind.PYTORCH` it first takes the fake's results, to fill.
        check_values: a check for real tensors only. Offsets and counts on a GPU are never read by the host:
            the kernels clamp them.
    """
    name = _fragment.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    overload: Any = getattr(torch.ops.fp8blk, name).default
    defaults = defaults_of(overload)  # the dispatcher leaves out arguments that have their default
    has_cuda_kernel = kind is not Kind.PYTORCH
    result_count = len(overload._schema.returns)

    def checked_arguments(args: tuple[Any, ...], kwargs: dict[str, Any], values: bool) -> dict[str, Any]:
        """The arguments by name."""
        arguments = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        operands = dict(arguments)
        expectations.one_device(operands)
        _check_options(operands.pop("options", _config.AMBIENT))
        check(**operands)
        if values:
            expectations.packed_weight_scales(operands)
        if values and check_values:
            check_values(**operands)
        return arguments

    def checked(kernel: Callable[..., Any], values: bool) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                return kernel(**checked_arguments(args, kwargs, values))
            except expectations.Refusal as reason:
                raise RuntimeError(f"fp8blk.{name}: {reason}") from None

        return run

    def filled(**arguments: Any) -> Any:
        reference(results := fake(**arguments), **arguments)
        return results

    kernel = checked(kernel_of(name, kind, reference) if has_cuda_kernel else filled, values=True)

    def traced(**arguments: Any) -> Any:
        if "ScalarType" in schema:
            refuse_misread_dtype()
        return fake(**arguments)

    def refusal(*args: Any, **kwargs: Any) -> str:
        try:
            checked_arguments(args, kwargs, values=True)
        except expectations.Refusal as reason:
            return f"fp8blk.{name}: {reason}"
        return ""

    def message_and_results(*args: Any, **kwargs: Any) -> Any:
        message, results = None, (None,) * result_count
        try:
            given = kernel(*args, **kwargs)
            results = (given,) if result_count == 1 else given
        except Exception as error:  # csrc/ops/boxing.h raises it again
            is_ours = isinstance(error, torch.OutOfMemoryError) or str(error).startswith("fp8blk.")
            words = str(error) if is_ours else f"fp8blk.{name}: its backend failed\n{traceback.format_exc()}"
            message = torch.frombuffer(bytearray(words.encode(errors="replace")), dtype=torch.uint8)
        return (message, *results) if result_count else message

    def autograd(*args: Any, **kwargs: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            results = overload(*args, **kwargs)
        tensors = (value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
        return refuse_gradient(name, results, *tensors)

    def define_for_library(prefix: str, returns: str, function: Callable[..., Any]) -> None:
        private_name = _fragment.define(f"{prefix}{schema.partition(' -> ')[0]} -> {returns}")
        _fragment.impl(private_name, function, "CompositeExplicitAutograd")
        _fragment.impl(private_name, torch.library.fallthrough_kernel, "Autograd")

    _fragment.impl(name, kernel, "CPU" if has_cuda_kernel else "CompositeExplicitAutograd")
    torch.library.register_fake(overload, checked(traced, values=False), lib=_fragment)
    _fragment.impl(name, autograd if result_count else torch.library.fallthrough_kernel, "Autograd")
    if has_cuda_kernel:
        # No Python may run before a launch. On CUDA it is the public functions that refuse gradients.
        _fragment.impl(name, torch.library.fallthrough_kernel, "AutogradCUDA")
        # csrc/ops/boxing.h calls these two.
        define_for_library("_refusal_", "str", refusal)
        define_for_library("_backend_", f"(Tensor?{', Tensor?' * result_count})", message_and_results)
        if not _library.IS_BUILT:
            _fragment.impl(name, kernel, "CUDA")
    return overload
