"""DeepGEMM's K-grouped products: the experts' weight gradients, each a sum over its own tokens.

The counts are read on the GPU, so `ks` is only checked.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._ops.training import add_weight_gradient, transpose_codes, weight_gradient
from ._products import Operand, in_deep_gemms_words, pair_of, require_addend
from ._settings import options_word, settings

_BLOCK = 128


def _require(function: str, holds: bool, complaint: str) -> None:
    if not holds:
        raise ValueError(f"deep_gemm.{function}: {complaint}")


def _check(
    function: str, d: Tensor, ks: Sequence[int] | None, layout: Tensor, tokens: int, recipe: Sequence[int]
) -> None:
    _require(function, tuple(recipe) == (1, 1, _BLOCK), f"recipe is {tuple(recipe)}, expected (1, 1, 128)")
    _require(
        function,
        d.dim() == 3 and layout.shape == d.shape[:1] and layout.dtype == torch.int32,
        f"d has shape {tuple(d.shape)} and grouped_layout is {layout.dtype} {tuple(layout.shape)}, "
        "expected [E, M, N] and int32 [E]",
    )
    counts = layout.tolist() if not ks and layout.is_cpu else ks
    _require(
        function,
        not counts
        or (
            len(counts) == len(d)
            and sum(counts) <= tokens
            and all(k >= 0 and k % _BLOCK == 0 for k in counts)
        ),
        f"ks is {counts}, expected {len(d)} multiples of 128 whose sum is at most {tokens}; pad with zeros",
    )


def _multiply(function: str, a: Operand, b: Operand, d: Tensor, c: Tensor | None, ends: Tensor) -> None:
    """An operand is codes `[blocks, C, 128]` and scales `[blocks, C]`."""
    operands, keywords = (*a, *b, ends), {"spaced": False, "options": options_word()}
    expected = (len(ends), a[0].shape[1], b[0].shape[1])
    _require(function, d.shape == expected, f"d has shape {tuple(d.shape)}, expected {expected}")
    try:
        if c is None:
            d.copy_(weight_gradient(*operands, **keywords, out_dtype=d.dtype))
            return
        require_addend(function, c, d)
        sums = d if c is d and d.dtype == torch.float32 else c.to(torch.float32, copy=True)
        add_weight_gradient(sums, *operands, **keywords)
        if sums is not d:
            d.copy_(sums)
    except RuntimeError as error:
        raise in_deep_gemms_words(function, error, "the operands are in blocks of 128 tokens") from None


def _from_matrices(function: str, name: str, operand: Operand, ends: Tensor) -> Operand:
    """Gathers the experts' matrices `[C, k_e]`, which lie one after another, into blocks."""
    codes, scales = pair_of(function, name, operand)
    _require(
        function,
        scales.dim() == 2 and codes.dtype == torch.float8_e4m3fn and codes.numel() == _BLOCK * scales.numel(),
        f"{name} has {codes.numel()} codes of {codes.dtype} and scales {tuple(scales.shape)}, "
        "expected float8_e4m3fn and scales [columns, sum(ks) / 128]",
    )
    columns, blocks = scales.shape
    bounds = F.pad(ends // _BLOCK, (1, 0)).long()
    block = torch.arange(blocks, device=codes.device)
    expert = torch.searchsorted(bounds[1:], block, right=True)
    first, last = bounds[expert], bounds[(expert + 1).clamp(max=len(ends))]
    rows = torch.arange(columns, device=codes.device)
    places = (first * (columns - 1) + block)[:, None] + (last - first)[:, None] * rows
    pieces = codes.reshape(-1, _BLOCK).view(torch.uint8)
    gathered = pieces.index_select(0, places.flatten().clamp(0, max(len(pieces) - 1, 0)))
    return gathered.view(codes.dtype).view(blocks, columns, _BLOCK), scales.T


@torch.no_grad()
def k_grouped_fp8_gemm_nt_contiguous(
    a: Operand,
    b: Operand,
    d: Tensor,
    ks: Sequence[int] | None,
    grouped_layout: Tensor,
    c: Tensor | None = None,
    recipe: Sequence[int] = (1, 1, 128),
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
) -> None:
    """`d[e] = a_e @ b_e.T + c[e]`, for matrices a_e `[M, ks[e]]` and b_e `[N, ks[e]]`.

    Args:
        a: the codes of each a_e in turn, flat, and fp32 scales `[M, sum(ks) / 128]`.
        b: the same for the b_e.
        d: `[E, M, N]`.
        ks: each expert's count of tokens, a multiple of 128.
        grouped_layout: the same counts, in int32 on d's device.
        c: `[E, M, N]`. It may be `d`.
    """
    function = "k_grouped_fp8_gemm_nt_contiguous"
    _require(function, not use_psum_layout, "use_psum_layout is only for k_grouped_fp8_gemm_tn_contiguous")
    _check(function, d, ks, grouped_layout, _BLOCK * pair_of(function, "a", a)[1].shape[-1], recipe)
    ends = grouped_layout.cumsum(0, dtype=torch.int32)
    _multiply(
        function, _from_matrices(function, "a", a, ends), _from_matrices(function, "b", b, ends), d, c, ends
    )


def _from_rows(function: str, name: str, operand: Operand, padding: Tensor | None) -> Operand:
    codes, scales = pair_of(function, name, operand)
    _require(
        function,
        codes.dim() == 2 and len(codes) % _BLOCK == 0 and codes.dtype == torch.float8_e4m3fn,
        f"{name} is {codes.dtype} {tuple(codes.shape)}, expected float8_e4m3fn [sum(ks), columns]",
    )
    if padding is not None:
        codes = codes.view(torch.uint8).masked_fill(padding[:, None], 0).view(codes.dtype)
    return transpose_codes(codes.unflatten(0, (len(codes) // _BLOCK, _BLOCK))), scales


@torch.no_grad()
def k_grouped_fp8_gemm_tn_contiguous(
    a: Operand,
    b: Operand,
    d: Tensor,
    ks: Sequence[int] | None,
    grouped_layout: Tensor,
    c: Tensor | None = None,
    recipe: Sequence[int] = (1, 1, 128),
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
) -> None:
    """`k_grouped_fp8_gemm_nt_contiguous` with a `[sum(ks), M]` and b `[sum(ks), N]`.

    The operands are as `per_channel_cast_to_fp8` gives them.
    With `use_psum_layout`, `grouped_layout` is each expert's end row, and the next expert starts at the
    multiple of 128 from there. The rows between do not count.
    """
    function = "k_grouped_fp8_gemm_tn_contiguous"
    tokens, padding = len(pair_of(function, "a", a)[0]), None
    if use_psum_layout:
        _require(
            function, settings.alignment == _BLOCK, f"the alignment is {settings.alignment}, expected 128"
        )
        ends = (grouped_layout + _BLOCK - 1) // _BLOCK * _BLOCK
        _check(function, d, ks, ends.diff(prepend=ends.new_zeros(1)), tokens, recipe)
        rows = torch.arange(tokens, device=ends.device)
        padding = rows >= F.pad(grouped_layout, (0, 1))[torch.searchsorted(ends, rows, right=True)]
    else:
        _check(function, d, ks, grouped_layout, tokens, recipe)
        ends = grouped_layout.cumsum(0, dtype=torch.int32)
    _multiply(
        function, _from_rows(function, "a", a, padding), _from_rows(function, "b", b, padding), d, c, ends
    )
