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
from ..._fusion.patterns import RmsNorm, value
from ..._fusion.rewrites import fuse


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
    total = next((item for item in call.users if item.args[1] == 1), None)
    return RmsNorm(node, terms, total, weight, eps) if patterns.is_plain_sum(value(call)[1], terms) else None


class FusionPass(InductorPass):
    def __call__(self, graph: Graph) -> None:
        stable_topological_sort(graph)  # vLLM's own passes leave that to the end
        graph.eliminate_dead_code()
        fuse(graph, _find_norm)

    def uuid(self) -> Any:
        return self.hash_source(FusionPass, _find_norm, repr(rewrites_id()))


def install() -> None:
    configure = PostGradPassManager.configure

    def configure_with_fusion(manager: Any, *args: Any, **kwargs: Any) -> None:
        configure(manager, *args, **kwargs)
        if not envs.VLLM_BATCH_INVARIANT:  # the fused norm makes no such promise
            manager.add(FusionPass())  # last, so that a norm that vLLM can join to an all-reduce stays there

    PostGradPassManager.configure = configure_with_fusion
