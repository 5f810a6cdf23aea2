# mypy: disable-error-code="import-not-found"
"""Joins norms and SwiGLU to the quantizers that they feed.

SGLang does not compile its models by default, so there is no graph to rewrite. This replaces the `forward` of
single modules instead, in the models whose code is known to hand their results straight to a linear layer.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.activation import SiluAndMul
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.runtime_context import get_forward
from torch import Tensor, nn

from ..._ops.gemm import gemm_silu_mul_quantize
from ..._ops.quantize import quantize, rms_norm_quantize
from . import deepseek_v4
from .chain import join_layers
from .linear import Operands, Quantized, operands_of

_LAYERS = (
    "llama.LlamaDecoderLayer",
    "qwen2.Qwen2DecoderLayer",
    "qwen3.Qwen3DecoderLayer",
    "qwen3_moe.Qwen3MoeDecoderLayer",
)
_GROUP_SIZES = (32, 64, 128)  # those that the fused norm has kernels for
_MLPS = ("llama.LlamaMLP", "qwen2.Qwen2MLP")
_DENSE_BODIES = ("llama.LlamaModel", "qwen2.Qwen2Model", "qwen3.Qwen3Model")


def _kind(module: nn.Module) -> str:
    return f"{type(module).__module__.removeprefix('sglang.srt.models.')}.{type(module).__name__}"


def _fusable(layer: Any, x: Any) -> Operands | None:
    """Asked at each call, since LoRA wraps a layer after the model is made."""
    operands = operands_of(layer)
    is_matrix = isinstance(x, Quantized) or (
        isinstance(x, Tensor) and x.dim() == 2 and x.dtype == torch.bfloat16
    )
    if operands is None or not is_matrix or operands.is_invariant or get_forward().sp_active:
        return None
    return operands if operands.block_size[1] in _GROUP_SIZES else None


def _norm(
    norm: Any,
    owner: nn.Module,
    name: str,
    x: Tensor,
    residual: Tensor | None = None,
    post_residual_addition: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    operands = _fusable(getattr(owner, name), x)
    if (
        operands is None
        or post_residual_addition is not None
        or kwargs
        or (residual is not None and residual.dtype != x.dtype)
    ):
        return RMSNorm.forward(norm, x, residual, post_residual_addition, **kwargs)
    codes, scales, total = rms_norm_quantize(
        x,
        norm.weight,
        residual,
        norm_eps=norm.variance_epsilon,
        group_size=operands.block_size[1],
        scale_format=operands.scale_format,
    )
    return Quantized(codes, scales) if residual is None else (Quantized(codes, scales), total)


def _mlp(mlp: Any, x: Any, forward_batch: Any = None, *args: Any, **kwargs: Any) -> Any:
    up, down = _fusable(mlp.gate_up_proj, x), _fusable(mlp.down_proj, x)
    if up is None or down is None or args or kwargs or up.block_size[1] != down.block_size[1]:
        return type(mlp).forward(mlp, x, forward_batch, *args, **kwargs)
    pair = x if isinstance(x, Quantized) else quantize(x, up.block_size[1], scale_format=up.scale_format)
    activated = gemm_silu_mul_quantize(
        *pair,
        up.weight,
        up.scales,
        mlp.gate_up_proj.bias,
        block_size=up.block_size,
        scale_format=down.scale_format,
    )
    return mlp.down_proj(Quantized(*activated), forward_batch=forward_batch)[0]


def _fuse_norm(norm: Any, owner: nn.Module, name: str) -> None:
    is_plain = type(norm) is RMSNorm and norm.variance_size_override is None and norm.has_weight
    # With more ranks the result may be gathered first, unless the model has said who reads it.
    goes_straight = torch.distributed.get_world_size() == 1 or norm._quant_linear is getattr(owner, name)
    if is_plain and goes_straight and not norm.fp32_residual and operands_of(getattr(owner, name)):
        norm.forward = functools.partial(_norm, norm, owner, name)


def _is_all_fused(layer: Any) -> bool:
    parts = ("input_layernorm", "post_attention_layernorm", "mlp")
    return _kind(layer) in _LAYERS and all("forward" in vars(getattr(layer, name)) for name in parts)


def fuse(model: Any) -> None:
    for module in model.modules():
        if _kind(module) in _MLPS and type(module.act_fn) is SiluAndMul and operands_of(module.down_proj):
            module.forward = functools.partial(_mlp, module)
        if _kind(module) in _LAYERS:
            _fuse_norm(module.input_layernorm, module.self_attn, "qkv_proj")
            if _kind(module.mlp) in _MLPS:
                _fuse_norm(module.post_attention_layernorm, module.mlp, "gate_up_proj")
    for body in model.modules() if torch.distributed.get_world_size() == 1 else ():
        if _kind(body) in _DENSE_BODIES and all(map(_is_all_fused, body.layers)):
            join_layers(body)


def _initialize_model(own: Callable[..., Any], model_config: Any, *args: Any, **kwargs: Any) -> Any:
    deepseek_v4.before_making(model_config)
    fuse(model := own(model_config, *args, **kwargs))
    return model


HOOKS: dict[str, Callable[..., Any]] = {"model_loader.loader:_initialize_model": _initialize_model}
