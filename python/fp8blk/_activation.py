"""The function between an MLP's two products."""

from typing import NamedTuple

GATED = ("silu", "gelu", "gelu_tanh")
NAMES = (*GATED, "relu2")


class Activation(NamedTuple):
    """The ops' arguments `activation`, `swiglu_limit`, `swiglu_alpha` and `swiglu_beta`, in that order."""

    name: str = "silu"
    limit: float | None = None
    alpha: float = 1.0
    beta: float = 0.0


def inputs_of(name: str) -> int:
    """How many values make one result: gate and up, or up alone."""
    return 2 if name in GATED else 1
