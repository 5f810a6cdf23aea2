"""Private products that write into the caller's tensor, for hosts whose functions do so."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .._backends import in_place
from .._backends.interface import Kind
from . import expectations as expect
from .expectations import Refusal
from .gemm import OPERANDS, check_bmm, check_expected_rows, check_gemm, check_masked_gemm, check_product
from .registry import define

_INTO = f"Tensor(a!) out, {OPERANDS}"
_KEYWORDS = "int[] block_size=[128, 128], int options=-1"


def _check_destination(
    check: Callable[..., None], out: Tensor, a: Tensor, w: Tensor, **operands: Any
) -> None:
    expect.dtype("out", out, expect.FLOAT_DTYPES, "allocate it with one of these")
    check(a=a, w=w, out_dtype=out.dtype, **operands)
    remedy = "allocate a row for each row of a, and a column for each row of w"
    expect.shape("out", out, (*a.shape[:-1], w.shape[-2]), remedy, a=a.shape, w=w.shape)


def fake_nothing(**_: object) -> None:
    """The result is in `out`."""


check_gemm_into = partial(_check_destination, check_gemm, bias=None)
_GEMM_INTO = f"_gemm_into({_INTO}, *, {_KEYWORDS}) -> ()"
gemm_into = define(_GEMM_INTO, Kind.COMPOSITE, check_gemm_into, fake_nothing, in_place.gemm_into)


check_bmm_into = partial(_check_destination, check_bmm, bias=None)
_BMM_INTO = f"_bmm_into({_INTO}, *, {_KEYWORDS}) -> ()"
bmm_into = define(_BMM_INTO, Kind.COMPOSITE, check_bmm_into, fake_nothing, in_place.bmm_into)


check_masked_gemm_into = partial(_check_destination, check_masked_gemm)
masked_gemm_into = define(
    f"_masked_gemm_into({_INTO}, Tensor masked_m, SymInt expected_m, *, {_KEYWORDS}) -> ()",
    Kind.COMPOSITE,
    check_masked_gemm_into,
    fake_nothing,
    in_place.masked_gemm_into,
    expect.counts_in_capacity,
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


def check_padded_gemm_into(
    a: Tensor,
    w: Tensor,
    layout: Tensor,
    alignment: int | None,
    zero_padding: bool,
    expected_m: int | None,
    **operands: Any,
) -> None:
    _check_destination(partial(check_product, "[M, K]", "[E, N, K]"), a=a, w=w, **operands)
    if alignment is None:
        expect.dtype("layout", layout, (torch.int32,), "convert it with .int()")
        expect.shape("layout", layout, a.shape[:1], "pass each row's expert, or -1 for padding", a=a.shape)
    else:
        expect.per_expert("layout", layout, "w", w)
        if alignment < 1:
            raise Refusal(f"alignment is {alignment}, expected a count >= 1; the usual one is 128")
    check_expected_rows(expected_m)


padded_gemm_into = define(
    f"_padded_gemm_into({_INTO}, Tensor layout, int? alignment, bool zero_padding, SymInt? expected_m, *,"
    f" {_KEYWORDS}) -> ()",
    Kind.COMPOSITE,
    check_padded_gemm_into,
    fake_nothing,
    in_place.padded_gemm_into,
    layout_in_range,
)
