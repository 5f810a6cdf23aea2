"""The one matrix product: `out = a @ w.T + bias`, for a stack of weights.

A program takes tiles from schedule.py in turn. For each it walks along K, a step at a time: the tensor cores
sum one step, which lies inside one group, and that sum is added in fp32, times its scales. Where K is split,
each split writes its own fp32 matrix and `sum_splits` adds them in order, so no result depends on timing.
"""

import triton
import triton.language as tl

from .codes import halve_to_fnuz, upconvert, widen_e2m1
from .portable import dot, loop, store_rounded, to_float, wait_for_inputs
from .scales import load_scales
from .schedule import count_row_tiles, find_rows, order_tiles


@triton.jit
def _load_step(
    source: tl.tensor,
    matrix: tl.tensor,
    first_row: tl.tensor,
    row_offsets: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    k: tl.tensor,
    STEP: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    if TMA:
        return source.load([matrix, first_row, start]).reshape(live.shape[0], STEP)
    else:
        PACKING: tl.constexpr = 2 if source.dtype.element_ty == tl.uint8 else 1  # uint8 is MXFP4
        along = tl.arange(0, STEP // PACKING)[None, :]
        mask = live[:, None]
        if not WHOLE_STEPS:
            mask &= along < (k - start) // PACKING
        tile = tl.load(source + row_offsets[:, None] + along + start // PACKING, mask, other=0.0)
        if PACKING == 2:
            tile = widen_e2m1(tile)
        return tile


@triton.jit
def _as_operand(tile: tl.tensor, OPERANDS: tl.constexpr) -> tl.tensor:
    if tile.dtype != tl.int8:
        return tile
    elif OPERANDS.is_fp8e4nv():
        return tile.to(OPERANDS, bitcast=True)
    elif OPERANDS.is_fp8e4b8():
        return halve_to_fnuz(tile).to(OPERANDS, bitcast=True)
    else:
        return upconvert(tile, OPERANDS)


@triton.jit
def _finished(total: tl.tensor) -> tl.tensor:
    """Keeps the compiler from starting the next part's product first, for which there are no registers."""
    return tl.inline_asm_elementwise("", "=r,0", [total], tl.float32, is_pure=False, pack=1)


@triton.jit(
    do_not_specialize=[
        "weights",
        "m",
        "bn",
        "steps_a_group",
        "a_scales_matrix_stride",
        "a_scales_row_stride",
        "a_scales_group_stride",
        "w_scales_matrix_stride",
        "w_scales_row_stride",
        "w_scales_group_stride",
        "out_rows",
        "out_matrix_rows",
        "out_row_step",
    ],
    do_not_specialize_on_alignment=["a_scales", "w_scales", "bias", "routes", "a_rows"],
)
def multiply_tiles(
    a: tl.tensor,
    a_scales: tl.tensor | None,
    w: tl.tensor,
    w_scales: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    partials: tl.tensor | None,
    routes: tl.tensor | None,
    a_rows: tl.tensor | None,
    weights: tl.int32,
    m: tl.int32,
    n: tl.int32,
    k: tl.int32,
    bn: tl.int32,
    steps_a_group: tl.int32,
    a_matrix_stride: tl.int64,
    a_row_stride: tl.int64,
    w_matrix_stride: tl.int64,
    w_row_stride: tl.int64,
    a_scales_matrix_stride: tl.int64,
    a_scales_row_stride: tl.int64,
    a_scales_group_stride: tl.int64,
    w_scales_matrix_stride: tl.int64,
    w_scales_row_stride: tl.int64,
    w_scales_group_stride: tl.int64,
    out_rows: tl.int64,
    out_matrix_rows: tl.int64,
    out_row_step: tl.int64,
    ROUTING: tl.constexpr,
    PERSISTENT: tl.constexpr,
    OPERANDS: tl.constexpr,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    SWAP_AB: tl.constexpr,
    A_BY_TMA: tl.constexpr,
    W_BY_TMA: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
    STEP_IS_GROUP: tl.constexpr,
    BLOCKS_A_GROUP: tl.constexpr,
    ONE_W_SCALE: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    ROW_AXIS: tl.constexpr = 1 if SWAP_AB else 0
    wait_for_inputs(OVERLAPS)
    split = tl.program_id(1)
    steps = tl.cdiv(k, STEP)
    steps_a_split = tl.cdiv(steps, tl.num_programs(1))
    first_step = split * steps_a_split
    end_step = tl.minimum(first_step + steps_a_split, steps)
    row_tiles = count_row_tiles(routes, weights, m, ROUTING, PARTS * ROWS)
    column_tiles = tl.cdiv(n, COLUMNS)
    turns = tl.cdiv(row_tiles * column_tiles - tl.program_id(0), tl.num_programs(0))

    for turn in loop(0, turns if PERSISTENT else 1, num_stages=1, disable_licm=True):
        tile = turn * tl.num_programs(0) + tl.program_id(0)
        row_tile, column_tile = order_tiles(tile, row_tiles, column_tiles)
        weight, first_row, end_row = find_rows(row_tile, routes, weights, m, ROUTING, PARTS * ROWS)
        matrix = 0 if ROUTING == "grouped" else weight
        first_column = column_tile * COLUMNS
        columns = first_column + tl.arange(0, COLUMNS)
        w_offsets = weight * w_matrix_stride + columns * w_row_stride
        blocks = (first_column if ONE_W_SCALE else tl.minimum(columns, n - 1)) // bn
        w_scale_rows = w_scales + weight * w_scales_matrix_stride + blocks * w_scales_row_stride

        sources: tl.tuple = ()
        totals: tl.tuple = ()
        for part in tl.static_range(PARTS):
            source = tl.minimum(first_row + part * ROWS + tl.arange(0, ROWS), end_row - 1)
            if a_rows is not None:
                source = tl.load(a_rows + source)
            sources += (source,)
            totals += (tl.zeros((COLUMNS, ROWS) if SWAP_AB else (ROWS, COLUMNS), tl.float32),)

        for step in loop(first_step, end_step, num_stages=STAGES):
            start = step * STEP
            group = step if STEP_IS_GROUP else step // steps_a_group
            w_tile = _load_step(
                w, weight, first_column, w_offsets, columns < n, start, k, STEP, WHOLE_STEPS, W_BY_TMA
            )
            w_tile = _as_operand(w_tile, OPERANDS)
            w_scale = load_scales(w_scale_rows, group, w_scales_group_stride)
            if not ONE_W_SCALE:
                w_scale = tl.expand_dims(w_scale, ROW_AXIS)
            sums: tl.tuple = ()
            for part in tl.static_range(PARTS):
                top = first_row + part * ROWS
                a_offsets = matrix * a_matrix_stride + sources[part] * a_row_stride
                live = top + tl.arange(0, ROWS) < end_row
                a_tile = _load_step(a, matrix, top, a_offsets, live, start, k, STEP, WHOLE_STEPS, A_BY_TMA)
                a_tile = _as_operand(a_tile, OPERANDS)
                scale = w_scale
                if a_scales is not None:
                    a_scale_rows = a_scales + matrix * a_scales_matrix_stride
                    a_scale_rows += sources[part] * a_scales_row_stride
                    a_scale = load_scales(a_scale_rows, group // BLOCKS_A_GROUP, a_scales_group_stride)
                    scale *= tl.expand_dims(a_scale, 1 - ROW_AXIS)
                if OPERANDS.is_fp8e4b8():
                    scale *= 4.0  # Both operands were halved.
                product = dot(w_tile, a_tile.T) if SWAP_AB else dot(a_tile, w_tile.T)
                added = tl.fma(product, tl.broadcast_to(scale, product.shape), totals[part])
                sums += (_finished(added) if part + 1 < PARTS else added,)
            totals = sums

        for part in tl.static_range(PARTS):
            total = totals[part].T if SWAP_AB else totals[part]
            rows = first_row + part * ROWS + tl.arange(0, ROWS)[:, None]
            places = (matrix * out_matrix_rows + rows * out_row_step) * n + columns[None, :]
            inside = (rows < end_row) & (columns < n)
            if partials is not None and tl.num_programs(1) > 1:
                tl.store(partials + split * out_rows * n + places, total, inside)
            else:
                if bias is not None:
                    total += to_float(tl.load(bias + weight.to(tl.int64) * n + columns, columns < n))[None, :]
                store_rounded(out + places, total, inside)


@triton.jit(
    do_not_specialize=["splits", "rows", "weights", "rows_a_weight"], do_not_specialize_on_alignment=["bias"]
)
def sum_splits(
    partials: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    splits: tl.int32,
    rows: tl.int64,
    n: tl.int32,
    weights: tl.int32,
    rows_a_weight: tl.int32,
    MOST_SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    wait_for_inputs(OVERLAPS)
    row = tl.program_id(0)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for split in tl.static_range(MOST_SPLITS):
        # Not `& (split < splits)`: Triton 3.9's interpreter refuses a mask made with a scalar condition.
        live = columns < tl.where(split < splits, n, 0)
        total += tl.load(partials + (split * rows + row) * n + columns, live, 0.0)
    if bias is not None:
        total += to_float(tl.load(bias + row // rows_a_weight % weights * n + columns, columns < n))
    store_rounded(out + row * n + columns, total, columns < n)
