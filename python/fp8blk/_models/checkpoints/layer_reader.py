"""Makes one FP8 layer from a checkpoint's tensors, stacking the experts' matrices."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ...nn import Experts, Linear, _expert_scales
from ...nn._layer import QuantizedLayer, bits, frozen
from .. import forms
from . import weights
from .recipes import Recipe
from .source import Source
from .weights import Weight


def _stacked(tensors: list[Tensor]) -> Tensor:
    return torch.stack([bits(tensor) for tensor in tensors]).view(tensors[0].dtype)


class LayerReader:
    def __init__(self, source: Source, recipe: Recipe, device: torch.device) -> None:
        """`device` is where unquantized weights are quantized. The layers are made on the CPU."""
        assert recipe.block_size is not None
        self.source, self.tensors, self.recipe, self.device = source, source.tensors, recipe, device
        self.bn = recipe.block_size[0]

    def layer(self, name: str, bias: Tensor | None) -> QuantizedLayer:
        module = self.source.skeleton.get_submodule(name)
        recipe: dict[str, Any] = {
            "block_size": self.recipe.block_size,
            "scale_format": self.recipe.scale_format,
        }
        if (form := forms.form_of(module)) is None or "weight" in form.weights:
            w = self._weight(self.source.layers[name][0])
            return Linear.from_quantized(w.codes, w.scales, bias, input_scale=w.input_scale, **recipe)
        w13, w2 = (self._stack(name, module, parameter) for parameter in Experts._WEIGHTS)
        experts = Experts.from_quantized(
            w13.codes, w13.scales, w2.codes, w2.scales, **form.keywords, **recipe
        )
        for scale_name, weight in zip(Experts._INPUT_SCALES, (w13, w2), strict=True):
            if weight.input_scale is not None:
                setattr(experts, scale_name, frozen(weight.input_scale))
        return experts

    def _weight(self, name: str) -> Weight:
        stored, parameter = self.tensors.read(name), self.source.places[name].parameter
        if self.source.is_quantized:
            return weights.with_scales(self.tensors, name, stored, self.recipe, parameter)
        weight = weights.quantize(self.tensors, name, stored.to(self.device), self.recipe, parameter)
        return Weight(weight.codes.cpu(), weight.scales.cpu())

    def _stack(self, layer: str, module: Any, parameter: str) -> Weight:
        """One of an experts layer's two weights, from one tensor or from one for each expert and half."""
        shape, inner = module.get_parameter(parameter).shape, module.down_proj.shape[2]
        places = ((self.source.places[name], name) for name in self.source.layers[layer])
        found = {(place.expert, place.half): name for place, name in places if place.parameter == parameter}
        if (None, 0) in found:
            return self._weight(found[None, 0])

        parts, names = ("gate", "up") if parameter == "gate_up_proj" else ("down",), []
        for expert, (half, part) in itertools.product(range(shape[0]), enumerate(parts)):
            if (expert, half) not in found:
                raise ValueError(
                    f"{self.tensors.folder}: {layer} has no {part} projection for expert {expert}"
                )
            names.append(found[expert, half])

        # After it has quantized a model itself, transformers splits the codes but leaves the scales stacked.
        stack_name = f"{names[0].rsplit('.', 3)[0]}.{parameter}"
        if self.source.is_quantized and weights.companions(self.tensors, stack_name):
            codes = _stacked([self.tensors.read(name) for name in names]).view(shape)
            return weights.with_scales(self.tensors, stack_name, codes, self.recipe, parameter)

        matrices = [self._weight(name) for name in names]
        kinds = [(matrix.scales.dtype, matrix.input_scale is None) for matrix in matrices]
        for name, kind in zip(names, kinds, strict=True):
            if kind != kinds[0]:
                raise self.tensors.error(name, f"has other kinds of scales than {names[0]}")
        scales = _stacked([matrix.scales for matrix in matrices])
        if len(parts) == 2:
            scales = _expert_scales.join_halves(scales.unflatten(0, (-1, 2)), inner, self.bn)
        input_scales = [matrix.input_scale for matrix in matrices if matrix.input_scale is not None]
        # Gate and up share one input scale, the larger.
        input_scale = _stacked(input_scales).view(-1, len(parts)).amax(1) if input_scales else None
        return Weight(_stacked([matrix.codes for matrix in matrices]).view(shape), scales, input_scale)
