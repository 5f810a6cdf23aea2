"""Layers that train in FP8, and `convert`, which makes a model's layers into them."""

import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import Tensor, nn

from .. import _scales
from .._models import forms, layer_choice
from .._ops import expectations as expect
from ..nn import Experts as FrozenExperts
from ..nn._layer import refusing_as
from ._experts import moe
from ._linear import linear

_Model = TypeVar("_Model", bound=nn.Module)


def _keywords(layer: nn.Module) -> dict[str, Any]:
    # Codes held until the backward pass would be a whole copy of each weight that FSDP has just sharded.
    is_sharded = getattr(layer, "_is_fsdp_managed_module", False)
    return {"scale_format": layer.scale_format, "keep_weight_codes": not is_sharded}


class Linear(nn.Linear):
    """An `nn.Linear` that runs `training.linear`."""

    scale_format = "fp32"

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, **_keywords(self))


class Experts(nn.Module):
    """What `convert` makes of one of transformers' stacks of experts. It runs `training.moe`."""

    form: forms.Form
    scale_format: str

    def _operand(self, weight: str, suffix: str = "") -> Any:
        """A weight as `[E, N, K]` or its bias, gate first, by steps that pass gradients."""
        tensor = getattr(self, weight + suffix, None)
        if tensor is None:
            return None
        transposed, halves = self.form.weights[weight]
        tensor = tensor.mT if transposed and not suffix else tensor
        return (
            tensor.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2) if halves == "interleaved" else tensor
        )

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        up, down = self.form.weights
        return moe(
            hidden_states,
            self._operand(up),
            self._operand(down),
            top_k_index,
            top_k_weights,
            w13_bias=self._operand(up, "_bias"),
            w2_bias=self._operand(down, "_bias"),
            **self.form.keywords,
            **_keywords(self),
        )


def _convert_layer(module: Any) -> str | None:
    """Gives the reason if it cannot. A new class keeps the parameters, hooks and references to the layer."""
    form = forms.examine(module)
    if not isinstance(form, forms.Form):
        return form
    if forms.holds_codes(module):
        return "its weight is quantized"
    if "forward" in vars(module):
        return "its forward method has been replaced"
    if type(module) is nn.Linear:
        module.__class__ = Linear
    elif form.layer_class is not FrozenExperts:
        return f"{type(module).__name__} is neither nn.Linear nor experts that are called with their routing"
    elif isinstance(form.keywords["activation"], str) and form.after_down is None:
        module.__class__ = Experts
    else:
        return f"{type(module).__name__} has a step that `moe` lacks"
    module.form = form  # `fp8blk.convert` also knows the layer by this afterwards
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
        if reason == forms.examine(model.get_submodule(name))
    }
    for name in choice.names:
        module: Any = model.get_submodule(name)
        if not isinstance(module, (Linear, Experts)) and (reason := _convert_layer(module)):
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
