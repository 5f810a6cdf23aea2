"""An opened checkpoint, in which every tensor is used, is known to be harmless, or has been refused."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ... import _scales
from ...nn._layer import check_recipe
from .. import layer_choice, tables
from . import architecture, strays
from .files import CONFIG, Tensors
from .layout import EXPERT_MATRIX, Layout, Route
from .parameters import Parameters, layer_of
from .recipes import Recipe, read_config
from .spellings import Spelling, find_spellings, scale_names, spelling_of

_FLOATS = ("BF16", "F16", "F32")


class Source:
    """
    Attributes:
        spellings: the quantized weights, by the names that `layout` knows them by.
        joint_scales: by the model's names, the scales of weights whose codes alone are stored in pieces.
    """

    def __init__(self, folder: Path, model_class: Any = None, **config_keywords: Any) -> None:
        self.content, self.quantization = read_config(folder)
        config, self.unused = architecture.make_config(
            folder / CONFIG, self.content, model_class, **config_keywords
        )
        self.tensors = Tensors(folder, getattr(type(config), "extra_files", ()))
        self.skeleton = architecture.make_skeleton(folder / CONFIG, config, model_class)
        self.config = architecture.config_for(self.skeleton, config)
        self.parameters = Parameters(self.skeleton)

        self.spellings = find_spellings(self.tensors)
        spelled = {name for spelling in self.spellings.values() for name in spelling.names}
        shapes = {name: self.tensors.shape(name) for name in self.tensors.paths if name not in spelled}
        try:
            self.layout = Layout(self.parameters, shapes | {n: s.shape for n, s in self.spellings.items()})
        except ValueError as error:
            raise ValueError(f"{folder}: {error}") from None
        self.joint_scales: dict[str, Spelling] = {}
        for route in self.layout.routes:
            self._find_joint_scales(route)
            self._check(route)
        joint = {name for spelling in self.joint_scales.values() for name in spelling.names}
        self.strays = [name for name in self.layout.strays if name not in joint]
        for name in self.strays:
            if not strays.is_harmless(self.skeleton, self.layout.strays[name], self.layout.shapes[name]):
                raise self.error(
                    name,
                    f"is nothing that {type(self.skeleton).__name__} or fp8blk uses, and the model could be "
                    f"wrong without it; check {CONFIG}, or remove the tensor if it is a leftover",
                )

    def error(self, name: str, complaint: str) -> ValueError:
        return self.tensors.error(self.spellings[name].codes if name in self.spellings else name, complaint)

    def is_quantized(self, route: Route) -> bool:
        return all(name in self.spellings for name in route.names)

    def _find_joint_scales(self, route: Route) -> None:
        """A table's shards may share one scale, and transformers saves experts' scales still stacked."""
        if not self.is_quantized(route) or any(self.spellings[name].scale for name in route.names):
            return
        first = route.names[0]
        for target in route.targets:
            shape, key = tuple(self.parameters.tensors[target].shape), target.rpartition(".")[2]
            for name in (target, *(f"{first.rsplit('.', depth)[0]}.{key}" for depth in (2, 3))):
                spelling = spelling_of(self.tensors, name, self.spellings[first].codes, shape)
                if spelling.scale in self.layout.strays:
                    self.joint_scales[target] = spelling

    def _check(self, route: Route) -> None:
        shapes, target = self.layout.shapes, route.targets[0]
        if target in self.parameters.matrices:
            for name in route.names:
                if name not in self.spellings:
                    self._check_unquantized(name)
        if route.is_apart and all(map(EXPERT_MATRIX.fullmatch, route.names)):
            self._check_experts(route)
        elif not route.converter and not route.is_apart:
            name, expected = route.names[0], tuple(self.parameters.tensors[target].shape)
            if shapes[name] != expected:
                raise self.error(name, f"has shape {shapes[name]}, expected {expected} from {CONFIG}")

    def _check_unquantized(self, name: str) -> None:
        """For the weight of a layer, where any other dtype or an unused scale would give wrong values."""
        dtype = self.tensors.dtype(name)
        if dtype not in _FLOATS:
            raise self.error(name, f"has dtype {dtype}, expected F8_E4M3, {', '.join(_FLOATS)}")
        if scale := next(filter(self.layout.strays.__contains__, scale_names(name)), None):
            raise self.error(
                name,
                f"has dtype {dtype}, expected F8_E4M3 as there is a scale for it; "
                f"if the weight is not quantized, remove {scale}",
            )

    def _check_experts(self, route: Route) -> None:
        count = sum(len(self.parameters.tensors[target]) for target in route.targets)
        for names in route.sources.values():
            numbers = {int(name.split(".")[-3]) for name in names}
            if missing := set(range(count)) - numbers:
                part = names[0].split(".")[-2].removesuffix("_proj")
                raise ValueError(
                    f"{self.tensors.folder}: {route.layers[0]} has no {part} projection "
                    f"for expert {min(missing)}"
                )
            if len(names) > count:
                raise self.error(names[count], f"is one expert too many, expected {count} from {CONFIG}")
            ((usual, _),) = Counter(self.layout.shapes[name] for name in names).most_common(1)
            for name in names if len(route.targets) == 1 else ():
                if (shape := self.layout.shapes[name]) != usual:
                    raise self.error(name, f"has shape {shape}, expected {usual} as the other experts have")

    def routes_of(self, layer: str) -> list[Route]:
        """One for each of its weights, or none unless the layer can be made from the stored tensors' rows."""
        routes = [self.layout.route_to.get(matrix.name) for matrix in self.parameters.layers[layer]]
        found = [route for route in routes if route and self.layout.bundle(route)]
        return found if len(found) == len(routes) else []

    def quantized_layers(self) -> list[str]:
        """Those that are stored quantized, and share their weight with nothing but other layers."""
        matrices = self.parameters.matrices
        tied = {
            layer_of(name)
            for pair in self.parameters.ties().items()
            for name in pair
            if not matrices.keys() >= set(pair) and name in matrices
        }
        return [
            layer
            for layer in self.parameters.layers
            if layer not in tied and (routes := self.routes_of(layer)) and all(map(self.is_quantized, routes))
        ]

    def quantized_tables(self) -> dict[str, Spelling]:
        """The model's `Table`s that are stored in MXFP8, by name."""
        found = {}
        for name, module in self.skeleton.named_modules():
            route = self.layout.route_to.get(f"{name}.weight")
            if isinstance(module, tables.Table) and route and self.is_quantized(route):
                spelling = self.spellings[route.names[0]]
                scales = _scales.weight_shape(spelling.shape, tables.BLOCK_SIZE, packed=False)
                forms = [(scales, dtype) for dtype in _scales.EXPONENT_BYTES]
                if spelling.scale and not spelling.is_mxfp4 and self.tensors.form(spelling.scale) in forms:
                    found[name] = spelling
        return found

    def layers_on_load(self) -> list[str]:
        """Those that are stored unquantized, and that the config says to quantize."""
        names = set(self.quantization.on_load.targets) - self.spellings.keys()
        return [
            layer
            for layer in self.parameters.layers
            if names and (routes := self.routes_of(layer)) and all(names.issuperset(r.names) for r in routes)
        ]

    def choose(
        self,
        filter: layer_choice.Filter | None,
        skip: str | Iterable[str],
        block_size: Sequence[int] | None,
        scale_format: str | None,
    ) -> tuple[layer_choice.Choice, list[str], Recipe]:
        """The choice for an unquantized checkpoint, those of its layers that have stored weights, and how."""
        asked = self.quantization.recipes[0]
        block_size, scale_format = (
            block_size or asked.block_size,
            scale_format or asked.scale_format or "fp32",
        )
        check_recipe("fp8blk.from_pretrained", block_size or (128, 128), scale_format)
        choice = layer_choice.choose(
            self.skeleton, filter, skip, block_size, scale_format, also_skip=self.quantization.skip
        )
        if not (layers := [layer for layer in choice.names if self.routes_of(layer)]):
            raise ValueError(
                f"{self.tensors.folder}: {type(self.skeleton).__name__} has no linear layers or experts "
                "left to quantize"
            )
        return choice, layers, Recipe((choice.block_size[0], choice.block_size[1]), scale_format, False)
