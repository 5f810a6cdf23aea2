"""What the training functions do with their arguments first."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._ops import expectations as expect


def check(function: str, conditions: Callable[..., None], **arguments: Any) -> None:
    try:
        expect.one_device(arguments)
        conditions(**arguments)
    except expect.Refusal as reason:
        raise RuntimeError(f"fp8blk.training.{function}: {reason}") from None


def master_weight(name: str, weight: Tensor, form: str) -> None:
    remedy = "pass unquantized weights; fp8blk.linear and fp8blk.moe take frozen quantized ones"
    expect.dtype(name, weight, expect.FLOAT_DTYPES, remedy)
    expect.dims(name, weight, form)


def autocast(x: Tensor) -> Tensor:
    """Only the input is cast. Weights are quantized from their own precision."""
    kind = x.device.type
    is_on = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
    return x.to(torch.get_autocast_dtype(kind)) if is_on else x
