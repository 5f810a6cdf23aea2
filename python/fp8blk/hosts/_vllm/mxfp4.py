# mypy: disable-error-code="import-not-found"
"""MXFP4 experts, as DeepSeek V4 and gpt-oss have them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.oracle import mxfp4 as oracle
from vllm.model_executor.layers.quantization import mxfp4
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym, kMxfp4Static

from ..._activation import Activation
from .._terms import GPT_OSS_ACTIVATION, MX_BLOCK, say_once, separate_gate_and_up
from .experts import Fp8blkExperts
from .reloading import may_rewrite_weights


def _gate_and_up_keys(state: dict[str, Tensor], prefix: str) -> list[str]:
    return [key for name in ("weight", "weight_scale", "bias") if (key := f"{prefix}w13_{name}") in state]


def _interleave_again(_: Any, state: dict[str, Tensor], prefix: str, *__: Any) -> None:
    """What vLLM saves, it processes again when it loads it."""
    for key in _gate_and_up_keys(state, prefix):
        state[key] = torch.stack(state[key].cpu().chunk(2, 1), 2).flatten(1, 2)


def _separate_first(_: Any, state: dict[str, Tensor], prefix: str, *__: Any) -> None:
    for key in _gate_and_up_keys(state, prefix):
        state[key] = state[key].clone()
        separate_gate_and_up(state[key])


class Fp8blkMxfp4Experts(Fp8blkExperts):
    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        # No MXFP4 checkpoint asks for activations in groups of 128.
        is_ours = (weight_key, activation_key) == (kMxfp4Static, kFp8Dynamic128Sym)
        return is_ours and not envs.VLLM_STRICT_QUANT_SCHEME

    @staticmethod
    def activation_for(kind: Any, *swiglu: Any) -> Activation | None:
        if kind is MoEActivation.SWIGLUOAI:
            is_usual = all(
                given in (None, usual) for given, usual in zip(swiglu, GPT_OSS_ACTIVATION[1:], strict=True)
            )
            return GPT_OSS_ACTIVATION if is_usual or swiglu == (None, 1, 0) else None
        return Fp8blkExperts.activation_for(kind, *swiglu)

    @staticmethod
    def prepare_mxfp4_weights(layer: Any, *weights_and_activation_key: Any) -> tuple[Any, ...]:
        return weights_and_activation_key[:-1]

    @torch.no_grad()
    def process_weights_after_loading(self, layer: Any) -> None:
        if self.moe_config.activation is not MoEActivation.SWIGLUOAI:
            return
        separate_gate_and_up(layer.w13_weight, self.w1_scale, self.w1_bias)
        if _interleave_again not in layer._state_dict_hooks.values() and may_rewrite_weights():
            layer.register_state_dict_post_hook(_interleave_again)
            layer.register_load_state_dict_pre_hook(_separate_first)

    def scales(self) -> tuple[Tensor, Tensor, tuple[int, int]]:
        return self.w1_scale, self.w2_scale, MX_BLOCK


def _ours_first(select: Callable[..., Any]) -> Callable[..., Any]:
    def select_backend(config: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            config.moe_backend in ("auto", "fp8blk")
            and not oracle._user_moe_activation_override_is_set()
            and oracle.Mxfp4MoEKernelOracle.maybe_skip_for_requantization_source() is None
        ):
            scheme = (kMxfp4Static, kFp8Dynamic128Sym, config.activation_format)
            is_supported, reason = Fp8blkMxfp4Experts.is_supported_config(Fp8blkMxfp4Experts, config, *scheme)
            if is_supported:
                # Under this name vLLM leaves the weights as the checkpoint has them.
                return oracle.Mxfp4MoeBackend.EMULATION, Fp8blkMxfp4Experts
            if config.moe_backend == "fp8blk":
                raise ValueError(f"MoE backend 'fp8blk' does not support these MXFP4 experts: {reason}")
            say_once(f"fp8blk leaves the MXFP4 experts to vLLM: {reason}")
        return select(config, *args, **kwargs)

    return select_backend


def _without_activation_key(select: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Or vLLM would report that it emulates DeepSeek V4's MXFP8 activations in bf16."""

    def select_backend(method: Any) -> Any:
        backend, experts = select(method)
        if experts is Fp8blkMxfp4Experts:
            method.activation_key = None
        return backend, experts

    return select_backend


def install() -> None:
    """The choice for MXFP4 does not ask the platform."""
    mxfp4.select_mxfp4_moe_backend = _ours_first(mxfp4.select_mxfp4_moe_backend)
    mxfp4.select_deepseek_v4_mxfp4_moe_backend = _ours_first(mxfp4.select_deepseek_v4_mxfp4_moe_backend)
    if select := getattr(mxfp4.Mxfp4MoEMethod, "_select_backend", None):  # vLLM 0.35 reports nothing
        mxfp4.Mxfp4MoEMethod._select_backend = _without_activation_key(select)
