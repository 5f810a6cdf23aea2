"""DeepGEMM's products. An operand is a pair (codes, scales), and the result goes into `d`.

`compiled_dims` and `disable_ue8m0_cast` change nothing: no kernel is compiled, and no scale is rounded.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _config, _scales
from ..._ops.expectations import FLOAT_DTYPES
from ..._ops.into import bmm_into, gemm_into, masked_gemm_into, padded_gemm_into
from ..._ops.training import add_weight_gradient
from ._settings import options_word, settings

Operand = Sequence[Tensor]
Recipe = Sequence[int] | None


# The orders of dimensions that turn an einsum's a, b and d into bmm's [T, G, K], [G, N, K] and [T, G, N].
_EINSUMS = {
    "bhr,hdr->bhd": None,
    "bhd,hdr->bhr": ((0, 1, 2), (0, 2, 1), (0, 1, 2)),
    "bhd,bhr->hdr": ((2, 1, 0), (1, 2, 0), (1, 0, 2)),
}


def pair_of(function: str, name: str, operand: Operand) -> Operand:
    if not isinstance(operand, (tuple, list)) or len(operand) != 2:
        raise TypeError(f"deep_gemm.{function}: {name} is not a pair, expected (codes, scales)")
    return operand


def in_deep_gemms_words(function: str, error: RuntimeError, key: str) -> RuntimeError:
    """A private op's refusal under the function's name. Any other error stays as it is."""
    private_name, _, words = str(error).partition(": ")
    if not private_name.startswith("fp8blk._"):
        return error
    return RuntimeError(f"deep_gemm.{function}: {words} (here {key})")


def _transposed(function: str, name: str, operand: Operand) -> Operand:
    return [part.mT for part in pair_of(function, name, operand)]


def _blocks(function: str, recipe: Recipe, recipe_a: Recipe, recipe_b: Recipe) -> tuple[int, int, int, int]:
    """The rows and columns that share a scale in a, and in b."""
    if recipe is not None and recipe_a is None and recipe_b is None and len(recipe) == 3:
        sides = recipe[0], recipe[2], recipe[1], recipe[2]
    elif (
        recipe is None
        and recipe_a is not None
        and recipe_b is not None
        and len(recipe_a) == len(recipe_b) == 2
    ):
        sides = recipe_a[0], recipe_a[1], recipe_b[0], recipe_b[1]
    else:
        sides = 0, 0, 0, 0
    if min(sides) < 1:
        raise ValueError(
            f"deep_gemm.{function}: recipe is {recipe}, recipe_a is {recipe_a} and recipe_b is {recipe_b}, "
            "expected positive sizes: recipe=(gran_m, gran_n, gran_k), or both others as (gran_mn, gran_k)"
        )
    return sides


def _respaced(
    function: str, codes: Tensor, scales: Tensor, block: tuple[int, int], group: int, row_dim: int
) -> Tensor:
    """The same scales in float32, with one for each row and each `group` values of K."""
    shape, scales = codes.movedim(row_dim, -2).shape, scales.movedim(row_dim, -2)
    packed = scales.dtype == torch.int32
    if scales.shape != (expected := _scales.weight_shape(shape, block, packed)):
        raise RuntimeError(
            f"deep_gemm.{function}: scales have shape {tuple(scales.shape)}, expected {expected} for codes "
            f"{tuple(shape)} in blocks of {block}; pass the recipe that they were made with"
        )
    scales = _scales.to_float(scales, _scales.block_count(shape[-1], block[1]))
    scales = scales.repeat_interleave(1 if packed else block[0], dim=-2)[..., : shape[-2], :]
    scales = scales.repeat_interleave(block[1] // group, dim=-1)[..., : _scales.block_count(shape[-1], group)]
    return scales.movedim(-2, row_dim)


def _multiply(
    function: str,
    op: Callable[..., None],
    a: Operand,
    b: Operand,
    d: Tensor,
    recipes: tuple[Recipe, Recipe, Recipe],
    *routing: Any,
) -> None:
    (codes, scales), (w, w_scales) = pair_of(function, "a", a), pair_of(function, "b", b)
    keywords: dict[str, Any] = {}
    if recipes != (None, None, None):
        a_rows, a_columns, b_rows, b_columns = _blocks(function, *recipes)
        group = math.gcd(a_columns, b_columns)
        if (a_rows, a_columns) != (1, group):
            row_dim = 0 if op is bmm_into else -2
            scales = _respaced(function, codes, scales, (a_rows, a_columns), group, row_dim)
        if b_columns != group:
            w_scales, b_rows = _respaced(function, w, w_scales, (b_rows, b_columns), group, -2), 1
        if (b_rows, group) != (128, 128):
            keywords["block_size"] = b_rows, group
    elif w_scales.dtype is torch.int32:  # packed scales have a row for each row of codes
        keywords["block_size"] = 1, 128
    if (word := options_word()) != _config.AMBIENT:
        keywords["options"] = word
    try:
        op(d, codes, scales, w, w_scales, *routing, **keywords)
    except RuntimeError as error:
        key = "a and b are (a, a_scales) and (w, w_scales), d is out, and recipe gives block_size"
        raise in_deep_gemms_words(function, error, key) from None


def require_addend(function: str, c: Tensor, d: Tensor) -> None:
    if (
        c.shape != d.shape
        or c.device != d.device
        or c.dtype not in FLOAT_DTYPES
        or d.dtype not in FLOAT_DTYPES
    ):
        raise RuntimeError(
            f"deep_gemm.{function}: c is {c.dtype} {tuple(c.shape)} on {c.device} and d is {d.dtype} "
            f"{tuple(d.shape)} on {d.device}, expected bf16, fp16 or fp32 tensors of one shape on one device"
        )


def _is_weight_gradient(a: Operand, b: Operand, d: Tensor, recipes: tuple[Recipe, Recipe, Recipe]) -> bool:
    """Whether this is a good call for the kernel that adds into `d` itself."""
    if (tuple(recipes[0] or ()), *recipes[1:]) != ((1, 1, 128), None, None) or d.dim() != 2:
        return False
    groups = a[0].shape[-1] // 128
    return d.dtype == torch.float32 and all(
        (codes.shape, codes.dtype, codes.device) == ((rows, 128 * groups), torch.float8_e4m3fn, d.device)
        and (scales.shape, scales.dtype, scales.device) == ((rows, groups), torch.float32, d.device)
        for (codes, scales), rows in zip((a, b), d.shape, strict=True)
    )


def _in_blocks(operand: Operand) -> Operand:
    codes, scales = operand
    return codes.unflatten(1, (scales.shape[1], 128)).transpose(0, 1), scales.T


def _accumulate(
    function: str,
    op: Callable[..., None],
    a: Operand,
    b: Operand,
    d: Tensor,
    c: Tensor | None,
    recipes: tuple[Recipe, Recipe, Recipe],
    alpha: float | None = None,
) -> None:
    if c is None and alpha is None:
        return _multiply(function, op, a, b, d, recipes)
    require_addend(function, d if c is None else c, d)
    if (
        c is d
        and alpha is None
        and op is gemm_into
        and _is_weight_gradient(pair_of(function, "a", a), pair_of(function, "b", b), d, recipes)
    ):
        return add_weight_gradient(d, *_in_blocks(a), *_in_blocks(b), None, options=options_word())
    sums = d.new_empty(d.shape, dtype=torch.float32)
    _multiply(function, op, a, b, sums, recipes)
    with torch.no_grad():
        if alpha is not None:
            sums *= alpha
        if c is None:
            d.copy_(sums)
        elif torch.compiler.is_compiling():  # which cannot trace `out=` with every stride
            d.copy_(sums + c)
        else:
            torch.add(sums, c, out=d)


def fp8_gemm_nt(
    a: Operand,
    b: Operand,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "",
    disable_ue8m0_cast: bool = False,
    alpha: float | None = None,
) -> None:
    """`d = alpha * a @ b.T + c`, summed in fp32 and rounded once.

    Args:
        a: codes `[M, K]` and their scales.
        b: codes `[N, K]` and their scales.
        d: `[M, N]`, bf16, fp16 or fp32.
        c: `[M, N]`. It may be `d`.
        recipe: the rows of a, the rows of b and the values of K that share a scale. The default is
            (1, 128, 128), or (1, 1, 128) if b's scales are packed.
        recipe_a, recipe_b: in place of `recipe`, each operand's (rows, values of K).
    """
    _accumulate("fp8_gemm_nt", gemm_into, a, b, d, c, (recipe, recipe_a, recipe_b), alpha)


def fp8_gemm_nn(
    a: Operand,
    b: Operand,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "",
    disable_ue8m0_cast: bool = False,
    alpha: float | None = None,
) -> None:
    """`fp8_gemm_nt` with b `[K, N]`."""
    b = _transposed("fp8_gemm_nn", "b", b)
    _accumulate("fp8_gemm_nn", gemm_into, a, b, d, c, (recipe, recipe_a, recipe_b), alpha)


def fp8_gemm_tn(
    a: Operand,
    b: Operand,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "",
    disable_ue8m0_cast: bool = False,
    alpha: float | None = None,
) -> None:
    """`fp8_gemm_nt` with a `[K, M]` and b `[K, N]`."""
    a, b = _transposed("fp8_gemm_tn", "a", a), _transposed("fp8_gemm_tn", "b", b)
    _accumulate("fp8_gemm_tn", gemm_into, a, b, d, c, (recipe, recipe_a, recipe_b), alpha)


def fp8_gemm_tt(
    a: Operand,
    b: Operand,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "",
    disable_ue8m0_cast: bool = False,
    alpha: float | None = None,
) -> None:
    """`fp8_gemm_nt` with a `[K, M]`."""
    a = _transposed("fp8_gemm_tt", "a", a)
    _accumulate("fp8_gemm_tt", gemm_into, a, b, d, c, (recipe, recipe_a, recipe_b), alpha)


def m_grouped_fp8_gemm_nt_contiguous(
    a: Operand,
    b: Operand,
    d: Tensor,
    grouped_layout: Tensor,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
) -> None:
    """Multiply each row of a `[M, K]` by its expert's weight in b `[E, N, K]`, into d `[M, N]`.

    Args:
        grouped_layout: int32 `[M]`, each row's expert, or -1 for padding, where d becomes zero. Experts
            need no order or alignment.
        use_psum_layout: `grouped_layout` is `[E]`, each expert's end row, and the next expert starts at the
            multiple of `get_mk_alignment_for_contiguous_layout()` from there.
        ensure_zero_padding: with `use_psum_layout`, as in DeepGEMM, set the padding rows of d to zero.
        expected_m_for_psum_layout: an expert's usual number of rows, a hint for speed.
    """
    alignment = settings.alignment if use_psum_layout else None
    routing = grouped_layout, alignment, bool(ensure_zero_padding), expected_m_for_psum_layout
    recipes = recipe, recipe_a, recipe_b
    _multiply("m_grouped_fp8_gemm_nt_contiguous", padded_gemm_into, a, b, d, recipes, *routing)


def m_grouped_fp8_gemm_nn_contiguous(
    a: Operand,
    b: Operand,
    d: Tensor,
    grouped_layout: Tensor,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
) -> None:
    """`m_grouped_fp8_gemm_nt_contiguous` with b `[E, K, N]`."""
    function = "m_grouped_fp8_gemm_nn_contiguous"
    routing = grouped_layout, settings.alignment if use_psum_layout else None, bool(ensure_zero_padding), None
    b = _transposed(function, "b", b)
    _multiply(function, padded_gemm_into, a, b, d, (recipe, recipe_a, recipe_b), *routing)


def m_grouped_fp8_gemm_nt_masked(
    a: Operand,
    b: Operand,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`fp8blk.masked_gemm` into d `[E, M, N]`. The rest is as in `fp8_gemm_nt`.

    An expert's dead rows are unspecified up to the next multiple of 16, and keep their values from there.
    """
    recipes = recipe, recipe_a, recipe_b
    _multiply("m_grouped_fp8_gemm_nt_masked", masked_gemm_into, a, b, d, recipes, masked_m, expected_m)


def fp8_einsum(
    expr: str, a: Operand, b: Operand, d: Tensor, c: Tensor | None = None, recipe: Recipe = (1, 128, 128)
) -> None:
    """`d = einsum(expr, a, b) + c`, for "bhr,hdr->bhd", "bhd,hdr->bhr" or "bhd,bhr->hdr".

    Scales have their codes' order of dimensions, and `recipe`'s K is the dimension that is summed.
    """
    spelling = expr.replace(" ", "")
    if spelling not in _EINSUMS:
        raise NotImplementedError(
            f"deep_gemm.fp8_einsum: expr is {expr!r}, expected one of {', '.join(map(repr, _EINSUMS))}"
        )
    if orders := _EINSUMS[spelling]:
        a = [part.permute(orders[0]) for part in pair_of("fp8_einsum", "a", a)]
        b = [part.permute(orders[1]) for part in pair_of("fp8_einsum", "b", b)]
        d, c = d.permute(orders[2]), None if c is None else c.permute(orders[2])
    _accumulate("fp8_einsum", bmm_into, a, b, d, c, (recipe, None, None))
