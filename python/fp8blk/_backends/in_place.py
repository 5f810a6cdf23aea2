"""The products that write into `out`, wherever the library does not run them: a product, and a copy."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .composed import sort_by_expert, take_rows


@torch.no_grad()
def gemm_into(out: Tensor, **operands: Any) -> None:
    out.copy_(torch.ops.fp8blk.gemm.default(**operands, out_dtype=out.dtype))


@torch.no_grad()
def bmm_into(out: Tensor, **operands: Any) -> None:
    out.copy_(torch.ops.fp8blk.bmm.default(**operands, out_dtype=out.dtype))


@torch.no_grad()
def masked_gemm_into(out: Tensor, masked_m: Tensor, **operands: Any) -> None:
    product = torch.ops.fp8blk.masked_gemm.default(**operands, masked_m=masked_m, out_dtype=out.dtype)
    live = torch.arange(out.shape[1], device=out.device) < masked_m[:, None]
    torch.where(live[..., None], product, out, out=out)


def _experts_and_padding(ends: Tensor, alignment: int, m: int) -> tuple[Tensor, Tensor]:
    """Each row's expert or -1, and whether it is padding. Rows past the last expert's padding are neither."""
    rows, ends = torch.arange(m, device=ends.device), ends.long()
    starts = F.pad((ends + alignment - 1) // alignment * alignment, (1, 0))
    experts = torch.searchsorted(ends.contiguous(), rows, right=True)
    padding = rows < starts[experts]
    return experts.masked_fill(padding | (experts == len(ends)), -1), padding


@torch.no_grad()
def padded_gemm_into(
    out: Tensor,
    a: Tensor,
    a_scales: Tensor,
    w: Tensor,
    layout: Tensor,
    alignment: int | None,
    zero_padding: bool,
    expected_m: int | None,
    **operands: Any,
) -> None:
    """A grouped product with padding among its rows.

    `layout` is each row's expert, or a number that names none for padding, whose rows become zero. With an
    `alignment` it is each expert's end row, and the next expert starts at the multiple of `alignment` from
    there; only then does `zero_padding` count.
    """
    ids, padding = (layout, None) if alignment is None else _experts_and_padding(layout, alignment, len(a))
    live, order, offsets = sort_by_expert(ids, len(w))
    product = torch.empty_like(out)
    product[order] = torch.ops.fp8blk.grouped_gemm.default(
        take_rows(a, order), take_rows(a_scales, order), w, **operands, offsets=offsets, out_dtype=out.dtype
    )
    torch.where(live[:, None], product, out, out=out)
    if padding is None:
        out.masked_fill_(~live[:, None], 0)
    elif zero_padding:
        out.masked_fill_(padding[:, None], 0)
