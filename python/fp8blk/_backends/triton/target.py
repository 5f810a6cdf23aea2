"""What the kernels need to know of the GPU that they are compiled for."""

import functools
from dataclasses import dataclass

import torch
import triton

from ..gpu import architecture


@dataclass(frozen=True)
class Target:
    architecture: str
    sms: int
    shared_bytes: int
    """The most that one program can have."""

    @functools.cached_property
    def capability(self) -> int:
        """Such as 89 on NVIDIA's GPUs, and 0 elsewhere."""
        return int(self.architecture[2:]) if self.architecture.startswith("sm") else 0

    @functools.cached_property
    def fp8(self) -> str:
        """The type in which the tensor cores multiply codes, or "" if they must be upconverted."""
        if self.architecture == "gfx942":
            return "e4m3fnuz"
        return "e4m3fn" if self.capability >= 89 or self.architecture.startswith("gfx") else ""

    @functools.cached_property
    def overlap(self) -> dict[str, bool]:
        """Arguments for a kernel that calls `wait_for_inputs`, so that its launch overlaps the last one."""
        return {"OVERLAPS": True, "launch_pdl": True} if self.capability >= 90 else {"OVERLAPS": False}


@functools.cache
def target_of(device: torch.device) -> Target:
    if device.type == "cpu":
        return Target("interpreter", sms=4, shared_bytes=2**20)
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return Target(architecture(device), properties["multiprocessor_count"], properties["max_shared_mem"])
