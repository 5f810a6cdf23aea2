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
from .._prepared import NO_ONLINE_UPDATES, prepare, prepared_of
from .._terms import MX_BLOCK, invariant_if, say_once, why_not_block, why_not_here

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
def _takes_linear_layers() -> bool:
    backend = fp8_utils.get_fp8_gemm_runner_backend()
    # SGLang names deep_gemm by itself for some models, and that is what fp8blk stands in for.
    if backend.is_auto() or backend.is_deep_gemm():
        return not why_not_here()
    say_once(f"fp8blk leaves the linear layers to SGLang, whose --fp8-gemm-backend is {backend.value}")
    return False


def _dispatch_block_linear(
    own: Function, weight_block_size: Sequence[int] | None = None, act_scale_ue8m0: bool = False
) -> Any:
    if not _takes_linear_layers() or (weight_block_size is not None and why_not_block(weight_block_size)):
        return own(weight_block_size, act_scale_ue8m0)
    return functools.partial(
        fp8blk_linear,
        scale_format="pow2" if act_scale_ue8m0 else "fp32",
        is_invariant=batch_invariant_or_deterministic(),
    )


def _dispatch_mxfp8_linear(own: Function) -> Any:
    if not _takes_linear_layers():
        return own()
    return functools.partial(fp8blk_mxfp8_linear, is_invariant=batch_invariant_or_deterministic())


def _resolve_mxfp8_backend(own: Function) -> Any:
    # For every other answer SGLang lays the scales out again, and for some the codes too.
    return fp8_utils.Mxfp8DenseGemmBackend.UNSUPPORTED if _takes_linear_layers() else own()


def _our_function(method: Any) -> Any:
    name = "w8a8_mxfp8_linear" if getattr(method, "use_mxfp8", False) else "w8a8_block_fp8_linear"
    function = getattr(method, name, None)
    return function if getattr(function, "func", None) in (fp8blk_linear, fp8blk_mxfp8_linear) else None


def _block_size(method: Any) -> tuple[int, int]:
    return MX_BLOCK if method.use_mxfp8 else tuple(method.weight_block_size)


def operands_of(layer: Any) -> Operands | None:
    """None for a layer that is not a block-scaled one of ours."""
    method: Any = getattr(layer, "quant_method", None)
    function = _our_function(method)
    if function is None or method.use_marlin:
        return None
    if prepared := prepared_of(layer):
        [scales], block_size = prepared.scales(), prepared.block_size
    else:
        scales, block_size = layer.weight_scale_inv, _block_size(method)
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
    if _our_function(method) and method.is_checkpoint_fp8_serialized and not skip_block_quant_check:
        # SGLang lets no part of a fused layer end inside a block, not even the last.
        smaller = smaller_blocks(given, *sizes, output_size if len(output_partition_sizes) == 1 else 0)
    if smaller:  # each layer has a method of its own, but all share the config, which the loaders read
        method.quant_config = copy.copy(method.quant_config)
        method.weight_block_size = method.quant_config.weight_block_size = smaller
    own(method, layer, *sizes, output_size, params_dtype, skip_block_quant_check, **kwargs)
    if smaller:
        repeat_when_loading(layer.weight_scale_inv, given, smaller)


def _process_block_weights(own: Function, method: Any, layer: Any) -> None:
    if _our_function(method) is None or method.use_marlin:
        own(method, layer)
        return
    # These would keep a bf16 copy of the weight, and send few tokens to another kernel.
    with (
        envs.SGLANG_OPT_HOPPER_BLOCK_FP8_BF16.override(False),
        envs.SGLANG_ENABLE_FP8_SMALL_M_W8A16.override(False),
    ):
        own(method, layer)
    if prepare(layer, [(layer.weight, layer.weight_scale_inv)], _block_size(method)):
        layer._derived_weight_cache_error = NO_ONLINE_UPDATES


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
    if (
        args
        or input_scale_ub is not None
        or weight.dtype != torch.float8_e4m3fn
        or not _takes_linear_layers()
    ):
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
HOOKS: dict[str, Function] = {
    f"{_FP8}_utils:dispatch_w8a8_block_fp8_linear": _dispatch_block_linear,
    f"{_FP8}_utils:dispatch_w8a8_mxfp8_linear": _dispatch_mxfp8_linear,
    f"{_FP8}_utils:resolve_mxfp8_dense_gemm_backend": _resolve_mxfp8_backend,
    f"{_FP8}_utils:apply_fp8_linear": _apply_scaled,
    f"{_FP8}:Fp8LinearMethod.create_weights": _create_weights,
    f"{_FP8}:Fp8LinearMethod.process_weights_after_loading_block_quant": _process_block_weights,
    f"{_FP8}:Fp8LinearMethod.apply": _apply,
}
