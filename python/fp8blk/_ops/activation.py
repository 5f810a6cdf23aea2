"""The arguments that choose an activation, which `moe` and the fused quantizers share."""

from typing import Any

import torch

from .._activation import NAMES
from . import expectations as expect
from .expectations import Refusal
from .registry import Default

SWIGLU_KEYWORDS = "float? swiglu_limit=None, float swiglu_alpha=1.0, float swiglu_beta=0.0"
ACTIVATION_KEYWORDS = f'str activation="silu", {SWIGLU_KEYWORDS}'
DEFAULT_ALPHA, DEFAULT_BETA = Default(1.0), Default(0.0)

_FLOAT32_MAX = torch.finfo(torch.float32).max


def activation_keywords(
    activation: str, swiglu_limit: float | None, swiglu_alpha: float, swiglu_beta: float
) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    if activation != "silu":
        keywords["activation"] = activation
    if swiglu_limit is not None:
        keywords["swiglu_limit"] = swiglu_limit
    if type(swiglu_alpha) is not Default:
        keywords["swiglu_alpha"] = swiglu_alpha
    if type(swiglu_beta) is not Default:
        keywords["swiglu_beta"] = swiglu_beta
    return keywords


def check_activation(
    activation: str, swiglu_limit: float | None, swiglu_alpha: float, swiglu_beta: float
) -> None:
    expect.choice("activation", activation, NAMES)
    if swiglu_limit is not None and not swiglu_limit > 0:
        raise Refusal(f"swiglu_limit is {swiglu_limit!r}, expected a value > 0; pass None for no clamp")
    for name, value in (("swiglu_alpha", swiglu_alpha), ("swiglu_beta", swiglu_beta)):
        if not abs(value) <= _FLOAT32_MAX:
            raise Refusal(f"{name} is {value!r}, expected a finite float32; leave it out for the default")
    if activation != "silu" and (swiglu_limit is not None or swiglu_alpha != 1 or swiglu_beta != 0):
        raise Refusal(
            f"activation is {activation!r}, expected 'silu' with swiglu_limit, swiglu_alpha or swiglu_beta; "
            "leave those out"
        )
