"""What kind of GPU a device is."""

import functools

import torch


@functools.cache
def architecture(device: torch.device) -> str:
    """Such as "sm89", "sm120" or "gfx942", and "cpu" for the CPU."""
    if device.type != "cuda":
        return device.type
    gpu = torch.cuda.get_device_properties(device)
    return str(gpu.gcnArchName).partition(":")[0] if torch.version.hip else f"sm{gpu.major}{gpu.minor}"


def lacks_fp8_tensor_cores(device: torch.device) -> bool:
    return architecture(device) in ("sm80", "sm86", "sm87")
