"""What both plugins take over, and under which settings."""

import contextlib
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _config
from .._activation import Activation
from .._backends.choice import LIBRARY_BACKENDS, why_unavailable
from .._backends.native import why_not_unasked
from ._plugins import log

MX_BLOCK = (1, 32)
GPT_OSS_ACTIVATION = Activation("silu", 7.0, 1.702, 1.0)


@functools.cache
def say_once(words: str) -> None:
    log.warning(words)


def _why_not_on(device: torch.device) -> str:
    if device.type != "cuda" or torch.version.hip:
        return "the plugins serve NVIDIA GPUs and the CPU"
    backend = _config.options_of(_config.DEFAULT).backend
    if backend != "auto":
        return why_unavailable(backend, device)
    # The host's tuned kernels are not traded for a portable backend unasked.
    reason = why_not_unasked(device)
    return reason and f"{reason}. See `fp8blk info`; FP8BLK_BACKEND can name a backend to use all the same"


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


@functools.cache
def runs_natively() -> bool:
    """Routing and the rotary embedding have no other fast backend, so under one they stay the host's."""
    return _config.options_of(_config.DEFAULT).backend in ("auto", *LIBRARY_BACKENDS) and not why_not_here()


def why_not_block(block_size: Sequence[int]) -> str:
    bn, bk = block_size
    if bn < 1 or bk < 1 or bk % 32:
        return f"its blocks are {bn} x {bk}, and fp8blk takes those whose width is a multiple of 32"
    return ""


def separate_gate_and_up(*stacks: Tensor | None) -> None:
    """gpt-oss interleaves their rows. This puts gate's first, in place and with one expert's memory."""
    for matrix in (matrix for stack in stacks if stack is not None for matrix in stack.data):
        matrix.copy_(torch.cat([matrix[0::2], matrix[1::2]]))


def invariant_if(is_asked: bool) -> contextlib.AbstractContextManager[None]:
    return _config.config(batch_invariant=True) if is_asked else contextlib.nullcontext()
