"""Which rows meet which weight. This is all that dense, batched, masked and grouped products differ in.

Each weight's rows are cut into row tiles, which are numbered through all the weights. `ROUTING` says how
many rows a weight has: "all" of its own matrix, a "masked" count of them, or a "grouped" span of one matrix.
"""

import triton
import triton.language as tl

from .portable import loop

_WEIGHTS_AT_ONCE = tl.constexpr(256)
_RASTERIZATION_GROUP = tl.constexpr(8)


@triton.jit
def _spans(
    routes: tl.tensor, first: tl.tensor, weights: tl.tensor, m: tl.tensor, ROUTING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The start and end rows of the weights from `first` on, clamped: the host has not seen `routes`."""
    index = first + tl.arange(0, _WEIGHTS_AT_ONCE)
    starts = tl.zeros_like(index)
    if ROUTING == "grouped":
        starts = tl.load(routes + index - 1, (index > 0) & (index < weights), other=0)
        starts = tl.minimum(tl.maximum(starts, 0), m)
    return starts, tl.minimum(tl.maximum(tl.load(routes + index, index < weights, other=0), starts), m)


@triton.jit
def count_row_tiles(
    routes: tl.tensor, weights: tl.tensor, m: tl.tensor, ROUTING: tl.constexpr, HEIGHT: tl.constexpr
) -> tl.tensor:
    if ROUTING == "all":
        return weights * tl.cdiv(m, HEIGHT)
    else:
        count = 0
        for first in loop(0, weights, _WEIGHTS_AT_ONCE, num_stages=1):
            starts, ends = _spans(routes, first, weights, m, ROUTING)
            count += tl.sum(tl.cdiv(ends - starts, HEIGHT))
        return count


@triton.jit
def find_rows(
    row_tile: tl.tensor,
    routes: tl.tensor,
    weights: tl.tensor,
    m: tl.tensor,
    ROUTING: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A row tile's weight, its first row, and the end of that weight's rows."""
    if ROUTING == "all":
        return row_tile // tl.cdiv(m, HEIGHT), row_tile % tl.cdiv(m, HEIGHT) * HEIGHT, m
    else:
        weight, first_row, end_row = 0, 0, 0
        for first in loop(0, weights, _WEIGHTS_AT_ONCE, num_stages=1):
            starts, ends = _spans(routes, first, weights, m, ROUTING)
            tiles = tl.cdiv(ends - starts, HEIGHT)
            place = row_tile - (tl.cumsum(tiles) - tiles)
            found = (place >= 0) & (place < tiles)
            weight += tl.sum(tl.where(found, first + tl.arange(0, _WEIGHTS_AT_ONCE), 0))
            first_row += tl.sum(tl.where(found, starts + place * HEIGHT, 0))
            end_row += tl.sum(tl.where(found, ends, 0))
            row_tile -= tl.sum(tiles)
        return weight, first_row, end_row


@triton.jit
def order_tiles(
    tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's row and column. Tiles that run at once form a block, and so share their operands in L2."""
    first = tile // column_tiles // _RASTERIZATION_GROUP * _RASTERIZATION_GROUP
    height = tl.minimum(row_tiles - first, _RASTERIZATION_GROUP)
    place = tile - first * column_tiles
    return first + place % height, place // height
