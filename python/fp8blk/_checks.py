"""Each op's checks, in the order that they are made. csrc/ops tests the same conditions, without words.

The functions named for ops look only at shapes, dtypes and plain arguments, so fake tensors pass through
them. Those at the end read values.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from . import _config, _scales
from ._backends.reference.pieces import leading_pieces
from ._ops import expectations as expect
from ._ops.expectations import Refusal


def _per_expert(name: str, counts: Tensor, owner_name: str, owner: Tensor) -> None:
    expect.dtype(name, counts, (torch.int32,), "convert it with .int()")
    expect.shape(name, counts, owner.shape[:1], "pass one entry for each expert", **{owner_name: owner.shape})


def _operand_weight(
    x_name: str, x: Tensor, name: str, w: Tensor, scales: Tensor, form: str, block_size: Sequence[int]
) -> None:
    expect.codes(name, w, "quantize_weight")
    expect.dims(name, w, form, remedy="gemm takes one matrix, bmm and the expert ops a stack of them")
    remedy = f"the product is {x_name} @ {name}.T, so pass the weight as nn.Linear holds it"
    expect.shape(name, w, (*w.shape[:-1], x.shape[-1]), remedy, **{x_name: x.shape})
    expect.block_size(block_size)
    expect.weight_scales(f"{name}_scales", scales, name, w, block_size)


def _bias(bias: Tensor | None, w: Tensor) -> None:
    if bias is not None:
        expect.floats("bias", bias)
        expected, remedy = tuple(w.shape[:-1]), "pass one value for each row of w"
        if w.dim() == 3:
            remedy += ", as [G, N] or [G * N]"
            expected = (w.shape[0] * w.shape[1],) if bias.dim() == 1 else expected
        expect.shape("bias", bias, expected, remedy, w=w.shape)


def _row_for_each_matrix(name: str, x: Tensor, w: Tensor) -> None:
    expected = (x.shape[0], w.shape[0], x.shape[2])
    expect.shape(name, x, expected, "pass it as [T, G, K], with a row for each matrix of w", w=w.shape)


def _expected_rows(expected_m: int | None) -> None:
    if expected_m is not None and expected_m < 0:
        raise Refusal(
            f"expected_m is {expect.show(expected_m)}, expected None or a count >= 0; "
            "pass the usual number of live rows an expert"
        )


def _product(
    a_form: str,
    w_form: str,
    /,
    a: Tensor,
    a_scales: Tensor,
    w: Tensor,
    w_scales: Tensor,
    block_size: Sequence[int],
    out_dtype: torch.dtype,
) -> None:
    expect.codes("a", a, "quantize")
    expect.dims("a", a, a_form)
    _operand_weight("a", a, "w", w, w_scales, w_form, block_size)
    expect.activation_scales("a_scales", a_scales, "a", a, block_size[1], block_size=block_size)
    expect.choice("out_dtype", out_dtype, expect.FLOAT_DTYPES)


def options(word: int) -> None:
    if not _config.is_options_word(word):
        raise Refusal(
            f"options is {word}, expected -1 or a word made by fp8blk.config; "
            "leave it out and call the op inside `with fp8blk.config(...)`"
        )


def quantize(x: Tensor, group_size: int, scale_format: str, scale_layout: str, eps: float) -> None:
    expect.floats("x", x)
    expect.dims("x", x, "[..., K]")
    expect.group_size(group_size)
    expect.choice("scale_format", scale_format, _scales.FORMATS)
    expect.choice("scale_layout", scale_layout, _scales.LAYOUTS)
    expect.epsilon("eps", eps)


def dequantize(q: Tensor, scales: Tensor, group_size: int, dtype: torch.dtype) -> None:
    expect.codes("q", q, "quantize")
    expect.dims("q", q, "[..., K]")
    expect.group_size(group_size)
    expect.activation_scales("scales", scales, "q", q, group_size, group_size=group_size)
    expect.choice("dtype", dtype, expect.FLOAT_DTYPES)


def silu_mul_quantize(x: Tensor, masked_m: Tensor | None, **as_quantize: Any) -> None:
    quantize(x, **as_quantize)
    if x.shape[-1] % 2 != 0:
        raise expect.bad_shape("x", x, "an even last dimension", "pass gate and up side by side, gate first")
    if masked_m is not None:
        expect.dims("x", x, "[E, M, 2I]", remedy="masked_m counts the live rows of each expert's matrix")
        _per_expert("masked_m", masked_m, "x", x)


def rms_norm_quantize(
    x: Tensor, weight: Tensor, residual: Tensor | None, norm_eps: float, **as_quantize: Any
) -> None:
    quantize(x, **as_quantize)
    expect.floats("weight", weight)
    expect.shape("weight", weight, x.shape[-1:], "pass one value for each column of x", x=x.shape)
    if residual is not None:
        expect.dtype("residual", residual, (x.dtype,), "convert it with residual.to(x.dtype)")
        expect.shape("residual", residual, x.shape, "it is not broadcast, so expand it", x=x.shape)
    expect.epsilon("norm_eps", norm_eps)


def quantize_weight(w: Tensor, block_size: Sequence[int], scale_format: str) -> None:
    expect.floats("w", w)
    expect.dims("w", w, "[N, K]", "[E, N, K]")
    expect.block_size(block_size)
    expect.choice("scale_format", scale_format, _scales.FORMATS)


def quantized_weight(q: Tensor, scales: Tensor, block_size: Sequence[int]) -> None:
    expect.codes("q", q, "quantize_weight")
    expect.dims("q", q, "[N, K]", "[E, N, K]")
    expect.block_size(block_size)
    expect.weight_scales("scales", scales, "q", q, block_size)


def dequantize_weight(dtype: torch.dtype, **weight: Any) -> None:
    quantized_weight(**weight)
    expect.choice("dtype", dtype, expect.FLOAT_DTYPES)


def pack_ue8m0(scales: Tensor) -> None:
    remedy = "convert it with .float(), unless it is int32 and so packed already"
    expect.dtype("scales", scales, expect.UNPACKED_SCALE_DTYPES, remedy)
    expect.dims("scales", scales, "[..., G]")


def unpack_ue8m0(packed: Tensor, groups: int) -> None:
    expect.dtype("packed", packed, (torch.int32,), "pass what fp8blk.pack_ue8m0 gives")
    expect.dims("packed", packed, "[..., words]")
    expect.count("groups", groups, "pass the number of scales in a row")
    expected = (*packed.shape[:-1], _scales.word_count(groups))
    expect.shape("packed", packed, expected, "a word holds four groups", groups=groups)


def tma_layout(scales: Tensor) -> None:
    expect.scale_storage("scales", scales)
    expect.dims("scales", scales, "[..., G]")


def gemm(w: Tensor, bias: Tensor | None, **operands: Any) -> None:
    _product("[M, K]", "[N, K]", w=w, **operands)
    _bias(bias, w)


def gemm_silu_mul_quantize(
    w: Tensor, product_dtype: torch.dtype, scale_format: str, scale_layout: str, **operands: Any
) -> None:
    expect.choice("product_dtype", product_dtype, expect.FLOAT_DTYPES)
    gemm(w, out_dtype=product_dtype, **operands)
    if w.shape[0] % 2 != 0:
        raise expect.bad_shape("w", w, "an even number of rows", "pass the rows of gate and then those of up")
    expect.choice("scale_format", scale_format, _scales.FORMATS)
    expect.choice("scale_layout", scale_layout, _scales.LAYOUTS)


def bmm(a: Tensor, w: Tensor, bias: Tensor | None, **operands: Any) -> None:
    _product("[T, G, K]", "[G, N, K]", a=a, w=w, **operands)
    _row_for_each_matrix("a", a, w)
    _bias(bias, w)


def linear(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    bias: Tensor | None,
    block_size: Sequence[int],
    scale_format: str,
    input_scale: Tensor | None,
) -> None:
    expect.floats("x", x)
    expect.dims("x", x, "[..., K]")
    expect.dims("w", w, "[N, K]", "[G, N, K]")
    _operand_weight("x", x, "w", w, w_scales, "[..., N, K]", block_size)
    if w.dim() == 3:
        expect.dims("x", x, "[T, G, K]", remedy="w is a stack [G, N, K], so flatten x's leading dimensions")
        _row_for_each_matrix("x", x, w)
    _bias(bias, w)
    expect.choice("scale_format", scale_format, _scales.FORMATS)
    if input_scale is not None:
        expect.floats("input_scale", input_scale)
        if input_scale.numel() != 1:
            remedy = "for a scale per row or group, quantize x and call fp8blk.gemm"
            raise expect.bad_shape("input_scale", input_scale, "one element", remedy)
        if scale_format != "fp32":
            raise Refusal(
                f"scale_format is {scale_format!r}, expected 'fp32' with input_scale; "
                "a given scale is never rounded, so leave one of the two out"
            )


def grouped_gemm(w: Tensor, offsets: Tensor, **operands: Any) -> None:
    _product("[M, K]", "[E, N, K]", w=w, **operands)
    _per_expert("offsets", offsets, "w", w)


def masked_gemm(a: Tensor, w: Tensor, masked_m: Tensor, expected_m: int | None, **operands: Any) -> None:
    _product("[E, M, K]", "[E, N, K]", a=a, w=w, **operands)
    expect.shape("a", a, (w.shape[0], *a.shape[1:]), "pass one matrix for each expert", w=w.shape)
    _per_expert("masked_m", masked_m, "w", w)
    _expected_rows(expected_m)


def moe(
    x: Tensor,
    w13: Tensor,
    w13_scales: Tensor,
    w2: Tensor,
    w2_scales: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    block_size: Sequence[int],
    activation: str,
    **_: object,
) -> None:
    expect.floats("x", x)
    expect.dims("x", x, "[T, H]")
    _operand_weight("x", x, "w13", w13, w13_scales, "[E, 2I, H]", block_size)
    experts, gate_and_up, hidden = w13.shape
    if gate_and_up % 2 != 0:
        raise expect.bad_shape("w13", w13, "an even number of rows", "stack gate on top of up")
    expect.codes("w2", w2, "quantize_weight")
    expect.shape("w2", w2, (experts, hidden, gate_and_up // 2), "pass it as [E, H, I]", w13=w13.shape)
    expect.weight_scales("w2_scales", w2_scales, "w2", w2, block_size)
    expect.dtype("topk_ids", topk_ids, (torch.int32, torch.int64), "convert it with .int()")
    expect.dims("topk_ids", topk_ids, "[T, top_k]")
    expected = (x.shape[0], topk_ids.shape[1])
    expect.shape("topk_ids", topk_ids, expected, "pass one row for each token", x=x.shape)
    expect.floats("topk_weights", topk_weights)
    expect.shape("topk_weights", topk_weights, expected, "pass one for each id", topk_ids=topk_ids.shape)
    expect.choice("activation", activation, ("silu", "gelu"))


def _destination(check: Callable[..., None], out: Tensor, a: Tensor, w: Tensor, **operands: Any) -> None:
    expect.dtype("out", out, expect.FLOAT_DTYPES, "allocate it with one of these")
    check(a=a, w=w, out_dtype=out.dtype, **operands)
    remedy = "allocate a row for each row of a, and a column for each row of w"
    expect.shape("out", out, (*a.shape[:-1], w.shape[-2]), remedy, a=a.shape, w=w.shape)


def gemm_into(**operands: Any) -> None:
    _destination(gemm, bias=None, **operands)


def bmm_into(**operands: Any) -> None:
    _destination(bmm, bias=None, **operands)


def masked_gemm_into(**operands: Any) -> None:
    _destination(masked_gemm, **operands)


def padded_gemm_into(
    a: Tensor,
    w: Tensor,
    layout: Tensor,
    alignment: int | None,
    zero_padding: bool,
    expected_m: int | None,
    **operands: Any,
) -> None:
    _destination(partial(_product, "[M, K]", "[E, N, K]"), a=a, w=w, **operands)
    if alignment is None:
        expect.dtype("layout", layout, (torch.int32,), "convert it with .int()")
        expect.shape("layout", layout, a.shape[:1], "pass each row's expert, or -1 for padding", a=a.shape)
    else:
        _per_expert("layout", layout, "w", w)
        if alignment < 1:
            raise Refusal(f"alignment is {alignment}, expected a count >= 1; the usual one is 128")
    _expected_rows(expected_m)


def requantize_weight(to: Sequence[int], scale_format: str, **weight: Any) -> None:
    quantized_weight(**weight)
    expect.block_size(to, "to")
    expect.choice("scale_format", scale_format, _scales.FORMATS)


def shard_weight(q: Tensor, dim: int, rank: int, world_size: int, **weight: Any) -> None:
    quantized_weight(q, **weight)
    if not -q.dim() <= dim < q.dim():
        raise Refusal(
            f"dim is {dim}, expected {-q.dim()} to {q.dim() - 1} for q {expect.show(q.shape)}; "
            "-2 splits the output features N, and -1 the input features K"
        )
    if world_size < 1:
        raise Refusal(f"world_size is {world_size}, expected a count >= 1; pass the number of shards")
    if not 0 <= rank < world_size:
        raise Refusal(
            f"rank is {rank}, expected 0 to {world_size - 1} for world_size {world_size}; ranks count from 0"
        )
    if q.shape[dim] % world_size != 0:
        size = int(q.shape[dim])
        divisors = [d for d in range(1, min(size, max(2 * world_size, 16)) + 1) if size % d == 0]
        raise Refusal(
            f"world_size is {world_size}, expected a divisor of {size}, which is dim {dim} of q "
            f"{expect.show(q.shape)}; shards are equal, so use a world_size of {expect.any_of(divisors)}, "
            f"or pad that dimension to {size + -size % world_size}"
        )


def to_fnuz(q: Tensor, scales: Tensor) -> None:
    expect.codes("q", q, "quantize_weight")
    expect.scale_storage("scales", scales)


def dequantize_mxfp4(blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> None:
    expect.dtype("blocks", blocks, (torch.uint8,), "pass the bytes, with .view(torch.uint8)")
    remedy = "a group of 32 values is 16 bytes, so split the rows with .unflatten(-1, (-1, 16))"
    if blocks.dim() < 2 or blocks.shape[-1] != 16:
        raise expect.bad_shape("blocks", blocks, "[..., G, 16]", remedy)
    expect.scale_storage("scales", scales)
    expected = _scales.activation_shape(blocks.shape[:-1], 1, scales.dtype == torch.int32)
    remedy = "pass one scale for each group of 16 bytes; int32 scales hold four a word"
    expect.shape("scales", scales, expected, remedy, blocks=blocks.shape)
    expect.choice("dtype", dtype, expect.FLOAT_DTYPES)


def swizzle_scales(scales: Tensor) -> None:
    expect.scale_storage("scales", scales)
    expect.dims("scales", scales, "[..., M, G]")


def unswizzle_scales(swizzled: Tensor, rows: int, groups: int) -> None:
    expect.scale_storage("swizzled", swizzled)
    expect.dims("swizzled", swizzled, "[..., length]")
    expect.count("rows", rows, "pass the number of rows before swizzling")
    expect.count("groups", groups, "pass the number of scales in a row")
    length = _scales.swizzled_length(rows, _scales.unswizzled_columns(groups, swizzled.dtype), swizzled.dtype)
    remedy = "pass each matrix flat, in whole atoms of 128 rows by 4 groups, as swizzle_scales gives it"
    expect.shape("swizzled", swizzled, (*swizzled.shape[:-1], length), remedy, rows=rows, groups=groups)


def powers_of_two(scales: Tensor, **_: object) -> None:
    if scales.dtype not in expect.FLOAT_DTYPES or (
        scales.is_cuda and torch.cuda.is_current_stream_capturing()
    ):
        return
    passed = 0
    for (piece,) in leading_pieces(scales.detach()):
        values = piece.cpu().float().flatten()
        inexact = (_scales.from_exponents(_scales.to_exponents(values)) != values) & ~values.isnan()
        if inexact.any():
            first = int(inexact.nonzero()[0])
            sizes = scales.shape
            index = [(passed + first) // math.prod(sizes[d + 1 :]) % size for d, size in enumerate(sizes)]
            raise Refusal(
                f"scales{index} is {values[first].item()!r}, expected a power of two from 2**-127 to 2**127; "
                "rounding a scale alone would change the values, so quantize with scale_format='ue8m0', "
                "or requantize a weight (requantize_weight_ue8m0)"
            )
        passed += len(values)


# Offsets and counts on a GPU are never read by the host: the kernels clamp them.


def offsets_in_order(a: Tensor, offsets: Tensor, **_: object) -> None:
    if offsets.is_cpu:
        for e, (start, stop) in enumerate(pairwise([0, *offsets.tolist()])):
            if not start <= stop <= a.shape[0]:
                raise Refusal(
                    f"offsets[{e}] is {stop}, expected {start} to {a.shape[0]} for a {expect.show(a.shape)}; "
                    "pass each expert's end row, the cumulative sum of the row counts"
                )


def layout_in_range(a: Tensor, w: Tensor, layout: Tensor, alignment: int | None, **_: object) -> None:
    if not layout.is_cpu:
        return
    if alignment is None:
        for row in (layout >= len(w)).nonzero().flatten().tolist():
            raise Refusal(
                f"layout[{row}] is {layout[row].item()}, expected -1 to {len(w) - 1} for w "
                f"{expect.show(w.shape)}; pass each row's expert, or -1 for padding"
            )
        return
    for e, (before, stop) in enumerate(pairwise([0, *layout.tolist()])):
        if not before <= stop <= len(a):
            raise Refusal(
                f"layout[{e}] is {stop}, expected {before} to {len(a)} for a {expect.show(a.shape)}; "
                "pass each expert's end row, counting the padding before it"
            )


def counts_in_capacity(masked_m: Tensor | None, **arguments: Any) -> None:
    if masked_m is not None and masked_m.is_cpu:
        name = "a" if "a" in arguments else "x"
        shape = arguments[name].shape
        for e, count in enumerate(masked_m.tolist()):
            if not 0 <= count <= shape[1]:
                raise Refusal(
                    f"masked_m[{e}] is {count}, expected 0 to {shape[1]} for {name} {expect.show(shape)}; "
                    "pass each expert's number of live rows"
                )
