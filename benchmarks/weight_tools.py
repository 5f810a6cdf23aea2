"""The weight tools as entrants of the memory suite. Their results are checked on the first rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fp8blk
from fp8blk._command.bench.contest import Entrant
from fp8blk._command.bench.operands import BLOCK, OWN_CODES, Weight, ceil_div, relative_error

Tool = Callable[[Weight], Entrant]

_MXFP8 = (1, 32)


def _entrant(call: Callable[[], Any], error: Callable[[Any], float], tolerance: float = 0) -> Entrant:
    return Entrant("MB", "ours", lambda _: call(), error, tolerance)


def _first_rows(q: Tensor, scales: Tensor, block_size: tuple[int, int] = (BLOCK, BLOCK)) -> Tensor:
    q, bn = q[:BLOCK], block_size[0]
    rows = len(q) if scales.dtype == torch.int32 else 1 if bn == -1 else ceil_div(len(q), bn)
    return fp8blk.dequantize_weight(q, scales[:rows], block_size, dtype=torch.float32)


def _requantize(to: tuple[int, int], scale_format: str, w: Weight) -> Entrant:
    return _entrant(
        lambda: fp8blk.requantize_weight(w.codes, w.scales, (BLOCK, BLOCK), to=to, scale_format=scale_format),
        lambda out: relative_error(_first_rows(w.codes, w.scales), _first_rows(*out, to)),
        OWN_CODES,
    )


def _requantize_ue8m0(w: Weight) -> Entrant:
    return _entrant(
        lambda: fp8blk.requantize_weight_ue8m0(w.codes, w.scales),
        lambda out: relative_error(_first_rows(w.codes, w.scales), _first_rows(*out)),
        OWN_CODES,
    )


def _shard(w: Weight) -> Entrant:
    return _entrant(
        lambda: fp8blk.shard_weight(w.codes, w.scales, dim=1, rank=1, world_size=2),
        lambda out: relative_error(_first_rows(w.codes, w.scales).chunk(2, 1)[1], _first_rows(*out)),
    )


def _to_fnuz(w: Weight) -> Entrant:
    def error(out: tuple[Tensor, Tensor]) -> float:
        values = Weight(out[0][:BLOCK], out[1][:1]).dequantized()
        return relative_error(_first_rows(w.codes, w.scales), values)

    return _entrant(lambda: fp8blk.to_fnuz(w.codes, w.scales), error)


def _exponent_bytes(w: Weight) -> Tensor:
    n, k = w.codes.shape
    return torch.randint(120, 130, (n, ceil_div(k, 32)), dtype=torch.uint8, device=w.codes.device)


def _dequantize_mxfp4(w: Weight) -> Entrant:
    scales = _exponent_bytes(w)
    blocks = scales.new_full((*scales.shape, 16), 0x22)  # two ones
    expected = (2.0 ** (scales[:BLOCK].cpu().int() - 127)).repeat_interleave(32, dim=1)
    return _entrant(
        lambda: fp8blk.dequantize_mxfp4(blocks, scales),
        lambda out: relative_error(expected, out[:BLOCK].cpu()),
    )


def _convert_scales(convert: Callable[..., Tensor], w: Weight) -> Entrant:
    scales = _exponent_bytes(w)
    return _entrant(
        lambda: convert(w.codes, scales, _MXFP8),
        lambda out: relative_error(_first_rows(w.codes, scales, _MXFP8), _first_rows(w.codes, out, _MXFP8)),
    )


def _swizzle(w: Weight) -> Entrant:
    scales = _exponent_bytes(w)
    return _entrant(
        lambda: fp8blk.swizzle_scales(scales),
        lambda out: relative_error(scales.float(), fp8blk.unswizzle_scales(out, *scales.shape)),
    )


def _unswizzle(w: Weight) -> Entrant:
    scales = _exponent_bytes(w)
    swizzled = fp8blk.swizzle_scales(scales)
    return _entrant(
        lambda: fp8blk.unswizzle_scales(swizzled, *scales.shape), partial(relative_error, scales.float())
    )


TOOLS: dict[str, Tool] = {
    "requantize_weight_ue8m0": _requantize_ue8m0,
    "requantize_weight to MXFP8": partial(_requantize, _MXFP8, "ue8m0"),
    "requantize_weight to per-tensor": partial(_requantize, (-1, -1), "fp32"),
    "shard_weight": _shard,
    "to_fnuz": _to_fnuz,
    "dequantize_mxfp4": _dequantize_mxfp4,
    "pack_weight_scales": partial(_convert_scales, fp8blk.pack_weight_scales),
    "unpack_weight_scales": partial(_convert_scales, fp8blk.unpack_weight_scales),
    "swizzle_scales": _swizzle,
    "unswizzle_scales": _unswizzle,
}
