"""Finds the layers whose weight other code reads instead of calling them. It would take codes for values.

The model may be on the meta device, and its inputs are unknown, so this reads the bytecode of its modules'
methods and hooks. It follows chains of attributes, such as `self.mixer.dt_proj.weight`.
"""

import contextlib
import dis
import enum
import functools
import inspect
import itertools
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

_WEIGHTS = frozenset(("weight", "gate_up_proj", "up_proj", "down_proj"))
_SAME_FOR_CODES = frozenset(("device", "is_cuda", "is_meta", "shape", "size", "ndim", "dim", "numel"))
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_WAYS_TO_CHILDREN = frozenset(("getattr", "children", "named_children", "_modules", "get_submodule"))


class Use(enum.IntEnum):
    RARELY_READS = 1
    """In training alone, under a setting that is off, or in a method that no forward pass calls."""
    READS = 2
    WRITES = 3


class _Chain(NamedTuple):
    """`a.b.c`, where `a` is `self` or unknown."""

    from_self: bool
    attributes: tuple[str, ...]
    is_called: bool
    conditions: tuple[tuple[str, ...], ...]
    """Chains from `self` that are true wherever this one is reached."""


class _Code(NamedTuple):
    chains: tuple[_Chain, ...]
    names: frozenset[str]


@functools.lru_cache(maxsize=4096)
def _parse(code: types.CodeType, self_name: str | None) -> _Code:
    chains: list[_Chain] = []
    names = set(code.co_names)
    conditions: list[tuple[tuple[str, ...], int]] = []
    from_self, attributes, is_called = False, [], False
    for step in dis.get_instructions(code):
        if step.opname in ("EXTENDED_ARG", "TO_BOOL"):
            continue
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            attributes.append(step.argval)
            is_called = step.opname == "LOAD_METHOD" or "NULL" in step.argrepr
            continue
        if attributes:
            holding = tuple(condition for condition, end in conditions if step.offset < end)
            chains.append(_Chain(from_self, tuple(attributes), is_called, holding))
            if from_self and step.opname.startswith("POP_JUMP") and step.opname.endswith("IF_FALSE"):
                conditions.append((tuple(attributes), step.argval))
        loaded = step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval
        loads_variable = "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF"
        from_self, attributes = loads_variable and loaded == self_name, []
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            parsed = _parse(inner, self_name)
            chains += parsed.chains
            names |= parsed.names
        elif isinstance(inner, str) and re.fullmatch(
            r"[\w.]*\bweight", inner
        ):  # for getattr or get_parameter
            chains.append(_Chain(False, tuple(filter(None, inner.split("."))), False, ()))
    return _Code(tuple(chains), frozenset(names))


def _function_of(value: Any) -> types.FunctionType | None:
    for attribute in ("fget", "func", "__func__"):  # properties, partials and bound methods
        value = getattr(value, attribute, None) or value
    value = inspect.unwrap(value) if callable(value) else value
    return value if isinstance(value, types.FunctionType) else None


def _named_functions(function: types.FunctionType, names: frozenset[str]) -> list[types.FunctionType]:
    named = [function.__globals__.get(name) for name in names]
    named += [vars(own).get(name) for own in named if isinstance(own, types.ModuleType) for name in names]
    return [value for value in named if isinstance(value, types.FunctionType)]


def _is_library(function: types.FunctionType) -> bool:
    package = str(function.__module__).partition(".")[0]
    return package in ("torch", "transformers", "fp8blk") or package in sys.stdlib_module_names


def _read(function: types.FunctionType, is_method: bool) -> _Code:
    """The function, with those that it decorates and those that it names."""
    chains: list[_Chain] = []
    names: set[str] = set()
    found = [function]
    for each in found:
        code = each.__code__
        first = code.co_varnames[0] if code.co_argcount else None
        parsed = _parse(code, first if is_method and (each is function or first == "self") else None)
        chains += parsed.chains
        names |= parsed.names
        others = [
            other
            for other in _named_functions(each, parsed.names)
            if other.__module__ == each.__module__ or (each is function and not _is_library(other))
        ]
        for cell in each.__closure__ or ():
            with contextlib.suppress(ValueError):  # the cell is empty
                others += [cell.cell_contents] if inspect.isfunction(cell.cell_contents) else []
        found += [other for other in dict.fromkeys(others) if other not in found]
    return _Code(tuple(chains), frozenset(names))


def _is_framework(owner: type) -> bool:
    """The base classes of whole models load, tie and resize weights, and run none."""
    package, _, rest = owner.__module__.partition(".")
    if package == "transformers":
        return not rest.startswith("models.")
    return (
        owner in (nn.Module, object)
        or package == "peft"
        or (package == "diffusers" and "Mixin" in owner.__name__)
    )


def _methods(module_class: type) -> dict[str, list[_Code]]:
    methods: dict[str, list[_Code]] = {}
    for owner in module_class.__mro__:
        if not _is_framework(owner):
            for name, value in vars(owner).items():
                is_method = isinstance(
                    value, (types.FunctionType, property, staticmethod, functools.cached_property)
                )
                if is_method and (function := _function_of(value)):
                    methods.setdefault(name, []).append(_read(function, not isinstance(value, staticmethod)))
    return methods


