"""Block-scaled FP8 quantization and matrix products for PyTorch."""

from . import nn, training
from ._config import config
from ._fusion import enable_fusion
from ._library import build_info
from ._models.convert import convert
from ._models.pretrained import from_pretrained
from ._models.update_weights import update_weights
from ._ops.gemm import bmm, gemm, gemm_silu_mul_quantize, grouped_gemm, linear, masked_gemm
from ._ops.moe import moe
from ._ops.quantize import dequantize, quantize, rms_norm_quantize, silu_mul_quantize
from ._ops.route import route
from ._ops.routed_moe import routed_moe
from ._ops.scales import pack_ue8m0, swizzle_scales, tma_layout, unpack_ue8m0, unswizzle_scales
from ._ops.weights import (
    dequantize_mxfp4,
    dequantize_weight,
    pack_weight_scales,
    prepare_weight,
    quantize_weight,
    requantize_weight,
    requantize_weight_ue8m0,
    shard_weight,
    to_fnuz,
    unpack_weight_scales,
)
from ._version import __version__

__all__ = [
    "__version__",
    "bmm",
    "build_info",
    "config",
    "convert",
    "dequantize",
    "dequantize_mxfp4",
    "dequantize_weight",
    "enable_fusion",
    "from_pretrained",
    "gemm",
    "gemm_silu_mul_quantize",
    "grouped_gemm",
    "linear",
    "masked_gemm",
    "moe",
    "nn",
    "pack_ue8m0",
    "pack_weight_scales",
    "prepare_weight",
    "quantize",
    "quantize_weight",
    "requantize_weight",
    "requantize_weight_ue8m0",
    "rms_norm_quantize",
    "route",
    "routed_moe",
    "shard_weight",
    "silu_mul_quantize",
    "swizzle_scales",
    "tma_layout",
    "to_fnuz",
    "training",
    "unpack_ue8m0",
    "unpack_weight_scales",
    "unswizzle_scales",
    "update_weights",
]
