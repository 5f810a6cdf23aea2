"""Linear layers whose shards, or whose fused parts, end inside a block, which both hosts refuse.

Such a layer is made with smaller blocks, and each of the checkpoint's scales is repeated over its own.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ._terms import why_not_block


def smaller_blocks(
    block_size: Sequence[int], own_inputs: int, own_outputs: Sequence[int], inputs: int, outputs: int
) -> list[int] | None:
    """The largest blocks that this rank's part does not cut, or None if they are not needed or too narrow."""
    bn, bk = block_size
    inner_parts = own_outputs[:-1] if sum(own_outputs) == outputs else own_outputs
    smaller = [math.gcd(bn, *inner_parts), bk if own_inputs == inputs else math.gcd(bk, own_inputs)]
    return None if smaller == [bn, bk] or why_not_block(smaller) else smaller


def repeat_when_loading(scales: Any, block_size: Sequence[int], smaller: Sequence[int]) -> None:
    """`scales` is the layer's parameter."""
    load = scales.weight_loader

    @functools.wraps(load)
    def load_repeated(param: Any, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        for dim in (0, 1):
            loaded_weight = loaded_weight.repeat_interleave(block_size[dim] // smaller[dim], dim)
        return load(param, loaded_weight, *args, **kwargs)

    scales._weight_loader = load_repeated
