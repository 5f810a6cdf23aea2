"""Block-scaled FP8 quantization and matrix products for PyTorch."""

from ._config import config
from ._functions import (
    bmm,
    dequantize,
    dequantize_weight,
    gemm,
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
from ._library import build_info
from ._version import __version__

__all__ = [
    "__version__",
    "bmm",
    "build_info",
    "config",
    "dequantize",
    "dequantize_weight",
    "gemm",
    "grouped_gemm",
    "linear",
    "masked_gemm",
    "moe",
    "pack_ue8m0",
    "quantize",
    "quantize_weight",
    "rms_norm_quantize",
    "silu_mul_quantize",
    "tma_layout",
    "unpack_ue8m0",
]
