"""Recognizes RMSNorm and SiLU·mul in Inductor's graph of ATen ops, however their casts are placed."""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._ops.expectations import FLOAT_DTYPES

aten = torch.ops.aten

_CAST = torch.ops.prims.convert_element_type.default
_RESHAPES = (aten.reshape.default, aten.view.default, aten._unsafe_view.default)
_ADDS = (aten.add.Tensor, aten.add.Scalar)


def value(node: Node) -> Any:
    return node.meta["val"]


def _is_call(node: object, *targets: object) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target in targets


def _arguments(node: object, *targets: object) -> tuple[Any, ...]:
    """Those of a call to one of the targets, or none. A keyword, such as add's alpha, is another formula."""
    return node.args if isinstance(node, Node) and _is_call(node, *targets) and not node.kwargs else ()


def _either_order(node: object, *targets: object) -> Iterator[tuple[Any, Any]]:
    if len(operands := _arguments(node, *targets)) == 2:
        yield operands[0], operands[1]
        yield operands[1], operands[0]


def _is_float(node: object) -> bool:
    return isinstance(node, Node) and isinstance(value(node), Tensor) and value(node).dtype in FLOAT_DTYPES


def same_sizes(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(
        statically_known_true(a == b) for a, b in zip(first, second, strict=True)
    )


def _uncast(node: Any) -> Any:
    while _is_call(node, _CAST) and _is_float(node) and _is_float(node.args[0]):
        node = node.args[0]
    return node


def _unwidened(node: Any) -> Any:
    """The narrowest tensor that holds the same values."""
    while _is_call(node, _CAST) and value(node).dtype == torch.float32 and _is_float(node.args[0]):
        node = node.args[0]
    return node


def rows_behind(node: Any) -> Node:
    """The tensor whose leading dimensions alone were reshaped to give this one."""
    while _is_call(node, *_RESHAPES) and same_sizes(value(node.args[0]).shape[-1:], value(node).shape[-1:]):
        node = node.args[0]
    return node


def readers(node: Node) -> set[Node]:
    """The nodes that read its values, directly or through casts and reshapes."""
    return {
        reader
        for user in node.users
        if not _is_call(user, aten.sym_size.int)
        for reader in (readers(user) if _is_call(user, _CAST, *_RESHAPES) else {user})
    }


@dataclass(frozen=True)
class RmsNorm:
    """`terms` is the norm's input, or two tensors whose sum it is. `total` is that sum, if a node has it."""

    result: Node
    terms: tuple[Node, ...]
    total: Node | None
    weight: Node
    eps: float


def is_norm_weight(weight: Any, x: Node) -> bool:
    """A weight that is computed, such as Gemma's 1 + w, would need a kernel of its own."""
    return (
        _is_float(x)
        and _is_float(weight)
        and weight.op in ("placeholder", "get_attr")
        and value(x).dim() > 0
        and same_sizes(value(weight).shape, value(x).shape[-1:])
    )


def _squared(node: Any) -> Any:
    power, product = _arguments(node, aten.pow.Tensor_Scalar), _arguments(node, aten.mul.Tensor)
    if power and power[1] == 2:
        return power[0]
    return product[0] if product and _unwidened(product[0]) is _unwidened(product[1]) else None


def _epsilon_of_inverse_rms(node: Any, x: Node) -> float | None:
    """The eps of `rsqrt(mean(x**2, -1, keepdim=True) + eps)`, if that is what the node is."""
    for total in _arguments(_uncast(node), aten.rsqrt.default):
        for mean, eps in _either_order(_uncast(total), *_ADDS):
            reduction = _arguments(_uncast(mean), aten.mean.dim)
            if (
                isinstance(eps, (int, float))
                and 0 <= eps <= 1
                and len(reduction) == 3
                and reduction[1] in ([-1], [value(x).dim() - 1])
                and reduction[2]
                and _unwidened(_squared(_uncast(reduction[0]))) is x
            ):
                return float(eps)
    return None


def find_rms_norm(node: Node) -> RmsNorm | None:
    result = _uncast(node)
    for normalized, weight in _either_order(result, aten.mul.Tensor):
        for x, inverse_rms in _either_order(_uncast(normalized), aten.mul.Tensor):
            x, weight = _unwidened(x), _unwidened(weight)
            if is_norm_weight(weight, x) and (eps := _epsilon_of_inverse_rms(inverse_rms, x)) is not None:
                return norm_of(result, x, weight, eps)
    return None


def is_plain_sum(total: Tensor, terms: Sequence[Any]) -> bool:
    """Whether `rms_norm_quantize` can make this sum: no broadcast, no promotion, the same strides."""
    packed = all(
        statically_known_true(total.shape[dim] == 1)
        or statically_known_true(total.stride(dim) == math.prod(total.shape[dim + 1 :]))
        for dim in range(total.dim())
    )
    return packed and all(
        _is_float(term) and value(term).dtype == total.dtype and same_sizes(value(term).shape, total.shape)
        for term in terms
    )


def norm_of(result: Node, x: Node, weight: Node, eps: float) -> RmsNorm:
    """With the residual addition that makes x, if there is one."""
    terms = _arguments(x, aten.add.Tensor)
    if terms and is_plain_sum(value(x), terms):
        return RmsNorm(result, terms, x, weight, eps)
    return RmsNorm(result, (x,), None, weight, eps)


def _silu_input(node: Any) -> Any:
    """x, if the node is `x * sigmoid(x)` or `x / (1 + exp(-x))`."""
    for x, sigmoid in _either_order(node, aten.mul.Tensor):
        if any(
            _unwidened(inner) is _unwidened(x) for inner in _arguments(_uncast(sigmoid), aten.sigmoid.default)
        ):
            return _unwidened(x)
    if quotient := _arguments(node, aten.div.Tensor):
        for decay, one in _either_order(quotient[1], *_ADDS):
            for negated in _arguments(decay, aten.exp.default):
                if one == 1 and _arguments(negated, aten.neg.default) == quotient[:1]:
                    return _unwidened(quotient[0])
    return None


def _half_of(node: Any, half: int) -> Node | None:
    """The tensor whose first or second half, along the last dimension, the node is."""
    if not _is_float(node) or value(node).dim() == 0:
        return None
    width = value(node).shape[-1]
    if item := _arguments(node, operator.getitem):
        split = _arguments(item[0], aten.split.Tensor, aten.split_with_sizes.default)
        if not split or len(value(item[0])) != 2 or item[1] != half:
            return None
        whole = split[0]
    elif len(cut := _arguments(node, aten.slice.Tensor)) == 4:
        whole, start = cut[0], value(cut[2]) if isinstance(cut[2], Node) else cut[2] or 0
        if not any(statically_known_true(start == at) for at in ((0,), (width, -width))[half]):
            return None
    else:
        return None
    return whole if same_sizes(value(whole).shape, (*value(node).shape[:-1], 2 * width)) else None


@dataclass(frozen=True)
class SiluMul:
    result: Node
    gate_up: Node


def find_silu_mul(node: Node) -> SiluMul | None:
    """Only on two halves of one tensor: to join separate ones would move more bytes than fusing saves."""
    result = _uncast(node)
    for activated, up in _either_order(result, aten.mul.Tensor):
        whole = _half_of(_silu_input(_uncast(activated)), 0)
        if whole is not None and whole is _half_of(_unwidened(up), 1):
            return SiluMul(result, whole)
    return None
