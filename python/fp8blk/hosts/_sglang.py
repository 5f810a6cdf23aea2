# mypy: disable-error-code="import-not-found"
"""Hooks that put SGLang's FP8 linear layers and its DeepGEMM wrapper on fp8blk's kernels.

Each is given SGLang's own function first, and passes it what fp8blk does not take.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.quantization import fp8_utils
from sglang.srt.layers.quantization.mxfp8_input import batch_invariant_or_deterministic
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch import Tensor

from .._config import config
from .._ops.gemm import gemm, linear
from . import deep_gemm
from ._plugins import log
from ._terms import MX_BLOCK, invariant_if, why_not_block, why_not_here

Function = Callable[..., Any]
Operand = Sequence[Tensor]
Recipe = Sequence[int] | None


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


@functools.cache
def _say_once(words: str) -> None:
    log.warning(words)


def _takes_linear_layers() -> bool:
    backend = fp8_utils.get_fp8_gemm_runner_backend()
    # SGLang names deep_gemm by itself for some models, and that is what fp8blk stands in for.
    if backend.is_auto() or backend.is_deep_gemm():
        return not why_not_here()
    _say_once(f"fp8blk leaves the linear layers to SGLang, whose --fp8-gemm-backend is {backend.value}")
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


def _process_block_weights(own: Function, method: Any, layer: Any) -> None:
    if getattr(method.w8a8_block_fp8_linear, "func", None) is not fp8blk_linear:
        own(method, layer)
        return
    # These would keep a bf16 copy of the weight, and send few tokens to another kernel.
    with (
        envs.SGLANG_OPT_HOPPER_BLOCK_FP8_BF16.override(False),
        envs.SGLANG_ENABLE_FP8_SMALL_M_W8A16.override(False),
    ):
        own(method, layer)


def _takes(rhs: Operand) -> bool:
    """FP4 weights go through the same functions."""
    return rhs[0].dtype == torch.float8_e4m3fn and not why_not_here()


def _masked(
    own: Function,
    lhs: Operand,
    rhs: Operand,
    out: Tensor,
    masked_m: Tensor,
    expected_m: int,
    overlap_args: Any = None,
    max_block_n: int = 256,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
) -> Any:
    # With overlap_args another stream waits for signals that only DeepGEMM's kernel sends.
    if overlap_args is not None or not _takes(rhs):
        return own(lhs, rhs, out, masked_m, expected_m, overlap_args, max_block_n, recipe_a, recipe_b)
    with invariant_if(batch_invariant_or_deterministic()):
        deep_gemm.m_grouped_fp8_gemm_nt_masked(
            lhs, rhs, out, masked_m, expected_m, recipe_a=recipe_a, recipe_b=recipe_b
        )
    return None


def _contiguous(
    own: Function,
    lhs: Operand,
    rhs: Operand,
    out: Tensor,
    m_indices: Tensor,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
) -> None:
    if not _takes(rhs):
        own(lhs, rhs, out, m_indices, recipe_a, recipe_b)
        return
    with invariant_if(batch_invariant_or_deterministic()):
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
            lhs, rhs, out, m_indices, recipe_a=recipe_a, recipe_b=recipe_b
        )


def _dense(own: Function, lhs: Operand, rhs: Operand, out: Tensor, recipe: Recipe = None) -> None:
    if not _takes(rhs):
        own(lhs, rhs, out, recipe)
        return
    with invariant_if(batch_invariant_or_deterministic()):
        deep_gemm.fp8_gemm_nt(lhs, rhs, out, recipe=recipe)


@contextlib.contextmanager
def _limit_sms(own: Function, num_sms: int | None) -> Iterator[None]:
    """SGLang keeps some SMs free for communication that overlaps the products."""
    with own(num_sms), contextlib.nullcontext() if num_sms is None else config(num_sms=num_sms):
        yield


def _tma_aligned(own: Function, sf: Tensor) -> Any:
    """DeepGEMM compiles a kernel for each width of scales."""
    return own(sf) if why_not_here() else deep_gemm.get_mn_major_tma_aligned_tensor(sf)


def install() -> None:
    hooks: dict[str, Function] = {
        "quantization.fp8_utils.dispatch_w8a8_block_fp8_linear": _dispatch_block_linear,
        "quantization.fp8_utils.dispatch_w8a8_mxfp8_linear": _dispatch_mxfp8_linear,
        "quantization.fp8_utils.resolve_mxfp8_dense_gemm_backend": _resolve_mxfp8_backend,
        "quantization.fp8.Fp8LinearMethod.process_weights_after_loading_block_quant": _process_block_weights,
        # The warm-up compile starts inside these three, so it never does.
        "deep_gemm_wrapper.entrypoint.grouped_gemm_nt_f8f8bf16_masked": _masked,
        "deep_gemm_wrapper.entrypoint.grouped_gemm_nt_f8f8bf16_contig": _contiguous,
        "deep_gemm_wrapper.entrypoint.gemm_nt_f8f8bf16": _dense,
        "deep_gemm_wrapper.entrypoint.configure_deep_gemm_num_sms": _limit_sms,
    }
    if hasattr(deep_gemm_wrapper, "get_mn_major_tma_aligned_tensor"):  # only where DeepGEMM can run
        hooks["deep_gemm_wrapper.entrypoint.get_mn_major_tma_aligned_tensor"] = _tma_aligned
    for target, hook in hooks.items():
        HookRegistry.register(f"sglang.srt.layers.{target}", hook, HookType.AROUND)
