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


def _runs_on(target: str, gpu: str) -> bool:
    """Code for "90a" runs on sm90 alone, and code for "100f" on the whole family, sm100 to sm109."""
    return gpu == f"sm{target[:-1]}" or (target.endswith("f") and gpu[:-1] == f"sm{target[:-2]}")


def why_unavailable(device: torch.device) -> str:
    if device.type != "cuda" or torch.version.hip:
        return "it needs an NVIDIA GPU; use backend='auto'"
    if not _library.IS_BUILT:
        return (
            "this fp8blk was built without nvcc; put the CUDA toolkit's nvcc on PATH and install again from "
            "the source folder (pip install --force-reinstall --no-deps .), or install a wheel built with it"
        )
    build, gpu = _library.build_info(), architecture(device)
    if not any(_runs_on(target, gpu) for target in build["cuda_archs"]):
        built = " and ".join(f"sm{target.rstrip('a')}" for target in build["cuda_archs"])
        return f"it was built for {built}, not {gpu}; use backend='auto'"
    needed, (major, minor) = int(build["cuda_version"].partition(".")[0]), _library.driver_version()
    if major < needed:
        return (
            f"it was built with CUDA {build['cuda_version']}, and the NVIDIA driver supports only CUDA "
            f"{major}.{minor}; update the driver, or install an fp8blk built with CUDA {major}"
        )
    return ""


def why_not_unasked(device: torch.device) -> str:
    """The reason not to put these kernels in place of a host's own, unless FP8BLK_BACKEND names them."""
    if reason := why_unavailable(device):
        return f"its native kernels are not available: {reason}"
    if (gpu := architecture(device)) != "sm90":
        return (
            f"its kernels for {gpu} have never been run by their authors; "
            "try `fp8blk check`, and then FP8BLK_BACKEND=native to use them"
        )
    return ""


BACKEND = Backend({op: partial(call_library, "native", op) for op in KINDS}, why_unavailable)
