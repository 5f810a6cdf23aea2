"""The installed DeepGEMM, which compiles a kernel for each shape at its first use."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import composed, peers
from .interface import Arguments, Backend

_BLOCK = (128, 128)
_TILE_ROWS = 128
_LEAST_FP32_ROWS = 64  # with 32 or fewer, the kernel that adds to fp32 does not compile


def _activations(a: Tensor, a_scales: Tensor, spare_rows: int = 0) -> tuple[Tensor, Tensor]:
    a_scales = peers.column_scales(a_scales, a.shape[-1])
    if spare_rows <= 0:
        return peers.dense_codes(a), a_scales
    padding = (0, 0, 0, spare_rows)
    return _activations(F.pad(a.view(torch.uint8), padding).view(a.dtype), F.pad(a_scales, padding))


def _weight(w: Tensor, w_scales: Tensor) -> tuple[Tensor, Tensor]:
    return peers.dense_codes(w), peers.weight_scales(w_scales, w.shape, _BLOCK[0], _BLOCK[0])


def _gemm(
    a: Tensor,
    a_scales: Tensor,
    w: Tensor,
    w_scales: Tensor,
    bias: Tensor | None,
    block_size: Sequence[int],
    out_dtype: torch.dtype,
    **_: object,
) -> Tensor:
    multiply = partial(import_module("deep_gemm").fp8_gemm_nt, compiled_dims="nk")
    if bias is None and out_dtype == torch.bfloat16 and tuple(block_size) == _BLOCK:
        out = a.new_empty((len(a), len(w)), dtype=out_dtype)
        multiply(_activations(a, a_scales), _weight(w, w_scales), out)
        return out
    # Its other kernel has a scale for each weight row and adds to fp32, so the result is still rounded once.
    tokens = _activations(a, a_scales, _LEAST_FP32_ROWS - len(a))
    weight = _activations(w, peers.weight_scales(w_scales, w.shape, block_size[0], 1))
    sums = a.new_empty((len(tokens[0]), len(w)), dtype=torch.float32)
    sums = sums.zero_() if bias is None else sums.copy_(bias)
    multiply(tokens, weight, sums, c=sums, recipe=(1, 1, peers.GROUP))
    return sums[: len(a)].to(out_dtype)


def _grouped_gemm(
    a: Tensor, a_scales: Tensor, w: Tensor, w_scales: Tensor, offsets: Tensor, **_: object
) -> Tensor:
    """DeepGEMM wants each expert to start at a multiple of its alignment, so rows move there and back."""
    deep_gemm = import_module("deep_gemm")
    alignment, m, experts = deep_gemm.get_mk_alignment_for_contiguous_layout(), len(a), len(w)
    starts = F.pad(offsets.long().clamp(0, m).cummax(0).values, (1, 0))
    padded_starts = F.pad(((starts.diff() + alignment - 1) // alignment * alignment).cumsum(0), (1, 0))
    shifts = padded_starts - starts

    padded_m = (m // alignment + min(experts, m)) * alignment
    padded_rows, rows = torch.arange(padded_m, device=a.device), torch.arange(m, device=a.device)
    ids = torch.searchsorted(padded_starts[1:], padded_rows, right=True).clamp_(max=experts - 1)
    sources = padded_rows - shifts[ids]
    layout = ids.masked_fill(sources >= starts[ids + 1], -1).int()
    a, a_scales = (composed.take_rows(part, sources.clamp(max=m - 1)) for part in (a, a_scales))

    out = a.new_empty((padded_m, w.shape[1]), dtype=torch.bfloat16)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(_activations(a, a_scales), _weight(w, w_scales), out, layout)
    places = rows + shifts[torch.searchsorted(starts[1:], rows, right=True)]
    return out[places.clamp_(max=padded_m - 1)]


def _masked_gemm(
    a: Tensor,
    a_scales: Tensor,
    w: Tensor,
    w_scales: Tensor,
    masked_m: Tensor,
    expected_m: int | None,
    **_: object,
) -> Tensor:
    capacity = a.shape[1]
    # It stores whole tiles, and one that passed the capacity would overwrite the next expert's rows.
    tokens = _activations(a, a_scales, -capacity % _TILE_ROWS)
    out = a.new_empty((*tokens[0].shape[:2], w.shape[1]), dtype=torch.bfloat16)
    counts, hint = masked_m.clamp(0, capacity).contiguous(), min(expected_m or capacity, capacity)
    import_module("deep_gemm").fp8_m_grouped_gemm_nt_masked(tokens, _weight(w, w_scales), out, counts, hint)
    return out[:, :capacity].contiguous()


def _moe(**arguments: Any) -> Tensor:
    return composed.moe(_grouped_gemm, torch.ops.fp8blk.quantize, **arguments)


def _why_not(op: str, arguments: Arguments) -> str:
    if op in ("grouped_gemm", "masked_gemm", "moe"):
        block_size, dtype = tuple(arguments["block_size"]), peers.result_dtype(arguments)
        if block_size != _BLOCK or dtype != torch.bfloat16:
            return (
                f"its expert products have only block_size {_BLOCK} and bf16 results, not {block_size} and "
                f"{dtype}; use backend='auto'"
            )
    return peers.why_not(arguments, n_multiple=8, k_multiple=16)


BACKEND = Backend(
    {
        "gemm": _gemm,
        "bmm": partial(composed.bmm, _gemm),
        "linear": partial(composed.linear, _gemm),
        "grouped_gemm": _grouped_gemm,
        "masked_gemm": _masked_gemm,
        "moe": _moe,
    },
    partial(peers.why_unavailable, "deep_gemm", "deep-gemm"),
    _why_not,
)
