"""Block-scaled FP8 quantization and matrix products for PyTorch."""

from . import nn
from ._config import config
from ._functions import (
    bmm,
    dequantize,
    dequantize_weight,
    gemm,
    gemm_silu_mul_quantize,
    grouped_gemm,
    linear,
    masked_gemm,
    moe,
    pack_ue8m0,
    quantize,
    quantize_weight,
    rms_norm_quantize,
    silu_mul_quantize,
    tma_layout,
    unpack_ue8m0,
)
from ._fusion import enable_fusion
from ._library import build_info
from ._models.convert import convert, from_pretrained
from ._version import __version__
from ._weight_tools import (
    dequantize_mxfp4,
    pack_weight_scales,
    requantize_weight,
    requantize_weight_ue8m0,
    shard_weight,
    swizzle_scales,
    to_fnuz,
    unpack_weight_scales,
    unswizzle_scales,
)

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
    "quantize",
    "quantize_weight",
    "requantize_weight",
    "requantize_weight_ue8m0",
    "rms_norm_quantize",
    "shard_weight",
    "silu_mul_quantize",
    "swizzle_scales",
    "tma_layout",
    "to_fnuz",
    "unpack_ue8m0",
    "unpack_weight_scales",
    "unswizzle_scales",
]
