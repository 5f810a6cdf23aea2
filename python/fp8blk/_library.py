"""The compiled library of CUDA kernels, which a build without nvcc does not have."""

import contextlib
import ctypes
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ._version import __version__

_PATH = Path(__file__).with_name("libfp8blk.so")
# ROCm's GPUs are "cuda" devices too, and merely opening the library would claim their calls.
IS_BUILT = _PATH.exists() and not torch.version.hip
_NOTES = dict.fromkeys(("100a", "100f"), "The sm100 (Blackwell) kernels are compiled and not yet run.")


def load_kernels(default_options: int) -> None:
    """Register the CUDA kernels, with the options for threads outside every block. The schemas come first."""
    torch.ops.load_library(str(_PATH))
    if default_options:
        _exports().fp8blk_set_default_options(ctypes.c_int64(default_options))


@functools.cache
def _exports() -> ctypes.CDLL:
    exports = ctypes.CDLL(str(_PATH))
    exports.fp8blk_build_info.argtypes = []
    exports.fp8blk_build_info.restype = ctypes.c_char_p
    exports.fp8blk_set_options.argtypes = [ctypes.c_int64]
    exports.fp8blk_set_options.restype = None
    return exports


def set_ambient_options(options: int) -> None:
    """Set what this thread's CUDA ops use when they are called with `options=-1`; -1 is the default."""
    if IS_BUILT:
        _exports().fp8blk_set_options(options)


@contextlib.contextmanager
def checking() -> Iterator[None]:
    """Lets this thread run kernels that have not passed their check yet."""
    tell = _exports().fp8blk_set_checking if IS_BUILT else lambda is_checking: None
    tell(True)
    try:
        yield
    finally:
        tell(False)


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the NVIDIA driver supports. Only for a machine that has a driver."""
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def describe_plan(m: int, n: int, k: int, block_size: tuple[int, int], quantizes: bool, device: int) -> str:
    """The kernel for `gemm`, or `linear` if it `quantizes`, in the ambient config. Device -1 is an H100."""
    describe = _exports().fp8blk_describe_plan
    describe.argtypes, describe.restype = [ctypes.c_int] * 7, ctypes.c_char_p
    return str(describe(m, n, k, *block_size, quantizes, device).decode())


def build_info() -> dict[str, Any]:
    """Say what this installation was built with, without starting CUDA.

    The keys are `version`, `cuda` (whether it has the CUDA kernels), `cuda_version`, `cuda_archs`,
    `cutlass_version` and `notes` (sentences on kernels that have never been run). Without the kernels the
    last four are None, [], None and [].
    """
    info: dict[str, Any] = {
        "version": __version__,
        "cuda": IS_BUILT,
        "cuda_version": None,
        "cuda_archs": [],
        "cutlass_version": None,
    }
    if IS_BUILT:
        info |= json.loads(_exports().fp8blk_build_info())
    return info | {"notes": [_NOTES[arch] for arch in info["cuda_archs"] if arch in _NOTES]}