def _reached(methods: Iterable[Mapping[str, list[_Code]]], names: set[str]) -> set[str]:
    """These names, and all that methods of these names lead to."""
    by_name: dict[str, set[str]] = {}
    for own in methods:
        for name, codes in own.items():
            by_name.setdefault(name, set()).update(*(code.names for code in codes))
    new = names
    while new:
        new = set().union(*(by_name.get(name, ()) for name in new)) - names - {"__init__"}
        names = names | new
    return names


def _attached_code(module: nn.Module) -> Iterator[_Code]:
    """Hooks, and the processors to which diffusers' attention hands itself."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    for value in (*hooks, vars(module).get("forward"), vars(module).get("processor")):
        if callable(value) and (function := _function_of(value) or _function_of(type(value).__call__)):
            yield _read(function, is_method=False)


def _holds(module: nn.Module, condition: tuple[str, ...]) -> bool:
    if condition[-1] == "training":
        return False
    value: Any = module
    for name in condition:
        value = getattr(value, name, True)
    return not (value is None or value is False)


def _descendant(module: nn.Module, path: Iterable[str]) -> nn.Module | None:
    found: nn.Module | None = module
    for name in path:
        found = None if found is None else found._modules.get(name)
    return found


def _ending_with(module: nn.Module, path: tuple[str, ...]) -> Iterator[nn.Module]:
    for name, descendant in module.named_modules(remove_duplicate=False):
        if tuple(name.split(".")[-len(path) :]) == path:
            yield descendant


def _first_owner(module: nn.Module | None) -> Iterator[nn.Module]:
    """The module whose parameter `next(module.parameters())` is, if there is one."""
    inner = () if module is None else module.modules()
    return itertools.islice((own for own in inner if list(own.parameters(recurse=False))), 1)


def _handled(module: nn.Module, codes: Iterable[_Code]) -> Iterator[nn.Module]:
    """The modules that the code has in hand without calling them at once, and so may read under any name."""
    yield module
    for code in codes:
        if code.names & _WAYS_TO_CHILDREN:
            yield from module.children()
        for chain in code.chains:
            if (
                chain.from_self
                and not chain.is_called
                and (found := _descendant(module, chain.attributes)) is not None
            ):
                yield from found.children() if isinstance(found, _CONTAINERS) else [found]


def _uses(module: nn.Module, codes: list[_Code]) -> Iterator[tuple[nn.Module, str, Use]]:
    """Each module whose weight this code of `module`'s uses, with the weight's name."""
    for chain in (chain for code in codes for chain in code.chains):
        for place, name in enumerate(chain.attributes):
            path, rest = chain.attributes[:place], chain.attributes[place + 1 :]
            if name in ("parameters", "_parameters") and chain.from_self and path:
                yield from ((owner, "weight", Use.READS) for owner in _first_owner(_descendant(module, path)))
            if (
                name not in _WEIGHTS
                or (rest and rest[0] in _SAME_FOR_CODES)
                or (chain.from_self and not path)
            ):
                continue
            if rest and rest[-1].endswith("_") and not rest[-1].endswith("__"):
                use = Use.WRITES
            else:
                is_live = all(_holds(module, condition) for condition in chain.conditions)
                use = Use.READS if is_live else Use.RARELY_READS
            owners: Iterable[nn.Module | None]
            if not path:
                owners = _handled(module, codes) if name == "weight" else [module]
            elif chain.from_self and (path[0] in module._modules or not hasattr(type(module), path[0])):
                owners = [_descendant(module, path)]
            else:
                owners = _ending_with(module, path[1:] if chain.from_self and path[1:] else path)
            yield from ((owner, name, use) for owner in owners if owner is not None)


def find(model: nn.Module) -> dict[int, Use]:
    """By the id of a module, the most that other code does with its weights."""
    modules = list(model.modules())
    methods = {module_class: _methods(module_class) for module_class in set(map(type, modules))}
    running = _reached(methods.values(), {"forward", "__call__"})
    building = _reached(methods.values(), {"__init__", "_init_weights"})
    often, rarely = {}, {}
    for module_class, own in methods.items():
        often[module_class] = [code for name in own.keys() & running for code in own[name]]
        public = [name for name in own.keys() - running - building if not name.startswith("_")]
        rarely[module_class] = [code for name in public for code in own[name]]

    uses: dict[int, Use] = {}
    for module in modules:
        # A layer's own methods are replaced along with it.
        is_layer = bool(_WEIGHTS & module._parameters.keys()) and not module._modules
        own_often, own_rarely = ([], []) if is_layer else (often[type(module)], rarely[type(module)])
        found = list(_uses(module, [*own_often, *_attached_code(module)]))
        found += [(owner, name, Use.RARELY_READS) for owner, name, _ in _uses(module, own_rarely)]
        for owner, name, use in found:
            if name in owner._parameters:
                uses[id(owner)] = max(use, uses.get(id(owner), use))
    return uses


def dtype_givers(model: nn.Module) -> set[int]:
    """The ids of the first parameters of the modules that take their own dtype from that one."""
    asks = {
        module_class: isinstance(getattr(module_class, "dtype", None), property)
        or any(
            {"next", "parameters", "dtype"} <= code.names
            for code in _methods(module_class).get("forward", ())
        )
        for module_class in set(map(type, model.modules()))
    }
    firsts = (
        next((p for p in module.parameters() if p.is_floating_point()), None)
        for module in model.modules()
        if asks[type(module)]
    )
    return {id(parameter) for parameter in firsts if parameter is not None}
