"""The peers' calls. Each library is loaded at its first use, and any of them may be absent."""

import os
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .operands import BLOCK, FP8, FP8_MAX, Weight, ceil_div, empty_scales

Gemm = Callable[[Tensor, Tensor, Weight], Tensor]
Linear = Callable[[Tensor, Weight], Tensor]


class NotInstalled(Exception):
    pass


def _loaded_once(load: Callable[[], Any]) -> Callable[[], Any]:
    """Remembers a failure too: a build that fails after a minute must not be tried at every row."""

    @cache
    def attempt() -> Any:
        try:
            return load()
        except Exception as exception:  # Raised again at each use.
            return exception

    def library() -> Any:
        if isinstance(attempt(), Exception):
            raise attempt().with_traceback(None)
        return attempt()

    return library


def _import(module: str, package: str) -> Any:
    if find_spec(module.partition(".")[0]) is None:
        raise NotInstalled(f"needs the package {package}")
    return import_module(module)


@_loaded_once
def _deep_gemm() -> Any:
    return _import("deep_gemm", "sgl-deep-gemm")


@_loaded_once
def sglang() -> Any:
    if "SGL_KERNEL_SO" not in os.environ:
        raise NotInstalled("needs SGL_KERNEL_SO, the path of sglang-kernel's sm90/common_ops.abi3.so")
    torch.ops.load_library(os.environ["SGL_KERNEL_SO"])
    return torch.ops.sgl_kernel


@_loaded_once
def _flashinfer() -> Any:
    return _import("flashinfer.gemm.gemm_base", "flashinfer-python")


@_loaded_once
def _flashinfer_with_runner() -> Any:
    _flashinfer().get_fp8_blockscale_gemm_runner_sm90()
    return _flashinfer()


def deep_gemm(pdl: bool) -> Any:
    _deep_gemm().set_pdl(pdl)
    return _deep_gemm()


def deep_gemm_dense(a: Tensor, a_scales: Tensor, w: Weight, *, pdl: bool) -> Tensor:
    out = a.new_empty((len(a), len(w.codes)), dtype=torch.bfloat16)
    deep_gemm(pdl).fp8_gemm_nt((a, a_scales), (w.codes, w.scales), out, compiled_dims="nk")
    return out


def sglang_gemm(a: Tensor, a_scales: Tensor, w: Weight) -> Tensor:
    return sglang().fp8_blockwise_scaled_mm(a, w.codes.t(), a_scales, w.scales.t(), torch.bfloat16)


def cublaslt_gemm(a: Tensor, a_scales: Tensor, w: Weight) -> Tensor:
    groups, blocks = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
    return F.scaled_mm(a, w.codes.t(), a_scales, groups, w.padded_scales.t(), blocks)


def sglang_quantize(
    x: Tensor, *, align: int = 4, ue8m0: bool = False, silu: bool = False
) -> tuple[Tensor, Tensor]:
    library = sglang()
    m, k = len(x), x.shape[1] // (2 if silu else 1)
    # In these two cases the kernel gives wrong results instead of an error.
    if k % BLOCK:
        raise ValueError("SGLang's quantizer takes only whole groups")
    if silu and not ue8m0:
        raise ValueError("SGLang's quantizer fuses SiLU only with UE8M0 scales")
    codes = x.new_empty((m, k), dtype=FP8)
    if ue8m0:
        scales = empty_scales(m, ceil_div(k, 4 * BLOCK), like=x, align=align, dtype=torch.int32)
    else:
        scales = empty_scales(m, k // BLOCK, like=x, align=align)
    library.sgl_per_token_group_quant_8bit_v2(
        x, codes, scales, BLOCK, 1e-10, -FP8_MAX, FP8_MAX, ue8m0, silu, None
    )
    return codes, scales


def flashinfer_linear(x: Tensor, w: Weight, *, backend: str) -> Tensor:
    if len(x) > 128:
        raise ValueError("raced only up to M = 128")
    library = _flashinfer_with_runner() if backend == "deepgemm" else _flashinfer()
    return library.fp8_blockscale_gemm_sm90(x, w.codes, weight_scale=w.scales, backend=backend)


def _after_sglang_quantizer(gemm: Gemm, align: int, x: Tensor, w: Weight) -> Tensor:
    return gemm(*sglang_quantize(x, align=align), w)


GEMMS: dict[str, tuple[Gemm, int]] = {
    "D": (partial(deep_gemm_dense, pdl=False), 4),
    "D+pdl": (partial(deep_gemm_dense, pdl=True), 4),
    "S": (sglang_gemm, 1),
    "L": (cublaslt_gemm, 1),
}
"""Each GEMM, with the alignment that it wants for the columns of its activation scales."""

LINEARS: dict[str, Linear] = {
    **{name: partial(_after_sglang_quantizer, gemm, align) for name, (gemm, align) in GEMMS.items()},
    "F": partial(flashinfer_linear, backend="deepgemm"),
    "F-spec": partial(flashinfer_linear, backend="specialized"),
}
