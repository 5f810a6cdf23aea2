"""Training in block-scaled FP8 on unquantized master weights, by DeepSeek-V3's recipe."""

from ._convert import convert
from ._experts import moe
from ._layers import Experts, Linear
from ._linear import linear
from ._weight_gradient import weight_gradient

__all__ = ["Experts", "Linear", "convert", "linear", "moe", "weight_gradient"]
