"""Shares and fuses quantizers, splitting `linear` into `quantize` and `gemm` where that allows it."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from .._backends.choice import leaves_activations_unquantized
from .._formats import activation_group
from ..nn._experts import FUSED_GROUP_SIZES
from . import patterns
from .layer_chain import join_layer_chain
from .nodes import add_call, by_name, results_of, with_rows_of
from .patterns import RmsNorm, SiluMul, aten, value

ops = torch.ops.fp8blk

FindNorm = Callable[[Node], RmsNorm | None]


def _sole_producer(
    x: Node, group_size: int, consumers: list[Node], find_norm: FindNorm
) -> RmsNorm | SiluMul | None:
    """What can be fused into x's quantizer. A result that anything else reads would be computed twice."""
    rows = patterns.rows_behind(x)
    norm = find_norm(rows) if group_size != -1 else None  # the fused norm has no kernel for whole rows
    producer = norm or patterns.find_silu_mul(rows)
    if producer and group_size in FUSED_GROUP_SIZES and patterns.readers(producer.result) <= set(consumers):
        return producer
    return None


def _quantize(
    graph: Graph, x: Node, producer: RmsNorm | SiluMul | None, like: Node | None, **keywords: Any
) -> list[Node]:
    """Codes and scales of x, with the leading dimensions of `like`."""
    if not isinstance(producer, RmsNorm):
        op, source = (ops.silu_mul_quantize, producer.gate_up) if producer else (ops.quantize, x)
        return results_of(graph, add_call(graph, op.default, with_rows_of(graph, source, like), **keywords))

    first, *residual = (with_rows_of(graph, term, like) for term in producer.terms)
    op = ops.rms_norm_quantize
    codes, scales, total = results_of(
        graph,
        add_call(graph, op.default, first, producer.weight, *residual, norm_eps=producer.eps, **keywords),
    )
    if producer.total is not None:
        total = with_rows_of(graph, total, producer.terms[0])
        for view in list(producer.total.users):  # vLLM's own passes put one right after the addition
            if (
                view < total
                and patterns.rows_behind(view) is producer.total
                and all(r > total for r in view.users)
            ):
                total.append(view)
        # Earlier readers keep the addition. Usually they are only the norm's own steps, which are now dead.
        producer.total.replace_all_uses_with(total, delete_user_cb=lambda user: user > total)
    return [codes, scales]


def _sharers(graph: Graph, op: Any, key: Callable[[dict[str, Any]], Any]) -> list[list[Node]]:
    """The op's calls, in order, grouped by their key. A call whose key is None is left out."""
    groups = defaultdict(list)
    for call in graph.find_nodes(op="call_function", target=op.default):
        if (own_key := key(by_name(call))) is not None:
            groups[own_key].append(call)
    return list(groups.values())


def _linear_key(given: dict[str, Any]) -> Any:
    k = value(given["w"]).shape[-1]
    if given["input_scale"] is not None or value(given["w"]).dim() != 2 or (isinstance(k, int) and k == 0):
        return None
    if leaves_activations_unquantized(given["options"], value(given["w"]).device):
        return None
    group_size, scale_format = activation_group(value(given["w"]), given["block_size"]), given["scale_format"]
    if group_size != given["block_size"][1] and scale_format == "ue8m0":
        scale_format = "pow2"  # the same values; `gemm` takes packed scales only for groups of bk
    return patterns.rows_behind(given["x"]), group_size, scale_format


def _rewrite_linears(graph: Graph, calls: list[Node], find_norm: FindNorm) -> bool:
    x, group_size, scale_format = _linear_key(by_name(calls[0]))
    producer = _sole_producer(x, group_size, calls, find_norm)
    if producer is None and len(calls) == 1:
        return False
    with graph.inserting_before(calls[0]):
        a, a_scales = _quantize(graph, x, producer, None, group_size=group_size, scale_format=scale_format)
    for call in calls:
        given = by_name(call)
        operands = (a, a_scales, given["w"], given["w_scales"], given["bias"])
        keywords = {
            "block_size": given["block_size"],
            "out_dtype": value(call).dtype,
            "options": given["options"],
        }
        with graph.inserting_before(call):
            product = with_rows_of(
                graph, add_call(graph, ops.gemm.default, *operands, **keywords), given["x"]
            )
        call.replace_all_uses_with(product)
        graph.erase_node(call)
    return True


def _rewrite_quantizers(graph: Graph, calls: list[Node], find_norm: FindNorm) -> bool:
    keywords = by_name(calls[0])
    x = keywords.pop("x")
    producer = _sole_producer(x, keywords["group_size"], calls, find_norm)
    # Results that the caller gets must not become one tensor.
    items = [item for call in calls for item in call.users]
    is_returned = any(reader.op == "output" for item in items for reader in patterns.readers(item))
    if (producer is None) if len(calls) == 1 else is_returned:
        return False
    with graph.inserting_before(calls[0]):
        results = _quantize(graph, x, producer, x, **keywords)
    for item in items:
        item.replace_all_uses_with(results[item.args[1]])  # type: ignore[index]
        graph.erase_node(item)
    for call in calls:
        graph.erase_node(call)
    return True


def _join_product_and_activation(graph: Graph, call: Node) -> bool:
    """For a `silu_mul_quantize` of a `gemm` that nothing else reads."""
    given = by_name(call)
    product = patterns.rows_behind(given["x"])
    if product.target is not ops.gemm.default or value(given["x"]).dim() != 2:
        return False
    operands = by_name(product)
    usual = {"masked_m": None, "eps": 1e-10, "group_size": operands["block_size"][1]}
    if any(given[name] != usual[name] for name in usual) or patterns.readers(product) != {call}:
        return False
    del operands["out_dtype"]
    tensors = [operands.pop(name) for name in ("a", "a_scales", "w", "w_scales", "bias")]
    storage = {name: given[name] for name in given if name not in ("x", *usual)}
    with graph.inserting_before(product):  # a later step may write into its operands
        op, dtype = ops.gemm_silu_mul_quantize.default, value(product).dtype
        call.replace_all_uses_with(add_call(graph, op, *tensors, product_dtype=dtype, **operands, **storage))
    graph.erase_node(call)
    return True


def _spell_out_dtypes(graph: Graph) -> None:
    """Tracing drops a dtype that is the default, and an AOTInductor package without it does not load."""
    for call in graph.nodes:
        if getattr(call.target, "namespace", None) == "fp8blk":
            for name, given in by_name(call).items():
                if isinstance(given, torch.dtype):
                    call.update_kwarg(name, given)


def fuse(graph: Graph, find_norm: FindNorm = patterns.find_rms_norm) -> None:
    """`find_norm` is for a host whose graphs have norms as ops of its own."""
    # Export adds these to every cast. They would count as readers, and Inductor drops them later anyway.
    for check in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(check)
    quantizers = _sharers(graph, ops.quantize, lambda given: tuple(given.values()))
    changes = [_rewrite_quantizers(graph, calls, find_norm) for calls in quantizers]
    changes += [
        _rewrite_linears(graph, calls, find_norm) for calls in _sharers(graph, ops.linear, _linear_key)
    ]
    if any(changes):
        graph.eliminate_dead_code()  # or the steps that were replaced would count as readers
    activations = graph.find_nodes(op="call_function", target=ops.silu_mul_quantize.default)
    changes += [_join_product_and_activation(graph, call) for call in activations]
    if any(changes):
        graph.eliminate_dead_code()
    for call in graph.find_nodes(op="call_function", target=ops.linear.default):
        join_layer_chain(graph, call)
    graph.lint()
    _spell_out_dtypes(graph)
