# mypy: disable-error-code="import-not-found"
"""Lets vLLM make the block-scaled linear layers whose shards cut a block."""

import functools
from typing import Any

from vllm import envs
from vllm.model_executor.kernels import linear as linear_kernels
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import CompressedTensorsW8A8Fp8
from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape, create_fp8_quant_key

from .._cut_blocks import repeat_when_loading, smaller_blocks
from .._terms import why_not_here
from .linear import Fp8blkBlockScaledLinearKernel


def _gets_our_kernel() -> bool:
    return (
        linear_kernels._get_linear_backend(quantization="fp8_block_w8a8") == "auto"
        and Fp8blkBlockScaledLinearKernel.__name__ not in envs.VLLM_DISABLED_KERNELS
        and not why_not_here()
    )


def _allow_cut_blocks(method_class: Any, scales_name: str) -> None:
    create_weights = method_class.create_weights

    @functools.wraps(create_weights)
    def create_in_smaller_blocks(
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
        given = method.weight_block_size
        smaller = smaller_blocks(given, *sizes) if given and _gets_our_kernel() else None
        if smaller:  # each layer has a method of its own
            method.weight_block_size = smaller
            method.weight_quant_key = create_fp8_quant_key(True, GroupShape(*smaller))
            method.activation_quant_key = create_fp8_quant_key(False, GroupShape(1, smaller[1]))
        create_weights(method, layer, *sizes, *args, **kwargs)
        if smaller:
            repeat_when_loading(getattr(layer, scales_name), given, smaller)

    method_class.create_weights = create_in_smaller_blocks


def install() -> None:
    _allow_cut_blocks(Fp8LinearMethod, "weight_scale_inv")
    _allow_cut_blocks(CompressedTensorsW8A8Fp8, "weight_scale")
