"""Reading and adding the nodes of Inductor's graph."""

import operator
from collections.abc import Callable
from typing import Any

from torch._guards import detect_fake_mode
from torch.fx import Graph, Node, map_arg

from .._ops.registry import defaults_of
from . import patterns
from .patterns import aten, value


def by_name(call: Any) -> dict[str, Any]:
    defaults = defaults_of(call.target)
    return defaults | dict(zip(defaults, call.args, strict=False)) | call.kwargs


def add_call(graph: Graph, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """A new call, with the fake result that Inductor expects of every node."""
    node = graph.call_function(target, args, kwargs)
    fake_args, fake_kwargs = map_arg((args, kwargs), value)
    with detect_fake_mode([value(source) for source in node.all_input_nodes]):  # type: ignore[union-attr]
        node.meta["val"] = target(*fake_args, **fake_kwargs)
    return node


def results_of(graph: Graph, call: Node) -> list[Node]:
    return [add_call(graph, operator.getitem, call, index) for index in range(len(value(call)))]


def result_of(call: Node, index: int) -> Node | None:
    """The node that takes this one of the call's results, if the graph has one."""
    items = (item for item in call.users if item.target is operator.getitem)
    return next((item for item in items if item.args[1] == index), None)


def _size(graph: Graph, node: Node, dim: int) -> Node | int:
    size = value(node).shape[dim]
    if isinstance(size, int):
        return size
    for given in graph.find_nodes(op="placeholder"):  # asking `node` would keep it in the graph
        for own_dim, own_size in enumerate(getattr(given.meta.get("val"), "shape", ())):
            if patterns.same_sizes([own_size], [size]):
                return add_call(graph, aten.sym_size.int, given, own_dim)
    return add_call(graph, aten.sym_size.int, node, dim % value(node).dim())


def take_sizes_from_inputs(graph: Graph) -> None:
    """A step whose result is asked for its size would stay in the graph after it is replaced."""
    for asked in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        with graph.inserting_before(asked):
            size = _size(graph, *asked.args)
        if isinstance(size, Node):
            asked.replace_all_uses_with(size)
            graph.erase_node(asked)


def with_rows_of(graph: Graph, node: Node, like: Node | None) -> Node:
    """`node` with the leading dimensions of `like`, or as a matrix."""
    if like is None:
        fits = value(node).dim() == 2
    else:
        fits = patterns.same_sizes(value(node).shape[:-1], value(like).shape[:-1])
    if fits:
        return node
    leading = [-1] if like is None else [_size(graph, like, dim) for dim in range(value(like).dim() - 1)]
    return add_call(graph, aten.reshape.default, node, [*leading, _size(graph, node, -1)])
