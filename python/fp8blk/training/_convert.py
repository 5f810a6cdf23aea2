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

    gate_up_proj: Tensor
    down_proj: Tensor
    moe_keywords: dict[str, Any]
    scale_format: str

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        routing, keywords = (top_k_index, top_k_weights), self.moe_keywords | _keywords(self)
        return moe(hidden_states, self.gate_up_proj, self.down_proj, *routing, **keywords)


def _has_master_weights(module: nn.Module) -> bool:
    return all(parameter.dtype in expect.FLOAT_DTYPES for parameter in module.parameters(recurse=False))


def _convert_layer(module: Any) -> bool:
    # Changing the class keeps the parameters, the hooks and every reference to the layer.
    form = forms.form_of(module)
    if form is None or not _has_master_weights(module) or "forward" in vars(module):
        return False
    if type(module) is nn.Linear:
        module.__class__ = Linear
    elif (
        form.layer_class is FrozenExperts
        and form.weights.get("gate_up_proj") == (False, "stacked")
        and isinstance(form.keywords["activation"], str)
        and not (form.biases or form.after_down)
    ):
        module.__class__ = Experts
        module.moe_keywords = form.keywords
    else:
        return False
    module.form = form  # so that `fp8blk.convert` knows it afterwards
    return True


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
    left = [name for name in choice.left if isinstance(forms.examine(model.get_submodule(name)), str)]
    left = [name for name in left if choice.left[name] not in (layer_choice.SKIPPED, layer_choice.FILTERED)]
    for name in choice.names:
        module: Any = model.get_submodule(name)
        if isinstance(module, (Linear, Experts)) or _convert_layer(module):
            module.scale_format = scale_format
        else:
            left.append(name)
    if left:
        warnings.warn(
            f"fp8blk.training.convert: {len(left)} layers, such as {left[0]!r}, stay as they are; it takes "
            "nn.Linear and stacks of experts that `moe` can run, with unquantized weights and their own "
            "forward; name the others in skip",
            stacklevel=2,
        )
    return model
