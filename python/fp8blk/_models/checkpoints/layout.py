"""Which of a checkpoint's tensors make which of a model's, as transformers' weight conversions say."""

import copy
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    MergeModulelist,
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from ...nn._layer import QuantizedLayer
from .parameters import Parameters, layer_of
from .weights import Bundle, Matrix

EXPERT_MATRIX = re.compile(r"(?P<layer>.+)\.(?P<number>\d+)\.(?P<part>\w+)\.weight")

_PARTS = {
    "gate_up_proj": ("gate_proj", "w1", "up_proj", "w3", "gate_up_proj"),
    "up_proj": ("up_proj", "w1"),
    "down_proj": ("down_proj", "w2"),
}
_PROBE_WIDTH = 2

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(eq=False)
class Route:
    """Stored tensors, and the model's tensors that are made from them."""

    targets: list[str]
    converter: Any = None
    """transformers' `WeightConverter`. Without one, a tensor is only renamed or the experts' are stacked."""
    sources: dict[str, list[str]] = field(default_factory=dict)
    """The stored names, by the pattern that they match."""
    is_apart: bool = False
    """Whether the file has a matrix for each expert."""

    @property
    def names(self) -> list[str]:
        return [name for names in self.sources.values() for name in names]

    @property
    def layers(self) -> list[str]:
        return [layer_of(target) for target in self.targets]


def _stacks_experts(transform: Any) -> bool:
    return isinstance(transform, WeightConverter) and (
        any(isinstance(operation, MergeModulelist) for operation in transform.operations)
        or all("*." in pattern for pattern in transform.source_patterns)
    )


def identities(transforms: Iterable[Any]) -> set[Any]:
    """transformers makes its conversions anew each time, and they do not compare."""
    return {(*t.source_patterns, *t.target_patterns, t.scope_prefix) for t in transforms}


