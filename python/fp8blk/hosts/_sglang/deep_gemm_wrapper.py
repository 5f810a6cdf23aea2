# mypy: disable-error-code="import-not-found"
"""SGLang's wrapper of DeepGEMM, which its experts use behind an exchange of tokens."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.quantization.mxfp8_input import batch_invariant_or_deterministic
from torch import Tensor

from ..._config import config
from .. import deep_gemm
from .._terms import invariant_if, why_not_here

Function = Callable[..., Any]
Operand = Sequence[Tensor]
Recipe = Sequence[int] | None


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


_ENTRYPOINT = "layers.deep_gemm_wrapper.entrypoint"
HOOKS: dict[str, Function] = {
    # The warm-up compile starts inside these three, so it never does.
    f"{_ENTRYPOINT}:grouped_gemm_nt_f8f8bf16_masked": _masked,
    f"{_ENTRYPOINT}:grouped_gemm_nt_f8f8bf16_contig": _contiguous,
    f"{_ENTRYPOINT}:gemm_nt_f8f8bf16": _dense,
    f"{_ENTRYPOINT}:configure_deep_gemm_num_sms": _limit_sms,
}
if hasattr(deep_gemm_wrapper, "get_mn_major_tma_aligned_tensor"):  # only where DeepGEMM can run
    HOOKS[f"{_ENTRYPOINT}:get_mn_major_tma_aligned_tensor"] = _tma_aligned
