# mypy: disable-error-code="import-not-found"
"""vLLM's experts. vLLM routes the tokens, moves them between ranks and adds the shared experts."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym, kFp8Static128BlockSym

from ..._ops.gemm import masked_gemm
from ..._ops.moe import moe
from ..._ops.quantize import silu_mul_quantize
from ...nn._experts import FUSED_GROUP_SIZES
from .. import deep_gemm
from .._terms import invariant_if, why_not_here

Shapes = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]
_NO_WORKSPACE = (0,)


class _Experts(mk.FusedMoEExpertsModular):
    @staticmethod
    def is_supported_config(cls: Any, moe_config: Any, *scheme: Any) -> tuple[bool, str | None]:
        if moe_config.has_bias:
            return False, "kernel does not support biases"
        if (
            moe_config.swiglu_limit is not None
            or moe_config.swiglu_alpha not in (None, 1)
            or moe_config.swiglu_beta not in (None, 0)
        ):
            return False, "kernel does not support a clamped or shifted activation"
        verdict: tuple[bool, str | None] = mk.FusedMoEExperts.is_supported_config(cls, moe_config, *scheme)
        return verdict

    @staticmethod
    def _supports_current_device() -> bool:
        return not why_not_here()

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return False

    @staticmethod
    def _supports_batch_invariance() -> bool:
        return True


class Fp8blkExperts(_Experts):
    """`fp8blk.moe` on unquantized tokens `[T, H]`."""

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.Standard

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return (
            weight_key is not None
            and activation_key is not None
            and weight_key.dtype == activation_key.dtype == torch.float8_e4m3fn
            and not activation_key.scale.static
            and weight_key.scale.group_shape.row > 0
            and weight_key.scale.group_shape.col in FUSED_GROUP_SIZES
        )

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return activation in (MoEActivation.SILU, MoEActivation.GELU)

    @staticmethod
    def _supports_parallel_config(parallel: Any) -> bool:
        """The exchanges that carry unquantized tokens."""
        return bool(
            not parallel.use_all2all_kernels
            or parallel.use_ag_rs_all2all_kernels
            or parallel.use_deepep_ht_kernels
        )

    @property
    def expects_unquantized_inputs(self) -> bool:
        return True

    def router_weight_application(self) -> Any:
        return mk.RouterWeightApplication.GEMM1

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any, **__: Any) -> Shapes:
        return _NO_WORKSPACE, _NO_WORKSPACE, (M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        *,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        if expert_map is not None:  # padding's -1 must not be read as the map's last entry
            in_range = topk_ids.clamp(0, len(expert_map) - 1)
            topk_ids = torch.where(in_range == topk_ids, expert_map[in_range], -1)
        with invariant_if(envs.VLLM_BATCH_INVARIANT):
            result = moe(
                hidden_states,
                w1,
                self.w1_scale,
                w2,
                self.w2_scale,
                topk_ids,
                topk_weights,
                block_size=tuple(self.block_shape),
                activation=activation.value,
                apply_router_weight_on_input=apply_router_weight_on_input,
            )
        output.copy_(result)


class Fp8blkBatchedExperts(_Experts):
    """Two masked products on quantized tokens `[E, M, H]`, as the low-latency exchanges deliver them."""

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.BatchedExperts

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return bool(weight_key == kFp8Static128BlockSym and activation_key == kFp8Dynamic128Sym)

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return bool(activation == MoEActivation.SILU)

    @staticmethod
    def _supports_parallel_config(parallel: Any) -> bool:
        return True

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(
        self, M: int, N: int, K: int, topk: int, global_num_experts: int, local_num_experts: int, *_: Any
    ) -> Shapes:
        return _NO_WORKSPACE, _NO_WORKSPACE, (local_num_experts, M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        *,
        global_num_experts: int,
        a1q_scale: Tensor,
        expert_tokens_meta: Any,
        **_: Any,
    ) -> None:
        counts = expert_tokens_meta.expert_num_tokens
        expected = -(-topk_ids.numel() * self.num_dispatchers // global_num_experts) or 1
        with invariant_if(envs.VLLM_BATCH_INVARIANT):
            gate_up = masked_gemm(
                hidden_states,
                a1q_scale,
                w1,
                self.w1_scale,
                counts,
                expected_m=expected,
                out_dtype=output.dtype,
            )
            # Most of `output` is padding, which a copy would have to move too.
            deep_gemm.m_grouped_fp8_gemm_nt_masked(
                silu_mul_quantize(gate_up, masked_m=counts), (w2, self.w2_scale), output, counts, expected
            )
