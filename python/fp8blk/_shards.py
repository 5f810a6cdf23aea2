"""The shape and the block size of a weight's equal shards."""

from collections.abc import Sequence


def shape(whole: Sequence[int], dim: int, world_size: int) -> list[int]:
    sizes = list(whole)
    sizes[dim] = sizes[dim] // world_size
    return sizes


def block_size(whole: Sequence[int], dim: int, world_size: int, block: Sequence[int]) -> tuple[int, int]:
    """The largest block that tiles every shard without crossing an edge of the weight's own blocks."""
    sides, side = list(block), dim % len(whole) - (len(whole) - 2)
    if side >= 0 and sides[side] != -1 and world_size > 1:
        divisor, rest = sides[side], whole[dim] // world_size
        while rest != 0:  # math.gcd cannot be traced with symbolic sizes
            divisor, rest = rest, divisor % rest
        sides[side] = divisor
    return sides[0], sides[1]
