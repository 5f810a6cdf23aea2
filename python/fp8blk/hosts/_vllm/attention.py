# mypy: disable-error-code="import-not-found"
"""Joins the heads' norms, the rotary embedding and the write to the KV cache into one launch.

vLLM cuts a model's graph at the write, and compiles the pieces apart. So this rewrite is made before the cut,
on the graph that Dynamo traced.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from vllm.compilation import backends
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name, direct_register_custom_op

from ..._ops.attention import HEAD_SIZES, ROTARY_MULTIPLE, rotate_and_cache
from .._terms import runs_natively
from .experts import Fp8blkExperts

_UPDATE, _ATTENTION = "vllm::unified_kv_cache_update", "vllm::unified_attention_with_output"
_PRODUCTS = ("fp8blk::linear", "fp8blk::gemm", "linear")
_JOINED = "vllm::fp8blk_rotate_and_cache"


def _writes_plainly(layer: Any, cache: Tensor, k: Tensor) -> bool:
    """Whether the layer's backend only copies each key and its value, side by side, into the slot."""
    return (
        layer.impl.do_kv_cache_update.__qualname__ == "FlashAttentionImpl.do_kv_cache_update"
        and layer.attn_type == "decoder"
        and cache.dtype == k.dtype
        and cache.dim() == 4
        and (cache.shape[1], cache.shape[3]) == (k.shape[1], 2 * k.shape[2])
    )


def _rotate_and_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer_name: LayerNameType,
    positions: Tensor,
    cos_sin: Tensor,
    interleaved: bool,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    norm_eps: float,
) -> Tensor:
    _, layer, cache, slots = get_attention_context(_resolve_layer_name(layer_name))
    is_joined = slots is not None and _writes_plainly(layer, cache, k)
    rotation = (positions[: len(q)], cos_sin, interleaved, q_weight, k_weight, norm_eps)
    rotate_and_cache(q, k, v, *rotation, *((cache, slots) if is_joined else (None, None)))
    if slots is not None and not is_joined:
        layer.impl.do_kv_cache_update(layer, k, v, cache, slots)
    return k.new_empty(0)  # attention takes this, which keeps the two in order


def _name(node: object) -> str:
    """Of the op or the method that a node calls."""
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return ""
    packet = getattr(node.target, "overloadpacket", node.target)
    return str(getattr(packet, "_qualified_op_name", None) or getattr(packet, "__name__", packet))


def _example(node: Node) -> Any:
    return node.meta["example_value"]


def _sole_reader(node: Node) -> bool:
    return sum(_name(user) not in ("size", "aten::sym_size") for user in node.users) == 1


def _behind_views(node: Any, views: tuple[str, ...] = ("view",)) -> Any:
    """The tensor that was viewed, as long as nothing else reads it on the way. Otherwise None."""
    while _sole_reader(node) and _name(node) in views:
        node = node.args[0]
    return node if _sole_reader(node) else None


def _input(node: Any) -> Node | None:
    """The model's parameter or buffer, or its argument, that a node is."""
    while _name(node) in ("_get_data_attr", "detach"):
        node = node.args[0]
    return node if isinstance(node, Node) and node.op == "placeholder" else None


@dataclass(frozen=True)
class _Heads:
    """The queries or the keys on their way into the rotary embedding."""

    projected: Node
    norm: Any = None
    weight: Node | None = None
    eps: float = 0.0


def _find_heads(node: Node, head_size: int) -> _Heads | None:
    source, norm = _behind_views(node), None
    if _name(source) == "vllm_ir::rms_norm":
        norm, source = source, _behind_views(source.args[0])
    # The op writes in place. A part of a product's result is memory that nothing else can know of.
    if _name(source) != "getitem" or _name(source.args[0]) != "split":
        return None
    if _name(_behind_views(source.args[0].args[0], ("view", "reshape", "to"))) not in _PRODUCTS:
        return None
    if norm is None:
        return _Heads(source)
    _, weight, eps, *variance_size = norm.args
    weight = _input(weight)
    if weight is None or any(variance_size) or norm.kwargs or not isinstance(eps, float):
        return None
    fits = _example(weight).shape == (head_size,) and _example(weight).dtype == _example(source).dtype
    return _Heads(source, norm, weight, eps) if fits else None


def _join(update: Any) -> None:
    attention = next(iter(update.users), None)
    if attention is None or _name(attention) != _ATTENTION or update.kwargs:
        return
    q, (k, v, layer_name) = attention.args[0], update.args
    if (
        _name(k) != "view"
        or set(k.users) != {update, attention}
        or _example(k).shape[1:] != _example(v).shape[1:]
    ):
        return
    rotated = [_behind_views(q), _behind_views(k.args[0])]
    if any(_name(item) != "getitem" or item.args[1] != index for index, item in enumerate(rotated)):
        return
    rotary = rotated[0].args[0]
    if _name(rotary) != "vllm_ir::rotary_embedding" or rotated[1].args[0] is not rotary or rotary.kwargs:
        return
    positions, *given, head_size, cos_sin, is_neox = rotary.args
    queries, keys = (_find_heads(node, head_size) for node in given)
    if (
        queries is None
        or keys is None
        or (queries.norm is None, queries.eps) != (keys.norm is None, keys.eps)
        or head_size not in HEAD_SIZES
        or head_size != _example(k).shape[-1]
        or _example(k).element_size() != 2
        or _input(cos_sin) is None
        or _example(cos_sin).dtype != _example(k).dtype
        or _example(cos_sin).shape[1] % ROTARY_MULTIPLE
        or (_example(positions).dim(), _example(positions).dtype) != (1, torch.int64)
    ):
        return

    for item, node, heads in zip(rotated, given, (queries, keys), strict=True):
        item.replace_all_uses_with(node)
        update.graph.erase_node(item)
        if heads.norm is not None:
            heads.norm.replace_all_uses_with(heads.norm.args[0])
            update.graph.erase_node(heads.norm)
    update.graph.erase_node(rotary)
    update.target = torch.ops.vllm.fp8blk_rotate_and_cache
    rotation = (positions, _input(cos_sin), not is_neox, queries.weight, keys.weight, queries.eps)
    update.args = (q, k, v, layer_name, *rotation)


def join_attention_inputs(module: GraphModule) -> None:
    nodes = list(module.graph.nodes)
    # A model without a layer of ours stays exactly as it was.
    has_ours = Fp8blkExperts.in_use or any(_name(node).startswith("fp8blk::") for node in nodes)
    if has_ours and runs_natively():
        for node in nodes:
            if _name(node) == _UPDATE:
                _join(node)
        module.recompile()


def install() -> None:
    direct_register_custom_op(
        _JOINED.removeprefix("vllm::"),
        _rotate_and_cache,
        mutates_args=["q", "k"],
        fake_impl=lambda q, k, *_: k.new_empty(0),
    )
    split_graph = backends.split_graph

    def split_joined_graph(graph: GraphModule, splitting_ops: list[str]) -> Any:
        if _UPDATE in splitting_ops and _ATTENTION in splitting_ops:
            join_attention_inputs(graph)
        return split_graph(graph, [*splitting_ops, _JOINED])

    backends.split_graph = split_joined_graph
