"""What the installed peers share: finding them, their limits, and their layouts."""

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from .. import _scales
from .gpu import architecture
from .interface import Arguments

GROUP = 128


def why_unavailable(module: str, extra: str, device: torch.device) -> str:
    if architecture(device) != "sm90":
        return f"fp8blk drives it only on an sm90 GPU, not on {architecture(device)}; use backend='auto'"
    if find_spec(module) is None:
        return f"it is not installed; pip install 'fp8blk[{extra}]'"
    try:
        import_module(module)
    except Exception as error:  # as a build for another torch does, in many ways
        return f"importing {module} raised {error!r}; install a build that suits this torch and CUDA"
    return ""


def why_not(arguments: Arguments, n_multiple: int, k_multiple: int) -> str:
    options, block_size = arguments["options"], tuple(arguments["block_size"])
    if options.batch_invariant or options.num_sms:
        return "it has neither batch_invariant nor num_sms; leave them out, or use backend='auto'"
    if block_size[1] != GROUP:
        return f"block_size is {block_size}, expected a bk of {GROUP}; use backend='auto'"
    for name in ("w", "w13", "w2"):
        if name in arguments:
            n, k = arguments[name].shape[-2:]
            if n % n_multiple or k % k_multiple:
                return (
                    f"{name} is {n} by {k}, expected a multiple of {n_multiple} by a multiple of "
                    f"{k_multiple}; use backend='auto'"
                )
    return ""


def result_dtype(arguments: Arguments) -> torch.dtype:
    dtype: torch.dtype = arguments["x"].dtype if "x" in arguments else arguments["out_dtype"]
    return dtype


def dense_codes(codes: Tensor) -> Tensor:
    # Not is_contiguous(), which lets a dimension of one have any stride.
    dense = torch.empty(codes.shape, device="meta").stride()
    if codes.stride() == dense and codes.data_ptr() % 16 == 0:
        return codes
    return codes.new_empty(codes.shape).copy_(codes)


def column_scales(scales: Tensor, k: int) -> Tensor:
    """float32, one for each row and group, in the "tma" layout with all of its padding allocated."""
    scales = _scales.to_float(scales, _scales.block_count(k, GROUP))
    *batch, rows, groups = scales.shape
    padded = torch.empty((*batch, groups, rows + -rows % 4), device="meta")
    size = (scales.storage_offset() + padded.numel()) * scales.element_size()
    is_laid_out = scales.stride() == padded.mT.stride() and scales.data_ptr() % 16 == 0
    if is_laid_out and size <= scales.untyped_storage().nbytes():
        return scales
    return scales.new_empty(padded.shape).mT[..., :rows, :].copy_(scales)


def weight_scales(scales: Tensor, shape: Sequence[int], bn: int, wanted_bn: int) -> Tensor:
    """Contiguous float32, one for each `wanted_bn` rows, which must not straddle blocks of `bn` rows."""
    n, k = shape[-2:]
    height = _scales.block_width(n, bn)
    if scales.dtype == torch.int32:
        scales = scales[..., ::height, :]
    scales = _scales.to_float(scales, _scales.block_count(k, GROUP))
    if bn != wanted_bn:
        scales = scales[..., torch.arange(0, n, wanted_bn, device=scales.device) // height, :]
    return scales.reshape(-1).contiguous().view(scales.shape)
