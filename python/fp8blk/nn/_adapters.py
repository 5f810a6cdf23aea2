"""Lets peft's adapters work on FP8 layers.

peft calls a layer for the forward pass, which needs nothing from us. To initialize, merge and unmerge, it
works on the layer's weight. For those steps the layer is given its dequantized values, and they are quantized
again if they have changed. peft has no register for such layers, so we watch for its wrappers being made.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import _formats
from . import _stochastic_rounding
from ._experts import Experts
from ._layer import QuantizedLayer, frozen, refusing_as
from ._linear import Linear, ReadLinear


def _oriented(layer: QuantizedLayer, name: str, tensor: Tensor, *, for_peft: bool) -> Tensor:
    """peft takes a linear layer's weight as `[N, K]`, and experts' as their own module held them."""
    if isinstance(layer, Linear) or layer.form is None:
        return tensor
    return layer.form.as_held(name, tensor) if for_peft else layer.form.matrices(name, tensor)


@contextlib.contextmanager
def _dequantized(layer: QuantizedLayer, dtype: torch.dtype, *, may_change: bool) -> Iterator[None]:
    codes: dict[str, Any] = {
        name: layer._parameters[name] for name in layer._WEIGHTS if name in layer._parameters
    }
    if len(codes) < len(layer._WEIGHTS) or codes[layer._WEIGHTS[0]].dtype not in _formats.DTYPES:
        yield  # an outer wrapper of the same layer has done it
        return
    values = {name: _oriented(layer, name, layer._dequantized(name, dtype), for_peft=True) for name in codes}
    layer._parameters.update({name: frozen(tensor) for name, tensor in values.items()})
    try:
        yield
        values = {
            name: _oriented(layer, name, layer._held(name), for_peft=False) for name in codes if may_change
        }
    finally:
        layer._parameters.update(codes)
    with refusing_as("fp8blk"):
        for name, tensor in values.items():
            if not torch.equal(tensor, layer._dequantized(name, tensor.dtype)):
                _stochastic_rounding.write(layer, name, tensor)


def _update_layer(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    layer = wrapper.get_base_layer()
    with _dequantized(layer, layer.compute_dtype, may_change=True):
        result = type(wrapper).update_layer(wrapper, *args, **kwargs)
    is_plain_lora = hasattr(wrapper, "lora_variant") and not wrapper.lora_variant
    if type(layer) is Linear and not is_plain_lora:  # DoRA and others read the weight in every forward pass
        layer.__class__ = ReadLinear
    return result


def _merge(wrapper: Any, *args: Any, **kwargs: Any) -> None:
    layer = wrapper.get_base_layer()
    if not wrapper.merged:
        # Subtracting the adapter would round the weight a third time, and RL loops unmerge at every step.
        names = [getattr(wrapper, "parameter_name", "weight")]
        keys = [name + ending for name in names for ending in ("", "_scale_inv")]
        state = layer.state_dict()
        wrapper._unmerged = {key: state[key].to("cpu", copy=True) for key in keys}
    with _dequantized(layer, torch.float32, may_change=True):
        type(wrapper).merge(wrapper, *args, **kwargs)


def _unmerge(wrapper: Any) -> None:
    layer = wrapper.get_base_layer()
    with _dequantized(layer, torch.float32, may_change=False):
        type(wrapper).unmerge(wrapper)
    with refusing_as("fp8blk"):
        layer._write(vars(wrapper).pop("_unmerged", {}), may_retype=True)


def _run_as_the_original(layer: Any, *args: Any, **kwargs: Any) -> Any:
    tensors = {name: getattr(layer, name) for name in layer._WEIGHTS}
    tensors |= {name: layer.form.as_held(name, getattr(layer, name)) for name in layer.form.biases}
    return layer.form.module_with(tensors)(*args, **kwargs)


def _adapted_experts(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """peft adds an adapter of experts to their weights, so they run dequantized until it is merged."""
    layer = wrapper.get_base_layer()
    if wrapper.disable_adapters or wrapper.merged or vars(layer).get("_is_adapted"):
        return type(wrapper).forward(wrapper, *args, **kwargs)
    outer = vars(layer).get("forward")
    vars(layer).update(forward=functools.partial(_run_as_the_original, layer), _is_adapted=True)
    try:
        with _dequantized(layer, layer.compute_dtype, may_change=False):
            return type(wrapper).forward(wrapper, *args, **kwargs)
    finally:
        del vars(layer)["forward"], vars(layer)["_is_adapted"]
        if outer is not None:
            vars(layer)["forward"] = outer


def _on_registration(parent: nn.Module, name: str, child: Any) -> None:
    if name != "base_layer" or not hasattr(parent, "get_base_layer"):
        return
    layer = child.get_base_layer() if hasattr(child, "get_base_layer") else child
    if not isinstance(layer, QuantizedLayer):
        return
    methods: dict[str, Any] = {"update_layer": _update_layer, "merge": _merge, "unmerge": _unmerge}
    if isinstance(layer, Experts) or hasattr(parent, "parameter_name"):
        if not isinstance(layer, Experts) or layer.form is None:
            raise ValueError(
                "fp8blk: peft's target_parameters can adapt only the experts of a converted model; "
                "name linear layers in target_modules"
            )
        methods["forward"] = _adapted_experts
    vars(parent).update({name: functools.partial(method, parent) for name, method in methods.items()})


nn.modules.module.register_module_module_registration_hook(_on_registration)