class Layout:
    """
    Attributes:
        routes: in the order of the stored names.
        strays: the stored names that the model has no tensor for, and what each is renamed to.
    """

    def __init__(self, parameters: Parameters, shapes: Shapes, *, has_own_names: bool = False) -> None:
        self.parameters, self.shapes = parameters, shapes
        self._transforms = [] if has_own_names else get_model_conversion_mapping(parameters.model)
        self._renamings = [t for t in self._transforms if isinstance(t, WeightRenaming)]
        self._converters = [t for t in self._transforms if isinstance(t, WeightConverter)]
        self._converter_of = {
            p: converter for converter in self._converters for p in converter.source_patterns
        }
        self._bundles: dict[Route, Bundle | None] = {}
        self._orders: dict[Any, tuple[bool, list[int], Tensor | None] | None] = {}
        self.strays: dict[str, str] = {}
        self.route_to: dict[str, Route] = {}
        for name in sorted(shapes, key=dot_natural_key):  # some renamings depend on this order
            self._place(name)
        self.routes = list(dict.fromkeys(self.route_to.values()))
        self.used = identities(transform for transform in self._transforms if transform.was_used())

    def _renamed(self, name: str, converters: list[Any]) -> tuple[str, str | None]:
        known, prefix = self.parameters.tensors, self.parameters.model.base_model_prefix
        target, pattern = rename_source_key(name, self._renamings, converters, prefix, known)
        return (name, None) if target not in known and name in known else (target, pattern)

    def _place(self, name: str) -> None:
        target, pattern = self._renamed(name, self._converters)
        if target in self.parameters.tensors:
            converter = self._converter_of.get(pattern or "")
            first, *others = converter.target_patterns if converter else [target]
            targets = [target, *(target.replace(first, other) for other in others)]
            route = Route(targets, converter, is_apart=_stacks_experts(converter))
        elif stack := self._stack_of(name):
            route, pattern = Route([stack], is_apart=True), name.split(".")[-2]
        else:
            self.strays[name] = self._renamed(name, [])[0]
            return
        known = self.route_to.setdefault(route.targets[0], route)
        is_single = not route.converter and not route.is_apart
        if known is not route and (is_single or known.converter is not route.converter):
            raise ValueError(f"{known.names[0]} and {name} are both for {route.targets[0]}, expected one")
        known.sources.setdefault(pattern or "", []).append(name)
        self.route_to |= dict.fromkeys(route.targets, known)

    def _stack_of(self, name: str) -> str | None:
        """Quantizers and servers hold experts apart, also where transformers knows only their stacks."""
        if match := EXPERT_MATRIX.fullmatch(re.sub(r"\.bias$", ".weight", name)):
            for key, parts in _PARTS.items():
                stack = self._renamed(f"{match['layer']}.{key}", [])[0]
                target = f"{stack}_bias" if name.endswith(".bias") else stack
                is_known = stack in self.parameters.matrices and target in self.parameters.tensors
                if match["part"] in parts and is_known:
                    return target
        return None

    def convert(self, route: Route, read: Callable[[str], Tensor], model: Any = None) -> dict[str, Tensor]:
        """The model's tensors, from the stored ones."""
        first = route.targets[0]
        if route.converter:
            converter = copy.deepcopy(route.converter)
            for pattern, names in route.sources.items():
                for name in names:
                    converter.add_tensor(first, name, pattern, read(name))
            made = converter.convert(first, model=model or self.parameters, config=self.parameters.config)
            return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}
        if not route.is_apart:
            return {first: read(route.names[0])}
        key = first.rpartition(".")[2].removesuffix("_bias")
        parts = sorted(route.sources, key=_PARTS[key].index)
        stacks = [torch.stack([read(name) for name in route.sources[part]]) for part in parts]
        if parts == [key]:  # Gate and up that are stored together are in the module's own order.
            matrix = self.parameters.matrices.get(first)
            return {first: stacks[0].mT if matrix and matrix.is_transposed else stacks[0]}
        return {first: self.parameters.as_held(first, torch.cat(stacks, dim=1))}

    def bundle(self, route: Route) -> Bundle | None:
        """None unless the route leads to layers' weights, and all that it does is to move whole rows."""
        if route not in self._bundles:
            self._bundles[route] = self._bundle(route)
        return self._bundles[route]

    def _bundle(self, route: Route) -> Bundle | None:
        names, shapes = route.names, [self.shapes[name] for name in route.names]
        if (
            any(target not in self.parameters.matrices for target in route.targets)
            or min(map(len, shapes)) < 2
        ):
            return None
        held = tuple(self.parameters.matrices[target] for target in route.targets)
        # Layers that are alike share one order, which for a stack of experts takes megabytes.
        kind = (
            id(route.converter),
            *route.sources,
            *shapes,
            *((m.shape, m.is_transposed, m.halves) for m in held),
        )
        if kind not in self._orders:
            self._orders[kind] = self._trace(route, held, False) or self._trace(route, held, True)
        if (traced := self._orders[kind]) is None:
            return None
        is_transposed, sequence, order = traced
        stored = [Matrix(names[i], _flipped(shapes[i], is_transposed), is_transposed) for i in sequence]
        return Bundle(tuple(stored), held, order)

    def _trace(
        self, route: Route, held: tuple[Matrix, ...], is_transposed: bool
    ) -> tuple[bool, list[int], Tensor | None] | None:
        """Sends narrow matrices of numbered rows along the route, supposing that K is stored last or not."""
        probes, starts = {}, [0]
        for name in route.names:
            *leading, width = _flipped(self.shapes[name], is_transposed)
            if any(matrix.shape[-1] != width for matrix in held):
                return None
            starts.append(starts[-1] + math.prod(leading))
            probe = torch.arange(_PROBE_WIDTH * starts[-2], _PROBE_WIDTH * starts[-1], device="cpu")
            probe = probe.view(*leading, _PROBE_WIDTH)
            probes[name] = (probe.mT if is_transposed else probe).contiguous()
        narrow = {matrix.name: (*matrix.shape[:-1], _PROBE_WIDTH) for matrix in held}
        expected = {n: self.parameters.as_held(n, torch.empty(s, device="meta")) for n, s in narrow.items()}
        try:
            made = self.convert(
                route, probes.__getitem__, SimpleNamespace(get_parameter=expected.__getitem__)
            )
        except (RuntimeError, ValueError, LookupError):  # the shapes do not fit
            return None
        if any(name not in made or made[name].shape != tensor.shape for name, tensor in expected.items()):
            return None
        rows = torch.cat([self.parameters.as_matrices(n, made[n]).reshape(-1, _PROBE_WIDTH) for n in narrow])
        order, in_turn = rows[:, 0] // _PROBE_WIDTH, torch.arange(starts[-1], device="cpu")
        places = order.argsort()
        if not torch.equal(rows[places].flatten(), torch.arange(_PROBE_WIDTH * starts[-1], device="cpu")):
            return None

        # With the stored matrices in the order of their first rows, most routes move nothing.
        sequence = places[starts[:-1]].argsort().tolist()
        order = torch.cat([places[starts[index] : starts[index + 1]] for index in sequence]).argsort()
        return is_transposed, sequence, None if torch.equal(order, in_turn) else order

    @property
    def splitters(self) -> list[Any]:
        """The conversions that cut one stored matrix into the weights of several linear layers."""
        return [
            converter
            for converter in self._converters
            if len(converter.target_patterns) > 1
            and all(pattern.rstrip("$").endswith(".weight") for pattern in converter.source_patterns)
            and not _stacks_experts(converter)
        ]

    def scales_follow(self, route: Route) -> bool:
        """Whether transformers, when it dequantizes a checkpoint, finds the scales of these weights."""
        if route.converter:
            return all(pattern.rstrip("$").endswith(".weight") for pattern in route.converter.source_patterns)
        name, target = route.names[0], route.targets[0]
        renamed = self._renamed(f"{name}_scale_inv", self._converters)[0]
        prefix = f"{self.parameters.model.base_model_prefix}."
        is_found = renamed.removeprefix(prefix) == f"{target}_scale_inv".removeprefix(prefix)
        return is_found and target.endswith(".weight")


