"""What a backend is. Each is a module or package here that defines `BACKEND`.

Such a module can be imported without the library that it runs on, and does not start CUDA.
"""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .._config import Options as Options

Arguments = Mapping[str, Any]


class Kind(enum.Enum):
    """What runs an op. All but the last have a kernel in csrc/ops."""

    PRODUCT = enum.auto()  # the named backend, or an error
    QUANTIZER = enum.auto()  # the named backend if it has the op, else the fastest
    CONVERSION = enum.auto()  # any backend that can, as the bytes are the same on all
    COMPOSITE = enum.auto()  # the library, or else a reference made of other ops, which choose for themselves
    PYTORCH = enum.auto()  # the reference, on every device


KINDS: dict[str, Kind] = {}
"""The ops that a backend can have. Each is added when it is defined."""


def products() -> list[str]:
    return [op for op, kind in KINDS.items() if kind is Kind.PRODUCT]


@dataclass(frozen=True)
class Backend:
    """A reason is a clause and a remedy, as in "it needs Triton; pip install triton", or "" if there is none.

    Attributes:
        kernels: by the op's name. Each takes all of the schema's arguments by name, checked and with their
            defaults filled in; a product's `options` is an `Options`. It gives what the op's fake says,
            strides included, and never waits for the GPU. It runs under `no_grad` with the tensors' device
            current, and never gets a tensor without elements.
        why_unavailable: the reason that it cannot run on a device, which may be the CPU. It is asked once.
        why_not: the reason that it cannot do a call, given the name of one of its ops and the arguments. It
            is asked at every call, on any device, and reads no values. A setting that it cannot keep to is
            such a reason.
    """

    kernels: Mapping[str, Callable[..., Any]]
    why_unavailable: Callable[[torch.device], str]
    why_not: Callable[[str, Arguments], str] = lambda op, arguments: ""
