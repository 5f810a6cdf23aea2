"""fp8blk's own kernels, in libfp8blk.so. The library takes its calls straight from the dispatcher, and says
itself why it cannot do one."""

from functools import partial
from typing import Any

import torch

from .. import _library
from .._config import config
from .gpu import architecture
from .interface import KINDS, Backend, Options


def call_library(backend: str, op: str, **arguments: Any) -> Any:
    options = arguments.pop("options", Options())
    with config(backend, options.batch_invariant, options.num_sms):
        return getattr(torch.ops.fp8blk, op).default(**arguments)


def why_unavailable(device: torch.device) -> str:
    if device.type != "cuda" or torch.version.hip:
        return "it needs an NVIDIA GPU; use backend='auto'"
    if not _library.IS_BUILT:
        return (
            "this fp8blk was built without nvcc; put the CUDA toolkit's nvcc on PATH and install again from "
            "the source folder (pip install --force-reinstall --no-deps .), or install a wheel built with it"
        )
    built = [f"sm{target.rstrip('a')}" for target in _library.build_info()["cuda_archs"]]
    if architecture(device) not in built:
        return f"it was built for {' and '.join(built)}, not {architecture(device)}; use backend='auto'"
    return ""


BACKEND = Backend({op: partial(call_library, "native", op) for op in KINDS}, why_unavailable)
