"""DeepGEMM's layouts of scales and of experts' rows. The products here take any strides."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from .... import _scales
from .._settings import settings
from .math import align, ceil_div

__all__ = [
    "get_col_major_tma_aligned_tensor",
    "get_k_alignment_for_contiguous_layout",
    "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_mn_major_tma_aligned_tensor",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "set_mk_alignment_for_contiguous_layout",
]

_TMA_ALIGNMENT_BYTES = 16
_EXPONENT_BITS = 0x7F800000


def get_tma_aligned_size(mn: int, element_size: int) -> int:
    """`mn` elements, rounded up to 16 bytes."""
    if element_size not in (1, 2, 4, 8, 16):
        raise ValueError(
            f"deep_gemm.get_tma_aligned_size: element_size is {element_size}, expected a divisor of 16; "
            "pass tensor.element_size()"
        )
    return align(mn, _TMA_ALIGNMENT_BYTES // element_size)


def get_mk_alignment_for_contiguous_layout() -> int:
    """The multiple of rows at which each expert starts. Only `use_psum_layout` depends on it."""
    return settings.alignment


def set_mk_alignment_for_contiguous_layout(new_value: int) -> None:
    """Set that multiple. Any positive one will do."""
    if operator.index(new_value) < 1:
        raise ValueError(
            f"deep_gemm.set_mk_alignment_for_contiguous_layout: new_value is {new_value}, "
            "expected a count >= 1"
        )
    settings.alignment = int(new_value)


def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    """128, as DeepGEMM gives on sm90."""
    return 128


get_m_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout
get_k_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout


def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """Scales in the "tma" layout: `sf` itself if it has those strides, and otherwise a copy."""
    if sf.dim() in (2, 3):
        column = align(sf.shape[-2], 4)
        if sf.stride() == (column * sf.shape[-1], 1, column)[-sf.dim() :]:
            return sf
    copy: Tensor = torch.ops.fp8blk.tma_layout(sf)
    return copy


def get_col_major_tma_aligned_tensor(x: Tensor) -> Tensor:
    """The older name of `get_mn_major_tma_aligned_tensor`."""
    return get_mn_major_tma_aligned_tensor(x)


def get_mn_major_tma_aligned_packed_ue8m0_tensor(sf: Tensor) -> Tensor:
    """The exponent bytes of float32 powers of two, four to an int32, in the "tma" layout.

    As in DeepGEMM, the host reads nothing on the GPU and padding rows may hold anything: there a scale that
    is no power of two loses its mantissa. On the CPU it is an error.
    """
    if sf.dtype != torch.float32:
        raise TypeError(
            f"deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor: sf has dtype {sf.dtype}, "
            "expected torch.float32; convert it with .float()"
        )
    if sf.is_cpu:
        packed = torch.ops.fp8blk.pack_ue8m0(sf.masked_fill(sf == 0, _scales.SMALLEST_SCALE))
    else:
        packed = _scales.pack((sf.view(torch.int32) & _EXPONENT_BITS).view(torch.float32))
    return get_mn_major_tma_aligned_tensor(packed)


def get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(
    sf: Tensor,
    grouped_layout: Tensor,
    ks: Sequence[int] | None,
    gran_k: int,
    k_alignment: int | None = None,
    use_psum_layout: bool = False,
) -> Tensor:
    """Scales `[groups, MN]`, packed along the groups with each expert in words of its own.

    Without `ks`, or with `use_psum_layout`, it reads `grouped_layout` and so waits for the GPU.
    """
    counts = grouped_layout.tolist() if use_psum_layout or not ks else ks
    if use_psum_layout:
        starts = [align(end, k_alignment or settings.alignment) for end in (0, *counts[:-1])]
        counts = [end - start for start, end in zip(starts, counts, strict=True)]
    pieces = sf.split([ceil_div(count, gran_k) for count in counts])
    return torch.cat([get_mn_major_tma_aligned_packed_ue8m0_tensor(piece.T).T for piece in pieces])


def transform_sf_into_required_layout(
    sf: Tensor,
    mn: int,
    k: int,
    recipe: Sequence[int],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
) -> Tensor:
    """Scales as the products read them fastest, which is what DeepGEMM gives on sm90. No value changes."""
    name = "deep_gemm.transform_sf_into_required_layout"
    if len(recipe) != (2 if is_sfa is None else 3):
        raise ValueError(
            f"{name}: recipe is {tuple(recipe)} and is_sfa is {is_sfa}, expected (gran_m, gran_n, gran_k) "
            "with is_sfa, or (gran_mn, gran_k) without it"
        )
    rows, columns = recipe[0 if is_sfa else -2], recipe[-1]
    stack = () if num_groups is None else (num_groups,)
    packed = sf.dtype == torch.int32
    expected = _scales.weight_shape((*stack, mn, k), (rows, columns), packed)
    if sf.shape != expected:
        raise ValueError(
            f"{name}: sf has shape {tuple(sf.shape)}, expected {expected} for mn {mn}, k {k}, "
            f"recipe {tuple(recipe)} and num_groups {num_groups}"
        )
    return get_mn_major_tma_aligned_tensor(sf) if rows == 1 or packed else sf