def _flipped(shape: tuple[int, ...], is_transposed: bool) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2]) if is_transposed else shape


def is_llama_4(model: Any) -> bool:
    """Its FP8 experts are read only apart and as compressed-tensors, which no conversion says."""
    return bool(model.config.get_text_config().model_type == "llama4_text")


class WrittenLayout(Layout):
    """The layout in which a model is written: transformers' own, with the experts apart where it can be.

    Args:
        used: the `identities` of the conversions that applied when the model was read, or None for the usual.
        quantized: the names of the FP8 layers.
        former_names: the stored names of each route when the model was read, by its first target.
    """

    def __init__(
        self,
        parameters: Parameters,
        used: set[Any] | None,
        quantized: Collection[str],
        former_names: Mapping[str, list[str]] | None = None,
    ) -> None:
        self.parameters, self._renamed_to = parameters, dict[str, str]()
        usual = get_model_conversion_mapping(parameters.model, add_legacy=False)
        if used is None:
            self._to_revert = [t for t in usual if not isinstance(t, PrefixChange)]
        else:
            self._to_revert = [t for t in usual if identities([t]) <= used or _stacks_experts(t)]
        if not self._read_back(quantized):  # Some conversions have no true inverse.
            self._to_revert = []
            if not self._read_back(quantized):
                raise ValueError(
                    f"fp8blk: transformers could not read back a saved {type(parameters.model).__name__}"
                )
        for route in self.routes:
            if len(former := (former_names or {}).get(route.targets[0], [])) == len(route.names):
                self._renamed_to |= {
                    new: old for new, old in zip(route.names, former, strict=True) if new != old
                }
        if self._renamed_to and not self._read_back(quantized):
            self._renamed_to = {}
            self._read_back(quantized)

    def _read_back(self, quantized: Collection[str]) -> bool:
        parameters = self.parameters
        tensors = {name: tensor for name, tensor in parameters.tensors.items() if name not in self._twins}
        try:
            shapes = {name: tuple(tensor.shape) for name, tensor in self.revert(tensors).items()}
            if is_llama_4(parameters.model):
                for matrix in (
                    m for layer in quantized for m in parameters.layers[layer] if len(m.shape) == 3
                ):
                    del shapes[matrix.name]
                    for part in ("gate_proj", "up_proj") if matrix.halves == 2 else ("down_proj",):
                        names = (f"{layer_of(matrix.name)}.{e}.{part}.weight" for e in range(matrix.shape[0]))
                        shapes |= dict.fromkeys(names, (matrix.half_rows, matrix.shape[2]))
            super().__init__(parameters, shapes)
        except (RuntimeError, ValueError, LookupError):
            return False
        return not self.strays and self.route_to.keys() == tensors.keys()

    @cached_property
    def _twins(self) -> set[str]:
        """The layers' weights that are not written, as they are tied to another's."""
        matrices, model = self.parameters.matrices, self.parameters.model

        def is_fp8(name: str) -> bool:
            return name in matrices and isinstance(model.get_submodule(layer_of(name)), QuantizedLayer)

        return {
            name for name, original in self.parameters.ties().items() if is_fp8(name) and is_fp8(original)
        }

    def revert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The stored tensors, from the model's unquantized ones."""
        # Where transformers reads a stack either way it writes its own, and servers read only the other. A
        # square one would be read back as transformers' own.
        stacks = (matrix.shape for matrix in self.parameters.matrices.values() if len(matrix.shape) == 3)
        has_squares = any(shape[1] == shape[2] for shape in stacks)
        model = SimpleNamespace(
            _weight_conversions=self._to_revert,
            config=self.parameters.config,
            base_model_prefix=self.parameters.model.base_model_prefix,
            get_parameter=self.parameters.get_parameter if has_squares else lambda _: torch.empty(()),
        )
        if self._to_revert:
            tensors = revert_weight_conversion(model, dict(tensors))  # type: ignore[arg-type]
        return {self._renamed_to.get(name, name): tensor for name, tensor in tensors.items()}
