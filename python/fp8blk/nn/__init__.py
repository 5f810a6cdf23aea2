"""Layers whose weights are FP8 codes and scales."""

from . import _adapters  # noqa: F401
from ._experts import Experts
from ._linear import Linear

__all__ = ["Experts", "Linear"]
