"""The installed FlashInfer's sm90 GEMM. It compiles at its first use, and again for each shape."""

from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from . import composed, peers
from .interface import Arguments, Backend

_BLOCK = (128, 128)


def _gemm(a: Tensor, a_scales: Tensor, w: Tensor, w_scales: Tensor, bias: None, **_: object) -> Tensor:
    out: Tensor = import_module("flashinfer.gemm").fp8_blockscale_gemm_sm90(
        peers.dense_codes(a),
        peers.dense_codes(w),
        peers.column_scales(a_scales, a.shape[1]),
        peers.weight_scales(w_scales, w.shape, _BLOCK[0], _BLOCK[0]),
    )
    return out


def _why_not(op: str, arguments: Arguments) -> str:
    block_size, dtype = tuple(arguments["block_size"]), peers.result_dtype(arguments)
    if block_size != _BLOCK:
        return f"block_size is {block_size}, expected {_BLOCK}; use backend='auto'"
    if dtype != torch.bfloat16:
        return f"it gives only bf16, not {dtype}; use backend='auto'"
    if arguments["bias"] is not None:
        return "it has no bias, and adding one would round twice; add it yourself, or use backend='auto'"
    return peers.why_not(arguments, n_multiple=64, k_multiple=128)


BACKEND = Backend(
    {"gemm": _gemm, "bmm": partial(composed.bmm, _gemm), "linear": partial(composed.linear, _gemm)},
    partial(peers.why_unavailable, "flashinfer", "flashinfer"),
    _why_not,
)
