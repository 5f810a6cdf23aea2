"""Humming's MXFP4 and FP8 layers. A function does what a server does once, and returns the call to time."""

import json
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8blk._command.bench.peers import NotInstalled

from . import peer_kernels

MODES: dict[str, dict[str, Any]] = {
    "H-group": {"dtype": "float8e4m3", "group_size": 128},
    "H-token": {"dtype": "float8e4m3"},
    "H-bf16": {},
}
"""How Humming may take the activations: in FP8 with a scale for each group or for each token, or in bf16."""


class _Layer:
    """A repacked weight, with the kernel that Humming's heuristics choose for this many rows."""

    def __init__(self, codes: Tensor, exponents: Tensor, mode: str, rows: int, gemm_type: str) -> None:
        if find_spec("humming") is None:
            raise NotInstalled("needs the package humming-kernels")
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        is_fp8 = codes.dtype == torch.float8_e4m3fn  # in blocks of 128 x 128, with fp32 scales
        with codes.device:
            self.module = HummingLayer(
                shape_n=codes.shape[-2],
                shape_k=codes.shape[-1] * (1 if is_fp8 else 2),
                weight_config=MODES["H-group"] | {"group_size_n": 128}
                if is_fp8
                else {"quant_method": "mxfp4"},
                input_config=dict(MODES[mode]),
                num_experts=len(codes) if codes.dim() == 3 else None,
                torch_dtype=torch.bfloat16,
            )
        self.module.load_from_tensors(
            {"weight": codes.view(torch.int32) if is_fp8 else codes, "weight_scale": exponents}
        )
        self.module.transform()
        tuning = get_heuristics_config(self.module.humming_config, shape_m=rows, gemm_type=gemm_type)
        self.tile_rows = tuning["block_shape"][0]
        self.configs = {
            "compute_config": json.dumps({"gemm_type": gemm_type}),
            "tuning_config": json.dumps([[0, 1 << 30, tuning]]),
        }


def linear(mode: str, x: Tensor, codes: Tensor, exponents: Tensor, copies: int) -> Callable[[int], Tensor]:
    layer = _Layer(codes, exponents, mode, len(x), "dense")
    from humming.forward import humming_forward

    module = layer.module
    weights = [(module.weight.data.clone(), module.weight_scale.data.clone()) for _ in range(copies)]
    others = {"weight_scale_2": getattr(module, "weight_scale_2", None), "locks": module.locks}
    return lambda index: humming_forward(module.humming_config, x, *weights[index], **others, **layer.configs)


def _sorted_slots(ids: Tensor, experts: int, tile_rows: int) -> dict[str, Tensor]:
    """The slots in order of their experts, with each expert's padded to whole tiles."""
    slots, spare_tiles = ids.flatten().long(), 4
    counts = slots.bincount(minlength=experts)
    tiles = (counts + tile_rows - 1) // tile_rows
    rows = int(tiles.sum()) * tile_rows
    padding = tiles * tile_rows - counts
    order = slots.argsort(stable=True)
    places = torch.arange(len(slots), device=ids.device) + (padding.cumsum(0) - padding)[slots[order]]
    sorted_ids = ids.new_full((rows + spare_tiles * tile_rows,), len(slots))
    sorted_ids[places] = order.int()
    return {
        "sorted_ids": sorted_ids,
        "expert_ids": F.pad(torch.repeat_interleave(tiles), (0, spare_tiles)).int(),
        "num_tokens_padded": ids.new_tensor([rows]),
    }


def moe(
    mode: str,
    x: Tensor,
    w13: Sequence[Tensor],
    w2: Sequence[Tensor],
    routings: Sequence[Tensor],
    weights: Tensor,
) -> Callable[[int], Tensor]:
    """The steps that vLLM takes with Humming, less the sort."""
    slots, top_k = weights.numel(), weights.shape[1]
    first, second = (_Layer(*w, mode, slots, "indexed") for w in (w13, w2))
    from humming.forward import may_process_input

    first_keywords, second_keywords = (
        [
            _sorted_slots(ids, len(w13[0]), layer.tile_rows) | layer.configs | {"valid_shape_m": slots}
            for ids in routings
        ]
        for layer in (first, second)
    )
    rows = torch.arange(slots, dtype=torch.int32, device=x.device)

    def call(index: int) -> Tensor:
        a, group_scales, token_scales = may_process_input(
            second.module.humming_config,
            first.module(x, top_k=top_k, **first_keywords[index]),
            activation_type="binary_split",
            activation_impl="__fdividef(a, 1.f + __expf(-a)) * b",
        )
        scales = token_scales if group_scales is None else group_scales
        products = second.module(a, input_scale=scales, top_k=1, **second_keywords[index])
        return peer_kernels.combine(products, rows, weights)

    return call
