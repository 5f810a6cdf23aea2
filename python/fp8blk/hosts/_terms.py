"""What both plugins take over, and under which settings."""

import contextlib
import functools
from collections.abc import Sequence

import torch

from .. import _config
from .._backends.choice import why_unavailable
from ._plugins import log

MX_BLOCK = (1, 32)


def _why_not_on(device: torch.device) -> str:
    if device.type != "cuda" or torch.version.hip:
        return "the plugins serve NVIDIA GPUs and the CPU"
    backend = _config.options_of(_config.DEFAULT).backend
    if backend != "auto":
        return why_unavailable(backend, device)
    # The host's tuned kernels are not traded for a portable backend unasked.
    if why_unavailable("native", device):
        return "this fp8blk has no native kernels for it; see `fp8blk info`, and name one in FP8BLK_BACKEND"
    return ""


@functools.cache
def why_not_here() -> str:
    """The reason to leave this process's device to the host. It starts CUDA, so ask when a layer is made."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return ""
    device = torch.device(accelerator.type, torch.accelerator.current_device_index())
    if reason := _why_not_on(device):
        log.warning(f"fp8blk leaves {device} to the host's kernels: {reason}")
    return reason


def why_not_block(block_size: Sequence[int]) -> str:
    bn, bk = block_size
    if bn < 1 or bk < 1 or bk % 32:
        return f"its blocks are {bn} x {bk}, and fp8blk takes those whose width is a multiple of 32"
    return ""


def invariant_if(is_asked: bool) -> contextlib.AbstractContextManager[None]:
    return _config.config(batch_invariant=True) if is_asked else contextlib.nullcontext()
