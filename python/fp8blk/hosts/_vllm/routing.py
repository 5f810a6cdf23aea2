# mypy: disable-error-code="import-not-found"
"""Takes a layer of experts from its router on, if no tokens move between ranks and the routing is plain."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import MoEPrepareAndFinalizeNoDPEPModular
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExpertsOrder

from ..._ops.moe import moe
from ..._ops.route import route
from ..._ops.routed_moe import routed_moe
from .._terms import invariant_if, runs_natively
from .experts import Fp8blkExperts

# With more, cuBLAS multiplies by the router's weight faster.
_MOST_TOKENS_FOR_ROUTED_MOE = 128


def _routing(router: Any) -> dict[str, Any] | None:
    """`route`'s keywords, or None for a router that does more: a subclass may do anything."""
    kind = type(router)
    if kind not in (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter):
        return None
    if any(x is not None for x in (router.eplb_state, router.capture_fn, router._routing_replay_out)):
        return None
    if router.global_num_experts > 1024 or max(router.top_k, getattr(router, "num_expert_group", 1)) > 32:
        return None  # the limits of `route`'s kernel
    keywords = {"scoring": router.scoring_func, "renormalize": router.renormalize}
    if kind is FusedTopKRouter:
        return keywords
    if router.num_fused_shared_experts or router.bias_vl is not None:
        return None
    keywords["bias"] = router.e_score_correction_bias
    if kind is FusedTopKBiasRouter:
        return keywords if router._hash_indices_table is None else None
    groups, experts = router.num_expert_group, router.global_num_experts
    if groups >= experts or experts % groups:
        return None
    return keywords | {"groups": groups, "top_groups": router.topk_group}


def _takes(runner: Any) -> bool:
    kernel, config = runner._quant_method.moe_kernel, runner.moe_config
    return (
        type(runner) is MoERunner
        and kernel is not None
        and isinstance(kernel.fused_experts, Fp8blkExperts)
        and type(kernel.prepare_finalize) is MoEPrepareAndFinalizeNoDPEPModular
        and (config.dp_size, config.pcp_size) == (1, 1)
        and not config.is_sequence_parallel
        and not runner._fse_fuse_gate
        and not runner.routed_experts.apply_router_weight_on_input
        and runs_natively()
    )


def _is_plain_product(gate: Any, x: Tensor) -> bool:
    return (
        type(gate) is GateLinear
        and gate.is_unquantized
        and gate.weight.dtype == x.dtype
        and gate.out_dtype in (None, x.dtype, torch.float32)
        and not gate.skip_bias_add
    )


def _routed_experts(runner: Any, x: Tensor, logits: Tensor, routing: dict[str, Any]) -> Tensor:
    layer, gate, router = runner.routed_experts, runner.gate, runner.router
    experts: Fp8blkExperts = layer.quant_method.moe_kernel.fused_experts
    weights, keywords = experts.arguments(layer.w13_weight, layer.w2_weight)
    keywords["expert_map"] = layer.expert_map
    keywords["routed_scaling_factor"] = getattr(router, "routed_scaling_factor", 1.0)
    routing["is_padding"] = get_moe_padding_mask(len(x))
    # The logits would depend on which of the two multiplies.
    is_invariant = envs.VLLM_BATCH_INVARIANT
    if len(x) <= _MOST_TOKENS_FOR_ROUTED_MOE and not is_invariant and _is_plain_product(gate, x):
        routing |= {"router_bias": gate.bias, "fp32_logits": gate.out_dtype == torch.float32}
        return routed_moe(x, gate.weight, *weights, router.top_k, **routing | keywords)
    if gate is not None:
        logits, _ = gate(x)
    with invariant_if(is_invariant):
        return moe(x, *weights, *route(logits, router.top_k, **routing), **keywords)


def install() -> None:
    forward = MoERunner._forward_impl

    def forward_from_router(
        runner: Any,
        hidden_states: Tensor,
        router_logits: Tensor,
        shared_experts_input: Tensor | None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        routing = _routing(runner.router) if _takes(runner) else None
        if routing is None:
            return forward(runner, hidden_states, router_logits, shared_experts_input, *args, **kwargs)
        shared = runner.shared_experts
        if shared is None:
            return _routed_experts(runner, hidden_states, router_logits, routing)
        is_on_another_stream = shared.maybe_forward_async(shared_experts_input)
        shared(shared_experts_input, SharedExpertsOrder.NO_OVERLAP)
        result = _routed_experts(runner, hidden_states, router_logits, routing)
        if is_on_another_stream:
            shared.wait()
        return shared.output, result

    MoERunner._forward_impl = forward_from_router
