"""Picks the backend for a call, and runs it there.

On a GPU that the library has kernels for, a call comes here only if the library will not do it.
"""

import functools
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from .. import _config
from .._ops.expectations import Refusal
from .gpu import lacks_fp8_tensor_cores
from .interface import KINDS, Arguments, Backend, Kind, products
from .reference import KERNELS

LIBRARY_BACKENDS = ("native", "cutlass")
# What "auto" tries after "native", the fastest first.
_LADDER = ("deep_gemm", "flashinfer", "triton", "weight_only")


@functools.cache
def backend_named(name: str) -> Backend:
    backend: Backend = import_module(f"{__package__}.{name}").BACKEND
    return backend


@functools.cache
def why_unavailable(name: str, device: torch.device) -> str:
    return backend_named(name).why_unavailable(device)


def _why_not(name: str, op: str, arguments: Arguments, device: torch.device) -> str:
    if reason := why_unavailable(name, device):
        return f"is not available on {device}: {reason}"
    backend = backend_named(name)
    if op not in backend.kernels:
        offered = ", ".join(product for product in products() if product in backend.kernels)
        return f"has no {op}, only {offered}; use backend='auto'"
    reason = backend.why_not(op, arguments)
    return reason and f"cannot do this call: {reason}"


def _fastest(ladder: tuple[str, ...], op: str, arguments: Arguments, device: torch.device) -> str:
    if device.type == "cpu":
        return "reference"
    for name in ladder:
        if op in backend_named(name).kernels and not _why_not(name, op, arguments, device):
            return name
    if KINDS[op] is Kind.PRODUCT:
        warnings.warn(
            f"fp8blk.{op}: only the slow backend 'reference' can do this call on {device}; "
            "name another in fp8blk.config to learn why it cannot, or name this one to silence the warning",
            stacklevel=1,
        )
    return "reference"


def choose(name: str, op: str, arguments: Arguments, device: torch.device) -> str:
    """The backend that does a call under the setting `name`."""
    if name == "auto" or (name in LIBRARY_BACKENDS and device.type == "cpu"):
        return _fastest(_LADDER, op, arguments, device)
    reason = _why_not(name, op, arguments, device)
    if not reason:
        return name
    # A backend is not held to quantizers that it does not have, nor to conversions, whose bytes are the same
    # on all. Else a process that names one could not even prepare its weights.
    if KINDS[op] is Kind.CONVERSION or (
        KINDS[op] is Kind.QUANTIZER and op not in backend_named(name).kernels
    ):
        return _fastest(("native", *_LADDER), op, arguments, device)
    raise Refusal(f"backend is {name!r}, which {reason}")


def leaves_activations_unquantized(options: int, device: torch.device) -> bool:
    """Whether `linear` goes to "weight_only", where it is not `quantize` and then `gemm`."""
    name = _config.options_of(options).backend
    return name == "weight_only" or (name == "auto" and lacks_fp8_tensor_cores(device))


def kernel_of(op: str, kind: Kind, reference: Callable[..., Any]) -> Callable[..., Any]:
    """Make a new op known to the backends. Gives a function that takes its checked arguments by name."""
    if kind is Kind.COMPOSITE:
        return reference
    KINDS[op] = kind
    KERNELS[op] = lambda options=None, **arguments: reference(**arguments)

    def run(**arguments: Any) -> Any:
        options = _config.options_of(arguments.get("options", _config.AMBIENT))
        if kind is Kind.PRODUCT:
            arguments["options"] = options
        tensors = [value for value in arguments.values() if isinstance(value, Tensor)]
        device = tensors[0].device
        name = choose(options.backend, op, arguments, device)
        if not all(tensor.numel() for tensor in tensors):
            name = "reference"
        with torch.no_grad(), torch.cuda.device(device.index if device.type == "cuda" else -1):
            if device.type == "cuda":
                # Gives a new thread the context that Triton and the peers take for granted. Unlike setting
                # the device, this leaves a green context current.
                torch.cuda.is_current_stream_capturing()
            return backend_named(name).kernels[op](**arguments)

    return run
