"""An opened checkpoint: its config, its tensors, and their places in its model."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ...nn._layer import check_recipe
from .. import layer_choice
from . import architecture, weights
from .files import CONFIG, Tensors
from .recipes import Recipe, read_config


class Source:
    def __init__(self, folder: Path, **config_keywords: Any) -> None:
        self.content, self.recipe = read_config(folder)
        self.tensors = Tensors(folder)
        self.config, self.unused = architecture.make_config(folder / CONFIG, self.content, **config_keywords)
        self.skeleton = architecture.make_skeleton(folder / CONFIG, self.config)
        self.places = architecture.find_places(self.skeleton, self.tensors.paths)
        self.layers = architecture.weights_by_layer(self.skeleton, self.places)
        self.is_quantized = any(map(self.tensors.is_codes, self.tensors.paths))
        for name in (name for names in self.layers.values() for name in names):
            if not self.tensors.is_codes(name):
                weights.check_unquantized(self.tensors, name)
        for name, place in self.places.items():
            if place.shape is not None and (shape := self.tensors.shape(name)) != place.shape:
                raise self.tensors.error(name, f"has shape {shape}, expected {place.shape} from {CONFIG}")

    def choose(
        self,
        filter: layer_choice.Filter | None,
        skip: str | Iterable[str],
        block_size: Sequence[int] | None,
        scale_format: str | None,
    ) -> tuple[list[str], Recipe]:
        """The layers of an unquantized checkpoint to quantize, and how."""
        block_size = block_size or self.recipe.block_size or (128, 128)
        scale_format = scale_format or self.recipe.scale_format or "fp32"
        check_recipe("fp8blk.from_pretrained", block_size, scale_format)
        chosen = [
            layer
            for layer in layer_choice.choose(self.skeleton, filter, skip).names
            if layer in self.layers and not layer_choice.matches(layer, self.recipe.skip)
        ]
        if not chosen:
            raise ValueError(
                f"{self.tensors.folder}: {type(self.skeleton).__name__} has no linear layers or experts "
                "left to quantize"
            )
        return chosen, Recipe((block_size[0], block_size[1]), scale_format)
