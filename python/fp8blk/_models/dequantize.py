"""Turns FP8 layers back into the modules that they stand for."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from ..nn._layer import QuantizedLayer
from . import forms, layer_choice, swapping, tables


def _form_for(model: Any, name: str, layer: QuantizedLayer, skeletons: list[nn.Module]) -> forms.Form | None:
    if layer.form is not None and not forms.holds_codes(layer.form.shell):
        return layer.form
    # The layer was made by hand, or from one of transformers' FP8 layers.
    if not skeletons:
        config = copy.deepcopy(model.config)
        with torch.device("meta"):
            skeletons.append(type(model)(config))
    return forms.form_of(skeletons[0].get_submodule(name.replace(".base_layer", "")))


def unquantized(layer: QuantizedLayer, form: forms.Form, dtype: torch.dtype) -> nn.Module:
    tensors: dict[str, Tensor] = {name: layer._dequantized(name, dtype) for name in form.weights}
    tensors |= {name: layer._held(name).to(dtype) for name in form.biases}
    module = form.module_with(
        {name: nn.Parameter(form.as_held(name, t).contiguous()) for name, t in tensors.items()}
    )
    module._modules.update(layer._modules)
    return module


@torch.inference_mode(False)
def dequantize(model: Any, dtype: torch.dtype | None) -> Any:
    """What a transformers model's `dequantize` does."""
    modules = model.named_modules(remove_duplicate=False)
    layer_names = [name for name, module in modules if isinstance(module, QuantizedLayer)]
    if shards := [name for name in layer_names if model.get_submodule(name)._is_shard]:
        raise ValueError(f"fp8blk: {shards[0]} holds one rank's share; dequantize before parallelize_module")
    # transformers passes the config's dtype unless the user gives one, and a cast does not change that.
    is_cast = dtype not in (None, model.config.dtype)
    skeletons: list[nn.Module] = []
    for names in swapping.names_by_module(model, layer_names):
        layer = model.get_submodule(names[0])
        form = _form_for(model, names[0], layer, skeletons)
        if form is None:
            raise ValueError(f"fp8blk: {names[0]} stands for no module of {type(model).__name__}'s own")
        swapping.swap(
            model, names, unquantized(layer, form, dtype if dtype and is_cast else layer.compute_dtype)
        )
    for name, table in tables.quantized_tables(model).items():
        model.set_submodule(name, table.unquantized(dtype if dtype and is_cast else model.dtype))
    for module in model.modules():
        if layer_choice.is_transformers_model(module):
            vars(module.config).pop("_is_quantized", None)
    return model.to(dtype) if is_cast else model
