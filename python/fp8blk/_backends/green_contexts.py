"""How many SMs a stream has. The driver is asked directly, since the library may be absent or too new."""

import ctypes
import functools
from typing import Any

import torch

_SM_RESOURCE, _RESOURCE_BYTES, _SM_COUNT_AT = 1, 1024, 96  # of CUdevResource


@functools.cache
def _driver() -> Any:
    """None if it is older than green contexts."""
    driver = None if torch.version.hip else ctypes.CDLL("libcuda.so.1")
    return driver if hasattr(driver, "cuStreamGetGreenCtx") else None


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise RuntimeError(f"fp8blk: {name} failed with CUDA error {status}")


def green_sms(device: torch.device) -> int | None:
    """Those of the current stream's green context, or None if the stream has the whole GPU."""
    if device.type != "cuda" or _driver() is None:
        return None
    stream, green = ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(device.index)), ctypes.c_void_p()
    _call("cuStreamGetGreenCtx", stream, ctypes.byref(green))
    if not green:
        return None
    resource = ctypes.create_string_buffer(_RESOURCE_BYTES)
    _call("cuGreenCtxGetDevResource", green, resource, _SM_RESOURCE)
    return ctypes.c_uint.from_buffer(resource, _SM_COUNT_AT).value
