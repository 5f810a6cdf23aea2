"""Triton kernels for every GPU with FP8 tensor cores. The quantizers, and `weight_only`, also run without.

Only this package's modules import Triton, and they are loaded at their first call.

Triton compiles a kernel again whenever an integer argument becomes 1, stops being a multiple of 16 or
outgrows 32 bits. So each argument that depends on M is in `do_not_specialize`, and each stride is an int64.
"""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from ..gpu import architecture, lacks_fp8_tensor_cores
from ..interface import Arguments, Backend

_OLDEST_TRITON = (3, 6)
_LARGEST_SIZE = 10**9
_QUANTIZERS = ("quantize", "silu_mul_quantize", "rms_norm_quantize")
_PRODUCTS = ("gemm", "bmm", "linear", "grouped_gemm", "masked_gemm", "moe")


def _kernel(module: str, op: str, **fixed: bool) -> Callable[..., Any]:
    return lambda **arguments: getattr(import_module(f"{__name__}.{module}"), op)(**arguments, **fixed)


def product_kernels(upconverts: bool) -> dict[str, Callable[..., Any]]:
    return {op: _kernel("moe" if op == "moe" else "products", op, upconverts=upconverts) for op in _PRODUCTS}


def why_unavailable(device: torch.device) -> str:
    if find_spec("triton") is None:
        return "it needs Triton; pip install triton"
    triton = import_module("triton")
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
        return f"it needs Triton 3.6 or newer, not {triton.__version__}; pip install --upgrade triton"
    if device.type != "cuda" and not triton.knobs.runtime.interpret:
        return "it needs a GPU; to try it slowly on the CPU, start Python with TRITON_INTERPRET=1"
    if architecture(device).startswith(("sm5", "sm6", "sm7")):
        return f"it needs sm80 or newer, not {architecture(device)}; use backend='reference'"
    return ""


def why_beyond_limits(op: str, arguments: Arguments) -> str:
    """The kernels count rows and columns in 32 bits, and multiply at least 32 values of K at a time."""
    for name, value in arguments.items():
        size = value.numel() if isinstance(value, Tensor) else 0
        if size > _LARGEST_SIZE and max(value.shape[-1], size // value.shape[-1]) > _LARGEST_SIZE:
            return f"{name} has shape {tuple(value.shape)}, expected at most 10**9 rows and columns; split it"
    if op in _PRODUCTS and (bk := arguments["block_size"][1]) != -1 and bk % 32:
        return (
            f"block_size[1] is {bk}, expected -1 or a multiple of 32; requantize the weight "
            "(requantize_weight), or use backend='reference'"
        )
    return ""


def _why_not(op: str, arguments: Arguments) -> str:
    if op in _PRODUCTS:
        device = arguments["w13" if op == "moe" else "w"].device
        if lacks_fp8_tensor_cores(device):
            return f"{architecture(device)} has no FP8 tensor cores; use backend='weight_only'"
    return why_beyond_limits(op, arguments)


BACKEND = Backend(
    product_kernels(upconverts=False) | {op: _kernel("quantizers", op) for op in _QUANTIZERS},
    why_unavailable,
    _why_not,
)
