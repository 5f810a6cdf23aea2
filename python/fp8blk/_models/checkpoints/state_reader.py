"""Makes the FP8 layers, and the rest of a model's tensors under its own names, from a checkpoint."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ... import _scales
from ..._ops.weights import dequantize_weight
from ...nn._layer import CODES, QuantizedLayer, bits
from ..tables import QuantizedTable
from .files import CONFIG
from .layout import Layout, Route
from .parameters import layer_of
from .quantizing import Quantizer
from .recipes import Recipe
from .source import Source
from .spellings import Spelling
from .weight_reader import WeightReader
from .weights import Bundle, Matrix, Weight


def _values(weight: Weight, dtype: torch.dtype) -> Tensor:
    return dequantize_weight(weight.codes, weight.scales, weight.block_size, dtype=dtype)


def _parts(bundle: Bundle) -> list[int]:
    """The rows of each of the layers' matrices, where the file has them one below the other."""
    if len(bundle.stored) > 1 or bundle.order is not None:
        return []
    return [matrix.half_rows for matrix in bundle.held for _ in range(matrix.halves)]


class StateReader:
    """
    Attributes:
        layers, tables, tensors: the FP8 layers and tables, and every other tensor, on the CPU.
        widened: the stored names of the quantized weights that are now of `dtype`, having no FP8 layer.
        unused: the input scales that the config says not to use.
    """

    def __init__(self, source: Source, layers: list[str], quantizer: Quantizer, dtype: torch.dtype) -> None:
        self.source, self.layout, self.parameters = source, source.layout, source.parameters
        self.reader = WeightReader(source.tensors, source.quantization, source.spellings)
        self.quantizer, self.dtype = quantizer, dtype
        self.tensors: dict[str, Tensor] = {}
        self.widened: list[str] = []
        self.unused: list[str] = []

        self.tables = {name: self._table(spelling) for name, spelling in source.quantized_tables().items()}
        wanted = {matrix.name for layer in layers for matrix in self.parameters.layers[layer]}
        weights: dict[str, tuple[Weight, Recipe]] = {}
        for route in self.layout.routes:
            if route.layers[0] in self.tables:
                continue
            if not wanted.issuperset(route.targets):
                self.tensors |= {n: t for n, t in self._unquantized(route).items() if n not in wanted}
            if wanted.intersection(route.targets):
                weights |= {
                    n: w for n, w in zip(route.targets, self._held(route), strict=True) if n in wanted
                }
        for name, original in self.parameters.ties().items():
            if original in weights and name in self.parameters.matrices and name not in self.tensors:
                weights.setdefault(name, weights[original])
            elif (
                original in self.tensors
                and layer_of(name) in self.parameters.layers
                and name.endswith("bias")
            ):
                self.tensors.setdefault(name, self.tensors[original])
        self.layers = {
            layer: self._layer(layer, [weights.pop(matrix.name) for matrix in matrices])
            for layer, matrices in self.parameters.layers.items()
            if all(matrix.name in weights for matrix in matrices)
        }

    def _table(self, spelling: Spelling) -> QuantizedTable:
        """Not through `WeightReader`, whose checks would hold billions of scales as floats."""
        tensors = self.source.tensors
        assert spelling.scale is not None
        exponents = tensors.read(spelling.scale)
        if bits(exponents).max() == _scales.NAN_EXPONENT:
            raise tensors.error(
                spelling.scale, "holds NaN, expected finite scales; the checkpoint is damaged"
            )
        return QuantizedTable(tensors.read(spelling.codes), exponents)

    def _converted(self, route: Route, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        try:
            made = self.layout.convert(route, tensors.pop)
        except (RuntimeError, ValueError, LookupError) as error:
            raise self.source.error(route.names[0], f"does not fit {route.targets[0]}: {error}") from error
        for name, tensor in made.items():
            if tensor.shape != (expected := self.parameters.tensors[name].shape):
                complaint = (
                    f"gives {name} the shape {tuple(tensor.shape)}, expected {tuple(expected)} from {CONFIG}"
                )
                raise self.source.error(route.names[0], complaint)
        return {name: tensor.contiguous() for name, tensor in made.items()}

    def _joined_codes(self, route: Route) -> dict[str, Tensor]:
        codes = {
            name: bits(self.source.tensors.read(self.source.spellings[name].codes)) for name in route.names
        }
        return {name: tensor.view(CODES) for name, tensor in self._converted(route, codes).items()}

    def _has_joint_scales(self, route: Route) -> bool:
        return all(target in self.source.joint_scales for target in route.targets)

    def _unquantized(self, route: Route) -> dict[str, Tensor]:
        spellings = self.source.spellings
        self.widened += filter(spellings.__contains__, route.names)
        if self._has_joint_scales(route):
            return {
                name: _values(
                    self.reader.read(
                        Matrix(name, tuple(codes.shape)), self.source.joint_scales[name], codes=codes
                    )[0],
                    self.dtype,
                )
                for name, codes in self._joined_codes(route).items()
            }
        bundle = self.layout.bundle(route) if any(map(spellings.__contains__, route.names)) else None
        matrices = {matrix.name: matrix for matrix in bundle.stored} if bundle else {}

        def read(name: str) -> Tensor:
            if name not in spellings:
                return self.source.tensors.read(name)
            matrix = matrices.get(name, Matrix(name, spellings[name].shape))
            weight, _ = self.reader.read(matrix, spellings[name], parts=_parts(bundle) if bundle else ())
            self.unused += filter(None, [spellings[name].input_scale])
            return _values(weight, self.dtype).mT if matrix.is_transposed else _values(weight, self.dtype)

        return self._converted(route, {name: read(name) for name in route.names})

    def _held(self, route: Route) -> list[tuple[Weight, Recipe]]:
        if not self.source.is_quantized(route):
            recipe = Recipe(self.quantizer.block_size, self.quantizer.scale_format)
            return [(weight, recipe) for weight in self.quantizer.held(route)]
        if not self._has_joint_scales(route):
            return self._read(self.layout, route, {})
        codes = self._joined_codes(route)
        own = Layout(self.parameters, {name: tuple(c.shape) for name, c in codes.items()}, has_own_names=True)
        return [self._read(own, own.route_to[name], codes)[0] for name in route.targets]

    def _read(self, layout: Layout, route: Route, codes: dict[str, Tensor]) -> list[tuple[Weight, Recipe]]:
        bundle = layout.bundle(route)
        assert bundle is not None
        spellings = self.source.joint_scales if codes else self.source.spellings
        weights, recipes = [], []
        for matrix in bundle.stored:
            spelling = spellings[matrix.name]
            weight, recipe = self.reader.read(
                matrix, spelling, route.layers, _parts(bundle), codes.get(matrix.name)
            )
            weights.append(weight)
            recipes.append(recipe)
            self.unused += [spelling.input_scale] if spelling.input_scale and not recipe.is_static else []
            if (weight.codes.dtype, recipe) != (weights[0].codes.dtype, recipes[0]):
                raise self.source.tensors.error(
                    spelling.codes,
                    f"has other kinds of scales than {bundle.stored[0].name}, expected the same",
                )
        return [(weight, recipes[0]) for weight in bundle.to_held(weights)]

    def _layer(self, name: str, found: list[tuple[Weight, Recipe]]) -> QuantizedLayer:
        form, matrices = self.parameters.forms[name], self.parameters.layers[name]
        (first, recipe), heights = found[0], []
        for matrix, (weight, own) in zip(matrices, found, strict=True):
            assert own.block_size is not None
            if (weight.codes.dtype, weight.block_size[1]) != (first.codes.dtype, first.block_size[1]):
                raise ValueError(
                    f"{self.source.tensors.folder}: {matrix.name} is quantized in other groups along K than "
                    f"{matrices[0].name}, expected one recipe for the layer"
                )
            heights.append(max(weight.greatest_height(own.block_size[0], matrix.halves), 0))
        bn = math.gcd(*heights) or -1

        operands = {}
        for matrix, (weight, _) in zip(matrices, found, strict=True):
            weight = weight.at_height(matrix.height(bn))
            if len(self.layout.route_to.get(matrix.name, Route([])).targets) > 1:  # they share one tensor
                weight = replace(weight, codes=weight.codes.clone(), scales=weight.scales.clone())
            operands[matrix.name.rpartition(".")[2]] = weight.codes, weight.scales, weight.input_scale
        biases = {}
        for key in form.biases:
            if f"{name}.{key}" not in self.tensors:
                raise ValueError(f"{self.source.tensors.folder}: {name}.{key} is missing")
            biases[key] = self.tensors.pop(f"{name}.{key}").to(self.dtype)
        layer: QuantizedLayer = form.build(operands, biases, (bn, first.block_size[1]), recipe.scale_format)
        return layer
