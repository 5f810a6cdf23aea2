# mypy: disable-error-code="import-not-found"
"""SGLang's experts, wherever it would run them on its Triton kernels by default."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.utils import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.layers.quantization.mxfp8_input import batch_invariant_or_deterministic
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from ..._activation import Activation
from ..._ops.moe import moe
from ..._ops.quantize import dequantize
from ...nn._experts import FUSED_GROUP_SIZES
from .._prepared import prepare, prepared_of
from .._terms import MX_BLOCK, invariant_if, separate_gate_and_up, why_not_here
from .reloading import may_rewrite_weights

Function = Callable[..., Any]
_MXFP4_MODELS = ("GptOss", "DeepseekV4", "MiMoV2")
_MXFP4_SCALES = "fp8blk_mxfp4_scales"  # on a layer: the names of its two parameters


def _activation(config: Any, is_separated: bool = False) -> Activation | None:
    """What SGLang's Triton runner makes of these settings, or None if fp8blk lacks it."""
    alpha, limit = config.gemm1_alpha, config.gemm1_clamp_limit
    if (config.activation, config.is_gated) == ("silu", True):
        if alpha is None:  # gemm1_clamp_limit alone clamps after the sigmoid
            is_plain = limit is None and config.gemm1_beta is None
            return Activation("silu", config.swiglu_limit) if is_plain else None
        fits = limit is not None and config.gemm1_beta in (None, 1) and config.swiglu_limit is None
        return (
            Activation("silu", limit, alpha, 1.0)
            if fits and (is_separated or not config.gate_up_interleaved)
            else None
        )
    is_known = (config.activation, config.is_gated) in (("gelu", True), ("gelu_tanh", True), ("relu2", False))
    is_plain = (alpha, limit, config.gemm1_beta, config.swiglu_limit) == (None,) * 4
    return Activation(config.activation) if is_known and is_plain else None


@torch.compiler.assume_constant_result
def _takes_experts() -> bool:
    return bool(get_moe_runner_backend().is_auto() and get_moe_a2a_backend().is_none() and not why_not_here())


def _takes(config: Any, is_separated: bool = False) -> bool:
    return not config.no_combine and _activation(config, is_separated) is not None and _takes_experts()


def _weights(layer: Any, info: Any) -> tuple[tuple[Tensor, Tensor, Tensor, Tensor], tuple[int, int]] | None:
    """Both weights with their scales, and their block size."""
    w13, w2 = info.w13_weight, info.w2_weight
    if names := getattr(layer, _MXFP4_SCALES, None):
        w13_scales, w2_scales = (getattr(layer, name) for name in names)
        return (w13.view(torch.uint8), w13_scales, w2.view(torch.uint8), w2_scales), MX_BLOCK
    if not info.use_fp8_w8a8 or w13.dtype != torch.float8_e4m3fn:
        return None
    if prepared := prepared_of(layer):
        (w13_scales, w2_scales), block_size = prepared.scales(), prepared.block_size
    elif info.block_shape is None:
        w13_scales, w2_scales = (
            scales.view(len(scales), -1, 1) for scales in (info.w13_scale, info.w2_scale)
        )
        block_size = (-1 if w2_scales.shape[1] == 1 else 1, -1)
    else:
        w13_scales, w2_scales, block_size = info.w13_scale, info.w2_scale, tuple(info.block_shape)
        is_cut = w2.shape[2] % block_size[0] != 0  # SGLang then loads blocks that start before the shard
        if (
            is_cut
            or block_size[1] not in FUSED_GROUP_SIZES
            or info.w2_block_shape not in (None, info.block_shape)
        ):
            return None
    return (w13, w13_scales, w2, w2_scales), block_size


def _run(own: Function, runner: Any, dispatch_output: Any, quant_info: Any, *args: Any, **kwargs: Any) -> Any:
    config = runner.config
    is_mxfp4 = hasattr(config.layer, _MXFP4_SCALES)
    is_ours = runner.runner_backend.is_triton() and not runner.lora_enabled and _takes(config, is_mxfp4)
    activation, found = _activation(config, is_mxfp4), _weights(config.layer, quant_info) if is_ours else None
    if found is None or activation is None:
        return own(runner, dispatch_output, quant_info, *args, **kwargs)
    x, routing = dispatch_output.hidden_states, dispatch_output.topk_output
    if quantized := dispatch_output.hidden_states_pre_quant:  # context parallelism then leaves x unwritten
        codes, scales = (part[: len(x)] for part in quantized)
        x = dequantize(codes, scales, dtype=x.dtype)
    # Never in place, though the layer allows it: shared experts may still be reading x on another stream.
    with invariant_if(batch_invariant_or_deterministic()):
        result = moe(
            x,
            *found[0],
            routing.topk_ids,
            routing.topk_weights,
            block_size=found[1],
            routed_scaling_factor=1.0
            if config.routed_scaling_factor is None
            else config.routed_scaling_factor,
            apply_router_weight_on_input=config.apply_router_weight_on_input,
            w13_bias=quant_info.b13,
            w2_bias=quant_info.b2,
            activation=activation.name,
            swiglu_limit=activation.limit,
            swiglu_alpha=activation.alpha,
            swiglu_beta=activation.beta,
        )
    return StandardCombineInput(hidden_states=result)


