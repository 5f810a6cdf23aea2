# mypy: disable-error-code="import-not-found"
"""vLLM's linear kernels. Weights stay as they were loaded, so reloading one in place needs nothing more."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.kernels.linear.mxfp8 import Mxfp8LinearKernel
from vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel import (
    Fp8BlockScaledMMLinearKernel,
)
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.utils import replace_parameter

from ..._ops.gemm import bmm, gemm, linear
from ..._scales import EXPONENT_BYTES
from .._terms import MX_BLOCK, invariant_if, why_not_block, why_not_here

Verdict = tuple[bool, str | None]
Input = Tensor | tuple[Tensor, Tensor]


def _verdict(reason: str) -> Verdict:
    return not reason, reason or None


def _checkpoint_asks_for_ue8m0() -> bool:
    model_config = getattr(get_current_vllm_config_or_none(), "model_config", None)
    recipe = getattr(getattr(model_config, "hf_config", None), "quantization_config", None) or {}
    return str(recipe.get("scale_fmt")).strip().lower() == "ue8m0"


class _Kernel:
    """What the three kernels share."""

    block_size: tuple[int, int]
    scale_format: str
    apply_weights: Callable[..., Tensor]

    def __init__(self, config: Any) -> None:
        super().__init__(config)  # type: ignore[call-arg]
        self.is_invariant = bool(envs.VLLM_BATCH_INVARIANT)

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> Verdict:
        return _verdict(why_not_here())

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    def _multiply(
        self, x: Input, w: Tensor, w_scales: Tensor, bias: Tensor | None, groups: int = 0
    ) -> Tensor:
        """With `groups`, w is that many weights, one below the other, and x is `[T, groups, K]`."""
        if groups:
            w, w_scales = w.unflatten(0, (groups, -1)), w_scales.unflatten(0, (groups, -1))
        with invariant_if(self.is_invariant):
            if isinstance(x, tuple):
                return (bmm if groups else gemm)(*x, w, w_scales, bias, block_size=self.block_size)
            return linear(x, w, w_scales, bias, block_size=self.block_size, scale_format=self.scale_format)

    def _take_grouped_forward(self, layer: Any) -> None:
        """DeepSeek V4's `wo_a` would pass its weight to DeepGEMM, which needs another layout."""
        if hasattr(layer, "grouped_forward"):
            layer.grouped_forward = functools.partial(self._grouped_forward, layer)

    def _grouped_forward(
        self,
        layer: Any,
        o: Any,
        *rope: Tensor,
        n_groups: int,
        o_lora_rank: int,
        einsum_recipe: tuple[int, int, int],
        tma_aligned_scales: bool,
        **head_sizes: int,
    ) -> Tensor:
        if isinstance(o, QuantizedActivation):
            return self.apply_weights(layer, (o.data[:, :n_groups], o.scale[:, :n_groups]))
        return self.apply_weights(layer, layer.grouped_input(o, *rope, n_groups=n_groups, **head_sizes))


class Fp8blkBlockScaledLinearKernel(_Kernel, Fp8BlockScaledMMLinearKernel):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.block_size = (self.weight_group_shape.row, self.weight_group_shape.col)
        self.scale_format = "pow2" if _checkpoint_asks_for_ue8m0() else "fp32"

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        if config.activation_quant_key.scale.static:
            return _verdict("its activation scales are static, and fp8blk's block kernel finds its own")
        if config.weight_quant_key.dtype != torch.float8_e4m3fn:
            return _verdict(f"its weight is {config.weight_quant_key.dtype}, not float8_e4m3fn")
        return _verdict(why_not_block(config.weight_quant_key.scale.group_shape))

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        super().process_weights_after_loading(layer)
        if self._get_layer_params(layer).block_scale.dtype in EXPONENT_BYTES:
            self.scale_format = "pow2"
        self._take_grouped_forward(layer)

    def apply_weights(self, layer: Any, x: Input, bias: Tensor | None = None, **_: Any) -> Tensor:
        params = self._get_layer_params(layer)
        groups = layer.bmm_batch_size if getattr(layer, "is_bmm", False) else 0
        return self._multiply(x, params.weight, params.block_scale, bias, groups).to(self.config.out_dtype)

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        with invariant_if(self.is_invariant):
            return gemm(A, As, B, Bs, block_size=self.block_size, out_dtype=self.config.out_dtype)


class Fp8blkMxfp8LinearKernel(_Kernel, Mxfp8LinearKernel):
    block_size, scale_format = MX_BLOCK, "ue8m0"
    supports_pre_processed_weights = True

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        return _verdict("" if config.bmm_batch_size is None else "it is a stack of weights")

    def process_weights_after_loading(self, layer: Any) -> None:
        for name in ("weight", "weight_scale"):  # torch.compile needs plain parameters, not the loader's
            replace_parameter(layer, name, getattr(layer, name).data)

    def apply_weights(self, layer: Any, x: Input, bias: Tensor | None = None) -> Tensor:
        return self._multiply(x, layer.weight, layer.weight_scale, bias, self.config.bmm_batch_size or 0)


class Fp8blkMxfp8BmmLinearKernel(Fp8blkMxfp8LinearKernel):
    """`[T, G, K]`, as values or as a pair of codes and scales, to `[T, G, N]`."""

    supports_pre_processed_weights = False  # that would skip _take_grouped_forward

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        return _verdict("" if (config.bmm_batch_size or 0) > 0 else "it is not a stack of weights")

    def process_weights_after_loading(self, layer: Any) -> None:
        super().process_weights_after_loading(layer)
        self._take_grouped_forward(layer)
