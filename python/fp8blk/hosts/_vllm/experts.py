# mypy: disable-error-code="import-not-found"
"""vLLM's experts. vLLM routes the tokens, moves them between ranks and adds the shared experts."""

import functools
import weakref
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
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kFp8Dynamic128Sym,
    kFp8Static128BlockSym,
    kFp8StaticChannelSym,
    kFp8StaticTensorSym,
)

from ..._activation import Activation
from ..._ops.gemm import masked_gemm
from ..._ops.moe import moe
from ..._ops.quantize import silu_mul_quantize
from ...nn._experts import FUSED_GROUP_SIZES
from .. import deep_gemm
from .._prepared import Prepared, prepare
from .._terms import invariant_if, why_not_here
from .reloading import may_rewrite_weights

Shapes = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]
_NO_WORKSPACE = (0,)
_PLAIN = {
    MoEActivation.GELU: "gelu",
    MoEActivation.GELU_TANH: "gelu_tanh",
    MoEActivation.RELU2_NO_MUL: "relu2",
}


class _Experts(mk.FusedMoEExpertsModular):
    @staticmethod
    def activation_for(
        kind: Any, limit: float | None, alpha: float | None, beta: float | None
    ) -> Activation | None:
        """What vLLM means by these, or None if fp8blk lacks it or vLLM's own kernels disagree on it."""
        shifted = Activation("silu", limit, 1.0 if alpha is None else alpha, beta or 0.0)
        if kind is MoEActivation.SWIGLUOAI_UNINTERLEAVE:
            return shifted if limit is not None else None
        if kind is MoEActivation.SILU:
            return shifted if shifted == Activation("silu", limit) else None
        return Activation(_PLAIN[kind]) if kind in _PLAIN and shifted == Activation() else None

    @staticmethod
    def is_supported_config(cls: Any, moe_config: Any, *scheme: Any) -> tuple[bool, str | None]:
        swiglu = (moe_config.swiglu_limit, moe_config.swiglu_alpha, moe_config.swiglu_beta)
        if cls.activation_for(moe_config.activation, *swiglu) is None:
            return (
                False,
                f"kernel does not support {moe_config.activation} with limit, alpha and beta {swiglu}",
            )
        verdict: tuple[bool, str | None] = mk.FusedMoEExperts.is_supported_config(cls, moe_config, *scheme)
        return verdict

    @functools.cached_property
    def activation_keywords(self) -> dict[str, Any]:
        """A model may give the limit, alpha and beta with its quantization, after the kernel was chosen."""
        given = self.activation_config
        activation = self.activation_for(
            self.moe_config.activation, given.clamp_limit, given.alpha, given.beta
        )
        if activation is None:
            raise ValueError(
                f"fp8blk has no {self.moe_config.activation} with {given}; name another --moe-backend"
            )
        return dict(
            zip(("activation", "swiglu_limit", "swiglu_alpha", "swiglu_beta"), activation, strict=True)
        )

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return True  # is_supported_config has checked it, together with its settings

    @staticmethod
    def _supports_current_device() -> bool:
        return not why_not_here()

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return True

    @staticmethod
    def _supports_batch_invariance() -> bool:
        return True


class Fp8blkExperts(_Experts):
    """`fp8blk.moe` on unquantized tokens `[T, H]`."""

    in_use: "weakref.WeakSet[Fp8blkExperts]" = weakref.WeakSet()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._prepared: Prepared | None = None
        self.in_use.add(self)

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.Standard

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        if weight_key is None or activation_key is None:
            return False
        if (weight_key.dtype, activation_key.dtype) != (torch.float8_e4m3fn,) * 2:
            return False
        if weight_key in (kFp8StaticTensorSym, kFp8StaticChannelSym):
            # `moe` finds a scale for each token, which is finer than a static one.
            return not (activation_key.scale.static and envs.VLLM_STRICT_QUANT_SCHEME)
        rows, columns = weight_key.scale.group_shape
        return not activation_key.scale.static and rows > 0 and columns in FUSED_GROUP_SIZES

    @staticmethod
    def _supports_expert_bias() -> bool:
        return True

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
        *,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        weights, keywords = self.arguments(w1, w2)
        keywords |= {"apply_router_weight_on_input": apply_router_weight_on_input, "expert_map": expert_map}
        with invariant_if(envs.VLLM_BATCH_INVARIANT):
            moe(hidden_states, *weights, topk_ids, topk_weights, out=output, **keywords)

    def process_weights_after_loading(self, layer: Any) -> None:
        # Load balancing moves experts between ranks, and would leave the wide blocks' scales behind.
        if self.block_shape is not None and not self.moe_config.moe_parallel_config.enable_eplb:
            self._prepared = prepare(
                layer, ["w13_weight", "w2_weight"], self.block_shape, may_rewrite_weights
            )

    def scales(self) -> tuple[Tensor, Tensor, tuple[int, int]]:
        """Those of both weights, and their block size."""
        if self._prepared:
            w13_scales, w2_scales = self._prepared.scales()
            return w13_scales, w2_scales, self._prepared.block_size
        if self.block_shape is not None:
            return self.w1_scale, self.w2_scale, tuple(self.block_shape)
        w13_scales, w2_scales = (scales.view(len(scales), -1, 1) for scales in (self.w1_scale, self.w2_scale))
        return w13_scales, w2_scales, (-1 if w2_scales.shape[1] == 1 else 1, -1)

    def arguments(
        self, w13: Tensor, w2: Tensor
    ) -> tuple[tuple[Tensor, Tensor, Tensor, Tensor], dict[str, Any]]:
        """The weights as `moe` takes them, and its keywords that are the same at every call."""
        w13_scales, w2_scales, block_size = self.scales()
        keywords = {"block_size": block_size, "w13_bias": self.w1_bias, "w2_bias": self.w2_bias}
        return (w13, w13_scales, w2, w2_scales), keywords | self.activation_keywords


class Fp8blkBatchedExperts(_Experts):
    """Two masked products on quantized tokens `[E, M, H]`, as the low-latency exchanges deliver them."""

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.BatchedExperts

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return bool(weight_key == kFp8Static128BlockSym and activation_key == kFp8Dynamic128Sym)

    @staticmethod
    def is_supported_config(cls: Any, moe_config: Any, *scheme: Any) -> tuple[bool, str | None]:
        if moe_config.has_bias:
            return False, "kernel does not support biases"
        return _Experts.is_supported_config(cls, moe_config, *scheme)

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
            activated = silu_mul_quantize(gate_up, masked_m=counts, **self.activation_keywords)
            deep_gemm.m_grouped_fp8_gemm_nt_masked(activated, (w2, self.w2_scale), output, counts, expected)
