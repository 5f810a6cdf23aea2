# mypy: disable-error-code="import-not-found"
"""SGLang's FP8 linear layers."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.quantization import fp8_utils
from sglang.srt.layers.quantization.mxfp8_input import batch_invariant_or_deterministic
from torch import Tensor

from ..._ops.gemm import gemm, linear
from .._cut_blocks import repeat_when_loading, smaller_blocks
from .._prepared import prepare, prepared_of, scales_name
from .._terms import MX_BLOCK, invariant_if, say_once, why_not_block, why_not_here
from .reloading import may_rewrite_weights

Function = Callable[..., Any]


class Quantized(NamedTuple):
    """A bf16 matrix that a fused op has quantized for one layer. SGLang's models pass tuples through."""

    codes: Tensor
    scales: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape


class Operands(NamedTuple):
    """How a layer is multiplied."""

    weight: Tensor
    scales: Tensor
    block_size: tuple[int, int]
    scale_format: str
    is_invariant: bool


def fp8blk_linear(
    input: Tensor,
    weight: Tensor,
    block_size: Sequence[int],
    weight_scale: Tensor,
    input_scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    scale_format: str,
    is_invariant: bool,
) -> Tensor:
    """With `input_scale`, `input` is codes and the result is bf16."""
    block = tuple(block_size)
    with invariant_if(is_invariant):
        if input_scale is None:
            return linear(input, weight, weight_scale, bias, block_size=block, scale_format=scale_format)
        a, a_scales = input.flatten(0, -2), input_scale.flatten(0, -2)
        return gemm(a, a_scales, weight, weight_scale, bias, block_size=block).unflatten(0, input.shape[:-1])


def fp8blk_mxfp8_linear(
    input: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    input_scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    is_invariant: bool,
) -> Tensor:
    return fp8blk_linear(
        input,
        weight,
        MX_BLOCK,
        weight_scale,
        input_scale,
        bias,
        scale_format="ue8m0",
        is_invariant=is_invariant,
    )


@torch.compiler.assume_constant_result
def takes_linear_layers() -> bool:
    backend = fp8_utils.get_fp8_gemm_runner_backend()
    # SGLang names deep_gemm by itself for some models, and that is what fp8blk stands in for.
    if backend.is_auto() or backend.is_deep_gemm():
        return not why_not_here()
    say_once(f"fp8blk leaves the linear layers to SGLang, whose --fp8-gemm-backend is {backend.value}")
    return False


def _dispatch_block_linear(
    own: Function, weight_block_size: Sequence[int] | None = None, act_scale_ue8m0: bool = False
) -> Any:
    if not takes_linear_layers() or (weight_block_size is not None and why_not_block(weight_block_size)):
        return own(weight_block_size, act_scale_ue8m0)
    return functools.partial(
        fp8blk_linear,
        scale_format="pow2" if act_scale_ue8m0 else "fp32",
        is_invariant=batch_invariant_or_deterministic(),
    )


def _dispatch_mxfp8_linear(own: Function) -> Any:
    if not takes_linear_layers():
        return own()
    return functools.partial(fp8blk_mxfp8_linear, is_invariant=batch_invariant_or_deterministic())


def _resolve_mxfp8_backend(own: Function) -> Any:
    # For every other answer SGLang lays the scales out again, and for some the codes too.
    return fp8_utils.Mxfp8DenseGemmBackend.UNSUPPORTED if takes_linear_layers() else own()


def _method(layer: Any) -> Any:
    """Under compressed-tensors the layer's scheme does the method's work."""
    return getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)


def _our_function(layer: Any) -> Any:
    method = _method(layer)
    function = getattr(method, "w8a8_block_fp8_linear", None) or getattr(method, "w8a8_mxfp8_linear", None)
    is_ours = getattr(function, "func", None) in (fp8blk_linear, fp8blk_mxfp8_linear)
    has_blocks = getattr(method, "block_quant", True) and not getattr(method, "use_marlin", False)
    return function if is_ours and has_blocks else None


def _block_size(layer: Any) -> tuple[int, int]:
    is_mxfp8 = _our_function(layer).func is fp8blk_mxfp8_linear
    return MX_BLOCK if is_mxfp8 else tuple(_method(layer).weight_block_size)


def operands_of(layer: Any) -> Operands | None:
    """None for a layer that is not a block-scaled one of ours."""
    if (function := _our_function(layer)) is None:
        return None
    if prepared := prepared_of(layer):
        [scales], block_size = prepared.scales(), prepared.block_size
    else:
        scales, block_size = getattr(layer, scales_name(layer, "weight")), _block_size(layer)
    settings = function.keywords.get("scale_format", "ue8m0"), function.keywords["is_invariant"]
    return Operands(layer.weight, scales, block_size, *settings)


def _create_weights(
    own: Function,
    method: Any,
    layer: Any,
    input_size_per_partition: int,
    output_partition_sizes: list[int],
    input_size: int,
    output_size: int,
    params_dtype: torch.dtype,
    skip_block_quant_check: bool = False,
    **kwargs: Any,
) -> None:
    sizes = (input_size_per_partition, output_partition_sizes, input_size)
    given, smaller = method.weight_block_size, None
    if _our_function(layer) and method.is_checkpoint_fp8_serialized and not skip_block_quant_check:
        # SGLang lets no part of a fused layer end inside a block, not even the last.
        smaller = smaller_blocks(given, *sizes, output_size if len(output_partition_sizes) == 1 else 0)
    if smaller:  # each layer has a method of its own, but all share the config, which the loaders read
        method.quant_config = copy.copy(method.quant_config)
        method.weight_block_size = method.quant_config.weight_block_size = smaller
    own(method, layer, *sizes, output_size, params_dtype, skip_block_quant_check, **kwargs)
    if smaller:
        repeat_when_loading(layer.weight_scale_inv, given, smaller)


