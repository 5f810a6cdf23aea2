"""Joins a dense layer's four products, and what lies between them, into `_layer_chain`."""

from typing import Any

import torch
from torch.fx import Graph, Node

from .. import _config
from .._backends.gpu import architecture
from .._ops.layer_chain import layer_chain
from .._ops.registry import defaults_of
from .nodes import add_call, by_name, result_of, results_of, with_rows_of
from .patterns import readers, rows_behind, value

ops = torch.ops.fp8blk

# The chain's calls in order, each with the keywords that may differ from their defaults.
_CALLS = (
    (ops.linear.default, ("options",)),
    (ops.rms_norm_quantize.default, ("residual", "norm_eps")),
    (ops.gemm_silu_mul_quantize.default, ("options", "product_dtype")),
    (ops.gemm.default, ("options", "out_dtype")),
    (ops.rms_norm_quantize.default, ("residual", "norm_eps")),
    (ops.gemm.default, ("options", "out_dtype", "bias")),
)


def has_chain_kernel(device: torch.device, options: int) -> bool:
    settings = _config.options_of(options)
    is_native = settings.backend in ("auto", "native") and architecture(device) == "sm90"
    return is_native and not settings.batch_invariant


def _has_defaults(call: Any, free: tuple[str, ...]) -> bool:
    given, defaults = by_name(call), defaults_of(call.target)
    optional = (argument.name for argument in call.target._schema.arguments if argument.has_default_value())
    plain = {name: list(item) if isinstance(item, tuple) else item for name, item in given.items()}
    return all(plain[name] == defaults[name] for name in optional if name not in free)


def _sole_reader(*nodes: Node | None) -> Node | None:
    found = [readers(node) if node else set() for node in nodes]
    return next(iter(found[0])) if len(found[0]) == 1 and all(other == found[0] for other in found) else None


def _next_call(call: Node) -> Node | None:
    """The only reader of a product, or the only call that takes a quantizer's codes and scales, as `a`."""
    if isinstance(value(call), torch.Tensor):
        return _sole_reader(call)
    items = result_of(call, 0), result_of(call, 1)
    reader = _sole_reader(*items)
    return reader if reader and reader.args[:2] == items else None


def _chain_from(first: Node) -> list[Node] | None:
    calls: list[Node] = []
    for target, free in _CALLS:
        call = _next_call(calls[-1]) if calls else first
        if call is None or call.target is not target or not _has_defaults(call, free):
            return None
        calls.append(call)
    return calls


def _other_term(norm: Node, product: Node) -> Node | None:
    """What the norm adds to the product."""
    terms = [by_name(norm)[name] for name in ("x", "residual")]
    others = [term for term in terms if term is None or rows_behind(term) is not product]
    return others[0] if len(others) == 1 else None


def _agree(calls: list[Node]) -> bool:
    """On one dtype, one epsilon and one set of options, with plain FP8 weights."""
    given = [by_name(call) for call in calls]
    products = [arguments for arguments in given if "w" in arguments]
    dtypes = {value(calls[0]).dtype, given[2]["product_dtype"], given[3]["out_dtype"], given[5]["out_dtype"]}
    return (
        len(dtypes) == len({arguments["options"] for arguments in products}) == 1
        and given[1]["norm_eps"] == given[4]["norm_eps"]
        and all((value(p["w"]).dim(), value(p["w"]).dtype) == (2, torch.float8_e4m3fn) for p in products)
        and has_chain_kernel(value(calls[0]).device, given[0]["options"])
    )


def join_layer_chain(graph: Graph, first: Node) -> None:
    """`first` is a call of `linear`."""
    calls = _chain_from(first)
    if calls is None or not _agree(calls):
        return
    _, mlp_norm, gate_up, down, qkv_norm, qkv = calls
    residual, middle, total = _other_term(mlp_norm, first), result_of(mlp_norm, 2), result_of(qkv_norm, 2)
    if (
        residual is None
        or _sole_reader(middle) is not qkv_norm
        or rows_behind(_other_term(qkv_norm, down)) is not middle
    ):
        return

    def operands(call: Node, *names: str) -> list[Any]:
        return [by_name(call)[name] for name in names or ("w", "w_scales")]

    x, options = operands(first, "x", "options")
    others = [residual, *operands(first), *operands(mlp_norm, "weight"), *operands(gate_up), *operands(down)]
    others += [*operands(qkv_norm, "weight"), *operands(qkv, "w", "w_scales", "bias")]
    # The op stands where all of its operands are made, which must be before any of its results is read.
    place = max(node for node in (first, *others) if node is not None)
    is_read_early = total is not None and any(reader <= place for reader in total.users)
    if is_read_early or any(node.is_impure() for node in graph.nodes if first < node < qkv):
        return
    with graph.inserting_before(place.next):
        arguments = (with_rows_of(graph, x, None), *others, *operands(mlp_norm, "norm_eps"), options)
        results = results_of(graph, add_call(graph, layer_chain, *arguments))
    for old, new in zip((qkv, total), results, strict=True):
        if old is not None:
            old.replace_all_uses_with(new)
    graph.eliminate_dead_code()
