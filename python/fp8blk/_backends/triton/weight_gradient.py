"""The weight gradient: a program sums one tile of one expert's matrix over that expert's blocks of tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .codes import upconvert
from .portable import dot, loop, store_rounded
from .target import target_of

_ROWS, _COLUMNS = 64, 128


@triton.jit
def _load_block(codes: tl.tensor, rows: tl.tensor, live: tl.tensor, IN_FP8: tl.constexpr) -> tl.tensor:
    tile = tl.load(codes + rows[:, None] * 128 + tl.arange(0, 128)[None, :], live[:, None], other=0)
    if IN_FP8:
        return tile.to(tl.float8e4nv, bitcast=True)
    else:
        return upconvert(tile, tl.float16)


@triton.jit(do_not_specialize=["blocks", "spaced"])
def sum_blocks(
    out: tl.tensor,
    a: tl.tensor,
    a_scales: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    offsets: tl.tensor,
    n: tl.int64,
    k: tl.int64,
    blocks: tl.int32,
    spaced: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    IN_FP8: tl.constexpr,
) -> None:
    expert = tl.program_id(1)
    start = tl.maximum(tl.load(offsets + expert - 1, expert > 0, other=0), 0)
    first = start // 128 + expert * spaced
    end = tl.minimum(first + tl.cdiv(tl.maximum(tl.load(offsets + expert), start) - start, 128), blocks)
    rows = tl.program_id(0) // tl.cdiv(k, COLUMNS) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % tl.cdiv(k, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in loop(first, end, num_stages=3):
        a_rows, b_rows = tl.cast(block, tl.int64) * n + rows, tl.cast(block, tl.int64) * k + columns
        product = dot(_load_block(a, a_rows, rows < n, IN_FP8), _load_block(b, b_rows, columns < k, IN_FP8).T)
        a_scale, b_scale = tl.load(a_scales + a_rows, rows < n), tl.load(b_scales + b_rows, columns < k)
        total = tl.fma(product, a_scale[:, None] * b_scale[None, :], total)
    places = (expert.to(tl.int64) * n + rows[:, None]) * k + columns[None, :]
    store_rounded(out + places, total, (rows < n)[:, None] & (columns < k)[None, :])


def weight_gradient(
    out: Tensor, a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, offsets: Tensor, spaced: bool
) -> None:
    """Fill a contiguous `[E, N, K]`."""
    experts, n, k = out.shape
    operands = (a.view(torch.int8), a_scales, b.view(torch.int8), b_scales, offsets)
    sum_blocks[triton.cdiv(n, _ROWS) * triton.cdiv(k, _COLUMNS), experts](
        out,
        *(operand.contiguous() for operand in operands),
        n,
        k,
        len(a),
        int(spaced),
        ROWS=_ROWS,
        COLUMNS=_COLUMNS,
        IN_FP8=target_of(a.device).fp8 == "e4m3fn",
    )
