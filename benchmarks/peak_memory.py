"""The most memory that a call takes beyond its operands and its results, in megabytes."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


def on_gpu(call: Callable[[], Any]) -> tuple[Any, float]:
    """The call's result, and the peak in the allocator's statistics."""
    # Requested bytes, because the allocator may serve a request from a larger block.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    result = call()
    return result, (torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - _nbytes(result)) / 1e6


def on_cpu(call: Callable[[], Any]) -> tuple[Any, float]:
    """The call's result, and the growth of the resident set."""
    ctypes.CDLL(None).malloc_trim(0)  # Freed pages that are still resident would hide what the call takes.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = _high_water_mark()
    result = call()
    return result, (_high_water_mark() - before - _nbytes(result)) / 1e6


def _nbytes(result: Any) -> int:
    results = result if isinstance(result, tuple) else (result,)
    return sum(tensor.nbytes for tensor in results if isinstance(tensor, Tensor))


def _high_water_mark() -> int:
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)
