"""The tensors and the config that `save_pretrained` writes for a model with FP8 layers."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from ... import _formats
from ..._ops.weights import dequantize_weight
from ...nn._layer import CODES, QuantizedLayer
from .. import tables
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


def _experts(layer: QuantizedLayer, name: str) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each expert's codes, scales and values. Those have the dtype that they were quantized from."""
    assert layer.form is not None
    dtype = layer.form.shell.get_parameter(name).dtype
    for codes, scales in zip(*(stack.split(1) for stack in layer._stored(name)), strict=True):
        yield codes, scales, dequantize_weight(codes, scales, layer._block, dtype=dtype)


def _comes_back(layer: QuantizedLayer) -> bool:
    """Whether quantizing its values gives the same layer. Merging an adapter can end that."""
    exactly = partial(dequantize_weight, block_size=layer._block, dtype=torch.float32)
    if layer._device.type == "meta" or any(getattr(layer, name) is not None for name in layer._INPUT_SCALES):
        return False
    return all(
        torch.equal(exactly(codes, scales), exactly(*layer._quantize_to_fp8(name, values)))
        for name in layer._WEIGHTS
        for codes, scales, values in _experts(layer, name)
    )


class Writer:
    """It raises a `ValueError` for a model that no checkpoint can hold.

    Args:
        reads_weights: False gives a likely config quickly.

    Attributes:
        config: the `quantization_config`.
    """

    def __init__(self, model: Any, origin: Origin, *, reads_weights: bool = True) -> None:
        self.model, self.origin = model, origin
        modules = model.named_modules(remove_duplicate=False)
        self.layers = {name: module for name, module in modules if isinstance(module, QuantizedLayer)}
        for name, layer in self.layers.items():
            if layer._is_shard:
                raise ValueError(
                    f"fp8blk: {name} holds one rank's share, but a checkpoint holds whole weights; "
                    "save the model before parallelize_module"
                )
        self.tables = tables.quantized_tables(model)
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
            {
                name
                for name, layer in self.layers.items()
                if layer.is_quantized_on_load and (not reads_weights or _comes_back(layer))
            },
            (entry for entry, _ in origin.weights),
            {name: tuple(tensor.shape) for name, tensor in origin.tensors.items()},
        )
        self.config = self.plan.config
        self.routes = [route for route in self.routes if route.layers[0] not in self.plan.on_load]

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
            elif name not in self.tables:
                module._save_to_state_dict(state, prefix, keep_vars=False)
            for key in module._WEIGHTS if self.plan and name in self.plan.on_load else ():
                stack = torch.cat([values.cpu() for *_, values in _experts(module, key)])
                state[prefix + key] = module.form.as_held(key, stack).contiguous()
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
        if published and self.model.dtype == torch.bfloat16:
            state = {name: published.narrowed(name, tensor) for name, tensor in state.items()}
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
        for name, table in self.tables.items():
            assert published is not None
            (stored_name,) = self.origin.names[f"{name}.weight"]
            weight = Weight(table.weight, table.scale, tables.BLOCK_SIZE)
            state |= published.tensors(Matrix(stored_name, tuple(table.weight.shape)), weight, 1)
        if plan:
            for entry, weight in self.origin.weights:
                state |= plan.tensors(entry.matrix.name, weight)
        return state
