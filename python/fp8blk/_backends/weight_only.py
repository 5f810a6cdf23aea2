"""For NVIDIA's GPUs without FP8 tensor cores: the Triton product, with codes upconverted in its registers.

`linear` and `moe` leave their activations unquantized, so `scale_format` and `input_scale` have no effect.
"""

import torch

from . import triton
from .gpu import architecture
from .interface import Backend


def _why_unavailable(device: torch.device) -> str:
    if architecture(device).startswith("gfx"):
        return f"it is for NVIDIA's GPUs, not {architecture(device)}; use backend='triton'"
    return triton.why_unavailable(device)


BACKEND = Backend(triton.product_kernels(upconverts=True), _why_unavailable, triton.why_beyond_limits)
