"""The tensors and the config that `save_pretrained` writes for a model with FP8 layers."""

import logging
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from ... import _formats
from ...nn._layer import CODES, QuantizedLayer
from .layout import Route, WrittenLayout
from .origin import Origin
from .parameters import Parameters
from .plan import Plan
from .recipes import Recipe
from .weights import Matrix, Weight

_logger = logging.getLogger("fp8blk")


def _recipe(layer: QuantizedLayer) -> Recipe:
    is_static = all(getattr(layer, name) is not None for name in layer._INPUT_SCALES)
    return Recipe(layer.block_size, layer.scale_format, is_static)


def _holds_mxfp4(layer: Any) -> bool:
    return _formats.format_of(layer._parameters[layer._WEIGHTS[0]]) is _formats.MXFP4


class Writer:
    """It raises a `ValueError` for a model that no checkpoint can hold.

    Attributes:
        config: the `quantization_config`.
    """

    def __init__(self, model: Any, origin: Origin) -> None:
        self.model, self.origin = model, origin
        modules = model.named_modules(remove_duplicate=False)
        self.layers = {name: module for name, module in modules if isinstance(module, QuantizedLayer)}
        for name, layer in self.layers.items():
            if layer._is_shard:
                raise ValueError(
                    f"fp8blk: {name} holds one rank's share, but a checkpoint holds whole weights; "
                    "save the model before parallelize_module"
                )
        self.parameters = Parameters(model)
        self.layout = WrittenLayout(self.parameters, origin.conversions, self.layers, origin.names)
        self.routes = [
            route
            for route in self.layout.routes
            if route.targets[0] in self.parameters.matrices and route.layers[0] in self.layers
        ]
        self.plan: Plan | None = None
        if not self.layers:
            raise ValueError("fp8blk: the model has no FP8 layers left; call its dequantize() first")
        if origin.published or any(map(_holds_mxfp4, self.layers.values())):
            self.config = self._published_config()
            return
        self.plan = Plan(
            self.layout,
            {name: _recipe(layer) for name, layer in self.layers.items()},
            origin.cache,
            (entry for entry, _ in origin.weights),
            {name: tuple(tensor.shape) for name, tensor in origin.tensors.items()},
        )
        self.config = self.plan.config

    def _published_config(self) -> dict[str, Any]:
        published = self.origin.published
        for route in self.routes:
            if published is None or any(name not in published.spellings for name in route.names):
                raise ValueError(
                    "fp8blk: a model with MXFP4 layers is saved in the form of the checkpoint that it was "
                    f"read from, and none has {route.layers[0]} quantized; save its state_dict instead"
                )
        assert published is not None
        return published.config

    def _unquantized(self) -> dict[str, Tensor]:
        """Not from `state_dict`, which would hold a second copy of every prepared weight at once."""
        state: dict[str, Tensor] = {}
        for name, module in self.model.named_modules(remove_duplicate=False):
            prefix = f"{name}." if name else ""
            if name in self.layers:
                state |= {prefix + key: bias for key, bias in module.exported()[1].items()}
            else:
                module._save_to_state_dict(state, prefix, keep_vars=False)
        for name, tensor in state.items():
            if isinstance(tensor, Tensor) and tensor.is_meta:
                raise ValueError(
                    f"fp8blk: {name} is offloaded, expected the whole model in memory to save it"
                )
            if isinstance(tensor, Tensor) and tensor.dtype == CODES:
                raise ValueError(f"fp8blk: {name} is FP8 but in no layer of ours; convert its module too")
        for name in self.model._keys_to_ignore_on_save or ():
            state.pop(name, None)
        return self.layout.revert(remove_tied_weights_from_state_dict(state, self.model))

    def _stored(self, route: Route) -> Iterator[tuple[Matrix, Weight]]:
        bundle, held = self.layout.bundle(route), []
        assert bundle is not None
        for matrix, name in zip(bundle.held, route.layers, strict=True):
            layer = self.layers[name]
            codes, scales, input_scale = layer.exported()[0][matrix.name.rpartition(".")[2]]
            if codes.is_meta:
                raise ValueError(
                    f"fp8blk: {name} is offloaded, expected the whole model in memory to save it"
                )
            held.append(Weight(codes, scales, layer._block, input_scale).cpu())
        return zip(bundle.stored, bundle.to_stored(held), strict=True)

    def tensors(self) -> dict[str, Tensor]:
        plan, published = self.plan, self.origin.published
        for doubt in plan.doubts if plan else ():
            _logger.warning("About the checkpoint that is being saved: %s", doubt)
        state, seen = self._unquantized(), set()
        state |= {plan.cache_name(name) if plan else name: t for name, t in self.origin.tensors.items()}
        for route in self.routes:
            layer = self.layers[route.layers[0]]
            for matrix, weight in self._stored(route):
                if plan:
                    tensors = plan.tensors(matrix.name, weight)
                else:
                    assert published is not None
                    tensors = published.tensors(matrix, weight, layer.block_size[0])
                is_shared = (id(layer), route.targets[0].rpartition(".")[2]) in seen
                state |= {name: tensor.clone() for name, tensor in tensors.items()} if is_shared else tensors
            seen.add((id(layer), route.targets[0].rpartition(".")[2]))
        if plan:
            for entry, weight in self.origin.weights:
                state |= plan.tensors(entry.matrix.name, weight)
        return state
