"""Lays out a product's operands and launches it."""

import dataclasses
import math
from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..._formats import MXFP4, format_of, given_group, weight_shape
from ..._scales import block_count, block_width
from ..green_contexts import green_sms
from ..interface import Options
from .gemm_kernel import multiply_tiles, sum_splits
from .plans import MOST_SPLITS, Problem, choose_plan
from .target import target_of

_ALIGNMENT = 16
_LONGEST_STEP = 128
_PROGRAMS_AN_SM = 16
_SUMMED_COLUMNS = 512
_VALUE_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
_CODE_TYPES = {"e4m3fn": tl.float8e4nv, "e4m3fnuz": tl.float8e4b8, "": tl.float16}


def _aligned(stack: Tensor) -> Tensor:
    """The matrices in rows that can be read 16 bytes at a time. A copy is padded with zeros."""
    matrices, rows, k = stack.shape
    # The stride of a dimension of size 1 is arbitrary.
    row_stride = stack.stride(1) if rows > 1 else k
    matrix_stride = stack.stride(0) if matrices > 1 else rows * row_stride
    is_aligned = not (k | row_stride | matrix_stride | stack.data_ptr()) % _ALIGNMENT
    if is_aligned and stack.stride(2) == 1 and min(row_stride, matrix_stride) >= k:
        return stack.as_strided(stack.shape, (matrix_stride, row_stride, 1))
    copy = stack.new_zeros((matrices, rows, k + -k % _ALIGNMENT))
    copy[..., :k] = stack
    return copy


def _readable(scales: Tensor) -> Tensor:
    return scales.view(torch.uint8) if scales.dtype == torch.float8_e8m0fnu else scales


def multiply(
    a: Tensor,
    a_scales: Tensor | None,
    w: Tensor,
    w_scales: Tensor,
    out: Tensor,
    block_size: Sequence[int],
    options: Options,
    *,
    upconverts: bool,
    bias: Tensor | None = None,
    routing: str = "all",
    routes: Tensor | None = None,
    expected_m: int | None = None,
    a_rows: Tensor | None = None,
) -> None:
    """Fills `out` with `a @ w.T + bias`. Operands, scales and `out` are stacks of matrices.

    Args:
        a: codes, or values if `a_scales` is None.
        out: contiguous, perhaps with its first two dimensions exchanged.
        upconverts: multiply in a wider type than FP8, even where the GPU has FP8 tensor cores.
        routing: see schedule.py. `routes` has the counts for "masked", and the end rows for "grouped".
        a_rows: for each row of `out`, the row of `a` that it comes from.
    """
    target = target_of(w.device)
    if sms := green_sms(w.device):
        target = dataclasses.replace(target, sms=sms)
    (weights, n, k), m = weight_shape(w), out.shape[1]
    packed = format_of(w) is MXFP4
    blocks_a_group = 1 if a_scales is None else given_group(a_scales, w, block_size) // block_size[1]
    bn, bk = block_width(n, block_size[0]), block_width(k, block_size[1])
    step = _LONGEST_STEP if bk == k else math.gcd(bk, _LONGEST_STEP)
    step = min(step, 2 * _LONGEST_STEP // a.itemsize)
    operands = _VALUE_TYPES[a.dtype] if a_scales is None else _CODE_TYPES["" if upconverts else target.fp8]
    usual_m = m if expected_m is None else min(expected_m, m)
    routed, gathers = routes is not None, a_rows is not None
    problem = Problem(
        weights, usual_m, n, k, step, a.itemsize, not operands.is_fp8(), routed, gathers, packed
    )
    plan = choose_plan(problem, options, target)

    if operands != tl.float8e4nv:
        a, w = a if a_scales is None else a.view(torch.int8), w.view(torch.int8)
    if packed:
        w = w.view(torch.uint8)
    a, w = _aligned(a), _aligned(w)
    bias = None if bias is None else bias.contiguous()
    # Packed scales have a row for each row of the weight.
    block_stride = w_scales.stride(1) * (bn if w_scales.dtype == torch.int32 else 1)
    out_rows = out.shape[0] * m
    matrix_rows, row_step = (m, 1) if out.is_contiguous() else (1, out.shape[0])
    summed_rows = out_rows if plan.splits > 1 else 0
    partials = out.new_empty((plan.splits, summed_rows, n), dtype=torch.float32) if plan.may_split else None

    row_tiles = block_count(m, plan.parts * plan.rows)
    row_tiles = row_tiles + min(weights, m) - 1 if routing == "grouped" else row_tiles * weights
    programs = row_tiles * block_count(n, plan.columns)
    if routed:  # Most of these tiles may turn out to be empty.
        programs = min(programs, _PROGRAMS_AN_SM * target.sms)
    multiply_tiles[min(programs, options.num_sms or programs), plan.splits](
        TensorDescriptor.from_tensor(a, [1, plan.rows, step]) if plan.a_by_tma else a,
        None if a_scales is None else _readable(a_scales),
        TensorDescriptor.from_tensor(w, [1, plan.columns, step]) if plan.w_by_tma else w,
        _readable(w_scales),
        bias,
        out,
        partials,
        None if routes is None else routes.contiguous(),
        a_rows,
        weights,
        m,
        n,
        a.shape[2] if packed else w.shape[2],
        bn,
        block_count(bk, step),
        *a.stride()[:2],
        *w.stride()[:2],
        *((0, 0, 0) if a_scales is None else a_scales.stride()),
        w_scales.stride(0),
        block_stride,
        w_scales.stride(2),
        out_rows,
        matrix_rows,
        row_step,
        ROUTING=routing,
        PERSISTENT=routed or options.num_sms is not None,
        OPERANDS=operands,
        ROWS=plan.rows,
        PARTS=plan.parts,
        COLUMNS=plan.columns,
        STEP=step,
        STAGES=plan.stages,
        SWAP_AB=plan.swap_ab,
        A_BY_TMA=plan.a_by_tma,
        W_BY_TMA=plan.w_by_tma,
        WHOLE_STEPS=k % step == 0,
        STEP_IS_GROUP=bk <= step,
        BLOCKS_A_GROUP=blocks_a_group,
        ONE_W_SCALE=bn == n or bn % plan.columns == 0,
        num_warps=plan.warps,
        num_stages=plan.stages,
        **target.overlap,
    )
    # An empty grid launches nothing, but has the kernel compiled for the rest of M's range.
    if plan.may_split:
        sum_splits[summed_rows, block_count(n, _SUMMED_COLUMNS)](
            partials,
            bias,
            out,
            plan.splits,
            out_rows,
            n,
            weights,
            matrix_rows,
            MOST_SPLITS,
            _SUMMED_COLUMNS,
            **target.overlap,
        )
