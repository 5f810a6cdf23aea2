"""The ops of the backward pass, where the library has no kernel for them. None waits for the GPU."""

from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _config
from .._activation import Activation
from .choice import why_unavailable
from .reference.activation_gradient import activation_gradient
from .reference.fused_quantizers import activate

BLOCK = 128

_ops = torch.ops.fp8blk


def block_count(rows: int, offsets: Tensor | None) -> int:
    if offsets is not None:
        return rows // BLOCK + offsets.shape[0]
    count: int = torch.sym_max((rows + BLOCK - 1) // BLOCK, 2)  # torch.compile would treat a size of 1 apart
    return count


def gradient_shape(a: Tensor, b: Tensor, offsets: Tensor | None) -> tuple[int, ...]:
    return (*(() if offsets is None else offsets.shape), a.shape[1], b.shape[1])


def _blocks(count: int, offsets: Tensor, spaced: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Each block's expert, first row and end row. Those between experts end before they start."""
    ends = offsets.long()
    starts = F.pad(ends, (1, 0))[:-1]
    firsts = starts // BLOCK + torch.arange(len(ends), device=ends.device) * spaced
    blocks = torch.arange(count, device=ends.device)
    experts = torch.searchsorted(firsts, blocks, right=True) - 1
    return experts, starts[experts] + (blocks - firsts[experts]) * BLOCK, ends[experts]


def _quantize_columns(x: Tensor, offsets: Tensor | None, wanted: bool, scale_format: str) -> Any:
    count = block_count(len(x), offsets) if wanted else 0
    if offsets is None or len(offsets) == 0:
        rows = torch.arange(count * BLOCK, device=x.device).view(count, BLOCK)
    else:
        _, starts, ends = _blocks(count, offsets, spaced=True)
        rows = starts[:, None] + torch.arange(BLOCK, device=x.device)
        rows = torch.where(rows < ends[:, None], rows, len(x))
    blocks = F.pad(x, (0, 0, 0, 1))[rows.clamp(0, len(x))].mT
    codes, scales = _ops.quantize.default(blocks, BLOCK, scale_format=scale_format, scale_layout="row")
    return codes, scales.squeeze(2)


@torch.no_grad()
def quantize_both(
    x: Tensor,
    index: Tensor | None,
    offsets: Tensor | None,
    by_rows: bool,
    by_columns: bool,
    scale_format: str,
) -> tuple[Tensor, ...]:
    x = x if index is None else x[index]
    return (
        *_ops.quantize.default(x if by_rows else x[:0], BLOCK, scale_format=scale_format),
        *_quantize_columns(x, offsets, by_columns, scale_format),
    )


def _transposed(matrices: Tensor) -> Tensor:
    return matrices.new_empty(matrices.mT.shape).copy_(matrices.mT)


@torch.no_grad()
def transpose_codes(q: Tensor) -> Tensor:
    return _transposed(q)


@torch.no_grad()
def quantize_weight_both(w: Tensor, plain: bool, scale_format: str) -> tuple[Tensor, ...]:
    quantized = _ops.quantize_weight.default(w, scale_format=scale_format)
    kept = quantized if plain else (part.new_empty(part[..., :0, :].shape) for part in quantized)
    return *kept, *map(_transposed, quantized)


def _reference_weight_gradient(
    out: Tensor, a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, offsets: Tensor, spaced: bool
) -> None:
    experts, starts, ends = _blocks(len(a), offsets, spaced)
    total = torch.zeros_like(out, dtype=torch.float32)
    for block in range(len(a)):
        # 128 products of codes sum exactly in float64, so the order that BLAS picks does not matter.
        partial = (a[block].double() @ b[block].double().T).float()
        partial.mul_(torch.outer(a_scales[block], b_scales[block])).masked_fill_(
            starts[block] >= ends[block], 0
        )
        total.index_add_(0, experts[block : block + 1], partial[None])
    out.copy_(total)


@torch.no_grad()
def weight_gradient(
    a: Tensor, b: Tensor, offsets: Tensor | None, out_dtype: torch.dtype, options: int, **rest: Any
) -> Tensor:
    out = a.new_empty(gradient_shape(a, b, offsets), dtype=out_dtype)
    if out.numel() == 0 or len(a) == 0:
        return out.zero_()
    stack = out.view(-1, *out.shape[-2:])
    if offsets is None:
        offsets = a.new_full((1,), len(a) * BLOCK, dtype=torch.int32)
    backend = _config.options_of(options).backend
    suits_triton = backend == "triton" or (a.is_cuda and backend != "reference")
    if suits_triton and not why_unavailable("triton", a.device):
        kernel = import_module(f"{__package__}.triton.weight_gradient").weight_gradient
    else:
        kernel = _reference_weight_gradient
    with torch.cuda.device(a.device.index if a.is_cuda else -1):
        kernel(stack, a=a, b=b, offsets=offsets, **rest)
    return out


@torch.no_grad()
def add_weight_gradient(out: Tensor, **operands: Any) -> None:
    out += weight_gradient(out_dtype=out.dtype, **operands)


@torch.no_grad()
def swiglu_gradient(
    h: Tensor,
    grad: Tensor,
    factors: Tensor,
    offsets: Tensor,
    limit: float | None,
    alpha: float,
    beta: float,
    by_columns: bool,
    scale_format: str,
) -> tuple[Tensor, ...]:
    activation = Activation("silu", limit, alpha, beta)
    a = activate(h, activation)
    h_grad = activation_gradient(h, grad * factors[:, None], activation)
    dots = (grad * a).unflatten(1, (a.shape[1] // BLOCK, BLOCK)).sum(2)
    return (
        *quantize_both(h_grad.bfloat16(), None, offsets, True, by_columns, scale_format),
        *_quantize_columns((a * factors[:, None]).bfloat16(), offsets, by_columns, scale_format),
        _transposed(dots),
    )


@torch.no_grad()
def sum_slots(rows: Tensor, places: Tensor) -> Tensor:
    total = rows.new_zeros((len(places), rows.shape[1]), dtype=torch.float32)
    for slot in places.unbind(1):
        missing = (slot < 0) | (slot >= len(rows))
        total += rows[slot.masked_fill(missing, 0)].masked_fill_(missing[:, None], 0)
    return total.to(rows.dtype)
