"""Quantizes the weights of an unquantized checkpoint as they are read, to the same bits as `convert`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ... import _scales
from . import weights
from .layout import Route
from .recipes import Recipe
from .source import Source
from .weights import Bundle, Weight


class Quantizer:
    def __init__(self, source: Source, recipe: Recipe, device: torch.device) -> None:
        """`device` is where the work is done. The weights come back on the CPU."""
        assert recipe.block_size is not None and recipe.scale_format is not None
        self.source, self.device = source, device
        self.block_size, self.scale_format = recipe.block_size, recipe.scale_format

    def _quantize(self, name: str, values: Tensor, halves: int) -> Weight:
        weight = weights.quantize(values.to(self.device), halves, self.block_size, self.scale_format).cpu()
        if _scales.to_float(weight.scales, 0).isnan().any():
            raise self.source.error(name, "holds Inf, expected finite values; the checkpoint is damaged")
        return weight

    def _bundle(self, route: Route) -> Bundle:
        bundle = self.source.layout.bundle(route)
        assert bundle is not None
        return bundle

    def stored(self, route: Route) -> Iterator[Weight]:
        """The file's matrices in turn. Only where a block lies across several are they read together."""
        bundle, read = self._bundle(route), self.source.tensors.read
        if not bundle.keeps_blocks(self.block_size[0]):
            yield from bundle.to_stored(self.held(route))
            return
        for matrix in bundle.stored:
            yield self._quantize(
                matrix.name, read(matrix.name).mT if matrix.is_transposed else read(matrix.name), 1
            )

    def held(self, route: Route) -> list[Weight]:
        """The layers' matrices."""
        bundle, layout = self._bundle(route), self.source.layout
        if bundle.keeps_blocks(self.block_size[0]):
            return bundle.to_held(list(self.stored(route)))
        values = layout.convert(route, self.source.tensors.read)
        return [
            self._quantize(
                route.names[0], layout.parameters.as_matrices(m.name, values.pop(m.name)), m.halves
            )
            for m in bundle.held
        ]
