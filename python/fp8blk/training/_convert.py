"""`convert`, which makes a model's layers train in FP8."""

import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from .. import _scales
from .._models import forms, layer_choice
from .._ops import expectations as expect
from ..nn import _experts as frozen_experts
from ..nn import _linear as frozen_linear
from ..nn._layer import refusing_as
from . import _layers

_Model = TypeVar("_Model", bound=nn.Module)

_LAYER_LIKE: dict[type, Any] = {
    frozen_linear.Linear: _layers.Linear,
    frozen_linear.GroupedLinear: _layers.GroupedLinear,
    frozen_experts.Experts: _layers.Experts,
    frozen_experts.BatchedExperts: _layers.BatchedExperts,
}


def _convert_layer(module: Any) -> str | None:
    """Gives the reason if it cannot. A new class keeps the parameters, hooks and references to the layer."""
    form = forms.examine(module)
    if not isinstance(form, forms.Form):
        return form
    if forms.holds_codes(module):
        return "its weight is quantized"
    if callable(form.keywords.get("activation")) or form.after_down is not None:
        return f"{type(module).__name__} has a step that `moe` lacks"
    layer = _LAYER_LIKE[form.layer_class]
    if layer is _layers.Linear and form.weights["weight"].transposed:
        layer = _layers.TransposedLinear
    module.__class__ = _layers.mixed(layer, module.__class__)
    module.form = form  # `fp8blk.convert` also knows the layer by this afterwards
    # accelerate's hooks keep the forward method that they wrap, and leave it behind when they are removed.
    if "forward" in vars(module):
        name = "_old_forward" if hasattr(module, "_hf_hook") else "forward"
        setattr(module, name, layer.forward.__get__(module))
    return None


def convert(
    model: _Model,
    *,
    filter: layer_choice.Filter | None = None,
    skip: str | Iterable[str] = (),
    scale_format: str = "fp32",
) -> _Model:
    """Make a model's linear layers and experts train in FP8, in place. Call it before FSDP or DDP.

    Every parameter keeps its name, dtype and identity, so optimizers and checkpoints do not change. A chosen
    layer that cannot train in FP8 stays as it is, with a warning.

    Args:
        filter, skip: which layers, as for `fp8blk.convert`.
        scale_format: as for `training.linear`.

    Returns:
        `model`.
    """
    with refusing_as("fp8blk.training.convert"):
        expect.choice("scale_format", scale_format, _scales.FORMATS)
    choice = layer_choice.choose(model, filter, skip, is_portable=False)
    left = {
        name: reason
        for name, reason in choice.left.items()
        if reason == forms.examine(model.get_submodule(name)) and not layer_choice.is_router(name)
    }
    for name in choice.names:
        module: Any = model.get_submodule(name)
        if not isinstance(module, _layers.Layer) and (reason := _convert_layer(module)):
            left[name] = reason
        else:
            module.scale_format = scale_format
    if left:
        name, reason = next(iter(left.items()))
        warnings.warn(
            f"fp8blk.training.convert: {len(left)} of the layers will not train in FP8, such as {name!r}: "
            f"{reason}; name them in skip to leave them without this warning",
            stacklevel=2,
        )
    return model