def _create_compressed_weights(
    own: Function,
    method: Any,
    layer: Any,
    input_size_per_partition: int,
    output_partition_sizes: list[int],
    input_size: int,
    output_size: int,
    *args: Any,
    **kwargs: Any,
) -> None:
    sizes = (input_size_per_partition, output_partition_sizes, input_size, output_size)
    given: Any = getattr(layer.scheme, "weight_block_size", None)
    smaller = smaller_blocks(given, *sizes) if given and _our_function(layer) else None
    if smaller:
        layer.scheme.weight_block_size = method.weight_block_size = smaller  # MLA reads the method's
        method.quant_config = copy.copy(method.quant_config)
        weights = layer.scheme.weight_quant.model_copy(update={"block_structure": smaller})
        method.quant_config.target_scheme_map = {"Linear": {"weights": weights}}
    own(method, layer, *sizes, *args, **kwargs)
    if smaller:
        repeat_when_loading(layer.weight_scale, given, smaller)


def _least_capability_for_mxfp8(own: Function, *args: Any) -> Any:
    """SGLang's own kernels would need Blackwell."""
    return 0 if takes_linear_layers() else own(*args)


def _process_block_weights(own: Function, method: Any, layer: Any) -> None:
    if _our_function(layer) is None:
        own(method, layer)
        return
    # These would keep a bf16 copy of the weight, and send few tokens to another kernel.
    with (
        envs.SGLANG_OPT_HOPPER_BLOCK_FP8_BF16.override(False),
        envs.SGLANG_ENABLE_FP8_SMALL_M_W8A16.override(False),
    ):
        own(method, layer)
    prepare(layer, ["weight"], _block_size(layer), may_rewrite_weights)


def _load_llama(own: Function, model: Any, weights: Any) -> Any:
    """This loader looks for block scales under a name that its layers lack, and would skip them."""
    layers = [
        layer for layer in model.modules() if _our_function(layer) and hasattr(layer, "weight_scale_inv")
    ]
    for layer in layers:
        # One parameter under two names would be listed only once.
        layer.weight_scale = Tensor._make_subclass(type(layer.weight_scale_inv), layer.weight_scale_inv.data)
        vars(layer.weight_scale).update(vars(layer.weight_scale_inv))
    try:
        return own(model, weights)
    finally:
        for layer in layers:
            del layer.weight_scale


def _apply(own: Function, method: Any, layer: Any, x: Any, bias: Tensor | None = None) -> Any:
    is_ours = isinstance(x, Quantized) or (isinstance(x, Tensor) and prepared_of(layer) is not None)
    if not is_ours or (operands := operands_of(layer)) is None:
        return own(method, layer, x, bias)
    weight, scales, block_size, scale_format, is_invariant = operands
    with invariant_if(is_invariant):
        if isinstance(x, Quantized):
            return gemm(x.codes, x.scales, weight, scales, bias, block_size=block_size)
        return linear(x, weight, scales, bias, block_size=block_size, scale_format=scale_format)


def _apply_scaled(
    own: Function,
    input: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    input_scale: Tensor | None = None,
    input_scale_ub: Tensor | None = None,
    bias: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Per-tensor and per-channel weights, which SGLang holds transposed."""
    if args or input_scale_ub is not None or weight.dtype != torch.float8_e4m3fn or not takes_linear_layers():
        return own(input, weight, weight_scale, input_scale, input_scale_ub, bias, *args, **kwargs)
    operands = (weight.T, weight_scale.reshape(-1, 1), bias)
    block_size = (-1 if weight_scale.numel() == 1 else 1, -1)
    with invariant_if(batch_invariant_or_deterministic()):
        if input.dtype != torch.float8_e4m3fn or input_scale is None:
            return linear(input, *operands, block_size=block_size, input_scale=input_scale)
        a, dtype = input.flatten(0, -2), kwargs.get("pre_quant_output_dtype") or torch.bfloat16
        a_scales = input_scale.reshape(-1, 1).expand(len(a), 1)
        return gemm(a, a_scales, *operands, block_size=block_size, out_dtype=dtype).unflatten(
            0, input.shape[:-1]
        )


_FP8 = "layers.quantization.fp8"
_COMPRESSED = "layers.quantization.compressed_tensors"
_COMPRESSED_METHOD = f"{_COMPRESSED}.compressed_tensors:CompressedTensorsLinearMethod"
HOOKS: dict[str, Function] = {
    f"{_FP8}_utils:dispatch_w8a8_block_fp8_linear": _dispatch_block_linear,
    f"{_FP8}_utils:dispatch_w8a8_mxfp8_linear": _dispatch_mxfp8_linear,
    f"{_FP8}_utils:resolve_mxfp8_dense_gemm_backend": _resolve_mxfp8_backend,
    f"{_FP8}_utils:apply_fp8_linear": _apply_scaled,
    f"{_FP8}:Fp8LinearMethod.create_weights": _create_weights,
    f"{_FP8}:Fp8LinearMethod.process_weights_after_loading_block_quant": _process_block_weights,
    f"{_FP8}:Fp8LinearMethod.apply": _apply,
    f"{_COMPRESSED_METHOD}.create_weights": _create_compressed_weights,
    f"{_COMPRESSED_METHOD}.process_weights_after_loading": _process_block_weights,
    f"{_COMPRESSED_METHOD}.apply": _apply,
    f"{_COMPRESSED}.schemes:CompressedTensorsW8A8MXFp8.get_min_capability": _least_capability_for_mxfp8,
    "models.llama:LlamaForCausalLM.load_weights": _load_llama,
}