def _block_sizes(own: Function, method: Any, *, layer: Any, **sizes: Any) -> Any:
    """If a shard cuts a block, SGLang gives each weight smaller blocks of its own. `moe` has one size."""
    w13_blocks, w2_blocks = own(method, layer=layer, **sizes)
    if w2_blocks is None or not _takes(layer.moe_runner_config):
        return w13_blocks, w2_blocks
    return [w13_blocks[0], w2_blocks[1]], None


def _process_block_weights(own: Function, method: Any, layer: Any) -> None:
    if not _takes(layer.moe_runner_config) or not method.quant_config.is_checkpoint_fp8_serialized:
        own(method, layer)
    elif method.is_fp4_expert and not method.dequant_fp4_to_fp8:
        setattr(layer, _MXFP4_SCALES, ("w13_weight_scale_inv", "w2_weight_scale_inv"))
        for scales in (layer.w13_weight_scale_inv, layer.w2_weight_scale_inv):
            scales.data = scales.data.to(torch.float8_e8m0fnu)  # SGLang has widened them to fp32
    elif method.is_fp4_expert or method.convert_mxfp8_to_block:
        own(method, layer)
    elif not get_exec().moe.enable_eplb and layer.w2_weight.shape[2] % method.weight_block_size[0] == 0:
        prepare(layer, ["w13_weight", "w2_weight"], method.weight_block_size, may_rewrite_weights)


def _process_mxfp4_weights(own: Function, method: Any, layer: Any) -> None:
    """For its Triton runner SGLang would widen them to bf16."""
    config = layer.moe_runner_config
    if not _takes(config, is_separated=True):
        own(method, layer)
        return
    setattr(layer, _MXFP4_SCALES, ("w13_weight_scale", "w2_weight_scale"))
    if config.gemm1_alpha is not None and config.gate_up_interleaved:
        separate_gate_and_up(
            layer.w13_weight, layer.w13_weight_scale, getattr(layer, "w13_weight_bias", None)
        )
        layer._derived_weight_cache_error = (
            "fp8blk has reordered the rows of this model's experts; restart with another --moe-runner-backend"
        )


def _would_take_experts(settings: Any) -> bool:
    """If no runner is named. SGLang's Triton runner, which LoRA needs, has neither MXFP4 nor MXFP8."""
    has_lora = settings.enable_lora or settings.lora_paths
    return settings.moe_a2a_backend in (None, "none") and not has_lora and not why_not_here()


def _model_defaults(own: Function, architecture: str, server_args: Any, *args: Any, **kwargs: Any) -> Any:
    """SGLang names a runner by itself for some models' experts, which would then not come to us."""
    declarations = own(architecture, server_args, *args, **kwargs)
    for _, settings in declarations:
        runner = settings.get("moe_runner_backend")
        is_mxfp4 = architecture.startswith(_MXFP4_MODELS) and runner in ("marlin", "flashinfer_mxfp4")
        is_nemotron_fp8 = (settings.get("quantization"), runner) == ("modelopt_fp8", "flashinfer_cutlass")
        if (is_mxfp4 or is_nemotron_fp8) and _would_take_experts(resolving_view(server_args)):
            del settings["moe_runner_backend"]
    return declarations


def _quantization_defaults(own: Function, view: Any) -> Any:
    """The same for MXFP8."""
    settings = own(view)
    if (view.quantization, view.moe_runner_backend) == ("mxfp8", "auto") and _would_take_experts(view):
        settings.pop("moe_runner_backend", None)
    return settings


HOOKS: dict[str, Function] = {
    "layers.moe.moe_runner.runner:MoeRunner.run": _run,
    "layers.quantization.fp8:Fp8MoEMethod._tp_weight_block_sizes": _block_sizes,
    "layers.quantization.fp8:Fp8MoEMethod.process_weights_after_loading_block_quant": _process_block_weights,
    "layers.quantization.mxfp4:Mxfp4MoEMethod.process_weights_after_loading": _process_mxfp4_weights,
    "arg_groups.overrides:collect_model_override_declarations": _model_defaults,
    "arg_groups.overrides:_moe_runner_backend_quant_constraints": _quantization_defaults,
}
