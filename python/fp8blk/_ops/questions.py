"""Private ops that answer the library's questions in words. csrc/ops/ask_python.h calls them."""

import functools

import torch

from .. import _conformance

_fragment = torch.library.Library("fp8blk", "FRAGMENT")


def _why_not_allocated(device: int, size: int) -> str:
    try:
        torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", device))
    except RuntimeError as error:
        return str(error)
    return f"CUDA out of memory. Tried to allocate {size} bytes, which GPU {device} has found since."


@functools.cache
def _mismatches(device: int) -> str:
    return ", ".join(_conformance.mismatches("native", torch.device("cuda", device)))


def _why_untrusted(device: int) -> str:
    try:
        fault = _mismatches(device)
    except torch.OutOfMemoryError as error:
        return str(error)
    except Exception as error:  # the library raises it again, and would lose the words
        fault = f"{type(error).__name__}: {error}"
    return fault and (
        f"the native kernels failed their check against the reference on cuda:{device} ({fault}); "
        "set FP8BLK_BACKEND=triton, and please report what `fp8blk check` prints"
    )


for _schema, _answer in (
    ("_why_not_allocated(int device, int size) -> str", _why_not_allocated),
    ("_why_untrusted(int device) -> str", _why_untrusted),
):
    _fragment.impl(_fragment.define(_schema), _answer, "CompositeExplicitAutograd")
