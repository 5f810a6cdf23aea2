"""The ops in plain PyTorch, on any device: what runs on the CPU, and what the CUDA kernels are held to.

Arguments arrive checked, by name and with their defaults filled in. Big tensors are worked in pieces, so
that temporaries stay small. The products are always batch invariant, so they take no `options`.
"""

from collections.abc import Callable
from typing import Any

from ..interface import Backend

KERNELS: dict[str, Callable[..., Any]] = {}  # each op brings its own when it is defined
BACKEND = Backend(KERNELS, why_unavailable=lambda device: "")
