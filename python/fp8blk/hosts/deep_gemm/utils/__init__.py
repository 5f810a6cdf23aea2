"""DeepGEMM's casts and layouts, which it offers here as well as in `math` and `layout`."""

from . import layout, math
from .layout import *  # noqa: F403
from .math import *  # noqa: F403

__all__ = ["layout", "math", *layout.__all__, *math.__all__]
