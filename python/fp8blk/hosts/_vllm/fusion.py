# mypy: disable-error-code="import-not-found"
"""The rewrites of `enable_fusion`, as one of vLLM's compiler passes."""

import operator
from typing import Any

import torch
import vllm.ir.ops  # noqa: F401
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, Node
from vllm import envs
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.compilation.passes.pass_manager import PostGradPassManager

from ..._fusion import patterns
from ..._fusion.inductor_pass import rewrites_id
from ..._fusion.nodes import add_call, result_of, results_of, take_sizes_from_inputs
from ..._fusion.patterns import RmsNorm, value
from ..._fusion.rewrites import fuse
from ..._ops.quantize import rms_norm
from .._terms import runs_natively

_PRODUCTS = (torch.ops.fp8blk.linear.default, torch.ops.fp8blk.gemm.default)


def _find_norm(node: Node) -> RmsNorm | None:
    """While vLLM's passes run, its norms are still single ops."""
    call: Any = node.args[0] if node.target is operator.getitem and node.args[1] == 0 else node
    if call.target is torch.ops.vllm_ir.rms_norm.default:
        count = 1
    elif call.target is torch.ops.vllm_ir.fused_add_rms_norm.default:
        count = 2
    else:
        return patterns.find_rms_norm(node)
    terms, (weight, eps, *variance_size) = call.args[:count], call.args[count:]
    if any(variance_size) or call.kwargs or not patterns.is_norm_weight(weight, terms[0]):
        return None
    if count == 1:
        return patterns.norm_of(node, patterns.rows_behind(terms[0]), weight, eps)
    total = result_of(call, 1)
    return RmsNorm(node, terms, total, weight, eps) if patterns.is_plain_sum(value(call)[1], terms) else None


def _take_norms_before_experts(graph: Graph) -> None:
    """Between two of our kernels, Inductor's norm would keep the second from starting early."""
    for call in graph.find_nodes(op="call_function", target=torch.ops.vllm_ir.fused_add_rms_norm.default):
        normed = result_of(call, 0)
        norm = _find_norm(normed) if normed else None
        if norm is None or not any(patterns.rows_behind(term).target in _PRODUCTS for term in norm.terms):
            continue
        # Inductor would join any op of its own to the norm.
        if any(
            getattr(reader.target, "namespace", None) in ("aten", "prims")
            for reader in patterns.readers(norm.result)
        ):
            continue
        x, residual = norm.terms
        with graph.inserting_before(call):
            results = results_of(graph, add_call(graph, rms_norm, x, norm.weight, residual, norm.eps))
        for item in call.users:
            item.replace_all_uses_with(results[item.args[1]])
    graph.eliminate_dead_code()


class FusionPass(InductorPass):
    def __call__(self, graph: Graph) -> None:
        stable_topological_sort(graph)  # vLLM's own passes leave that to the end
        take_sizes_from_inputs(graph)
        graph.eliminate_dead_code()
        fuse(graph, _find_norm)
        if runs_natively():
            _take_norms_before_experts(graph)

    def uuid(self) -> Any:
        return self.hash_source(FusionPass, _find_norm, _take_norms_before_experts, repr(rewrites_id()))


def install() -> None:
    configure = PostGradPassManager.configure

    def configure_with_fusion(manager: Any, *args: Any, **kwargs: Any) -> None:
        configure(manager, *args, **kwargs)
        if not envs.VLLM_BATCH_INVARIANT:  # the fused norm makes no such promise
            manager.add(FusionPass())  # last, so that a norm that vLLM can join to an all-reduce stays there

    PostGradPassManager.configure = configure_with_fusion
