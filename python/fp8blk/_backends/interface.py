"""What a backend is. Each is a module of this package that defines `BACKEND`.

Such a module can be imported without the library that it runs on, and does not start CUDA.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .._config import Options as Options

Arguments = Mapping[str, Any]

PRODUCTS = ("gemm", "bmm", "linear", "grouped_gemm", "masked_gemm", "moe")
QUANTIZERS = ("quantize", "silu_mul_quantize", "rms_norm_quantize")
CONVERSIONS = ("quantize_weight", "dequantize", "dequantize_weight", "pack_ue8m0", "unpack_ue8m0")


@dataclass(frozen=True)
class Backend:
    """A reason is a clause and a remedy, as in "it needs Triton; pip install triton", or "" if there is none.

    Attributes:
        kernels: by the op's name. Each takes all of the schema's arguments by name, checked and with their
            defaults filled in; a product's `options` is an `Options`. It gives what `_fakes.py` says, strides
            included, and never waits for the GPU. It runs under `no_grad` with the tensors' device current,
            and never gets a tensor without elements.
        why_unavailable: the reason that it cannot run on a device, which may be the CPU. It is asked once.
        why_not: the reason that it cannot do a call, given the name of one of its ops and the arguments. It
            is asked at every call, on any device, and reads no values. A setting that it cannot keep to is
            such a reason.
    """

    kernels: Mapping[str, Callable[..., Any]]
    why_unavailable: Callable[[torch.device], str]
    why_not: Callable[[str, Arguments], str] = lambda op, arguments: ""
