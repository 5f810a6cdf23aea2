"""Our quantizer for transformers: it places FP8 layers at loading, and lays them out for saving."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...nn import Experts, Linear, _expert_scales
from ...nn._layer import QuantizedLayer, bits
from ..dequantize import dequantize
from . import architecture
from .recipes import written_config
from .weights import Weight, to_stored

_METHOD = "fp8blk"


@register_quantization_config(_METHOD)
class PlaceLayers(QuantizationConfigMixin):
    """Carries finished layers through transformers' `from_pretrained`. It is never saved."""

    def __init__(self, layers: dict[str, QuantizedLayer]) -> None:
        self.quant_method = _METHOD  # type: ignore[assignment]
        self.layers = layers

    def __deepcopy__(self, memo: dict[int, Any]) -> "PlaceLayers":
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        for name, layer in self.quantization_config.layers.items():  # type: ignore[attr-defined]
            model.set_submodule(name, layer)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        layers = _layers(model)
        if shards := [name for name, layer in layers.items() if layer._is_shard]:
            raise ValueError(
                f"fp8blk: {shards[0]} holds one rank's share, but a checkpoint holds whole weights; "
                "save the model before parallelize_module"
            )
        if len(recipes := _recipes(layers)) != 1:
            raise ValueError(
                f"fp8blk: the model's layers have {len(recipes)} recipes, but a checkpoint has one; "
                "convert every layer with the same block_size and scale_format"
            )
        config = model.config.quantization_config = _config(model, layers)
        state, matrix_names = model.state_dict(), architecture.expert_matrix_names(model)
        for name, layer in layers.items():
            for parameter in layer._parameters.keys() - {"bias"}:
                state.pop(f"{name}.{parameter}", None)
            for weight_name, weight in _weights(model, name, layer, matrix_names):
                state |= to_stored(weight_name, weight, config)
        return state, {}

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        return dequantize(model, dtype)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True


def _layers(model: Any) -> dict[str, QuantizedLayer]:
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantizedLayer)}


def _recipes(layers: dict[str, QuantizedLayer]) -> set[tuple[tuple[int, int], str]]:
    # "pow2" and "ue8m0" give the same values.
    return {(layer.block_size, layer.scale_format.replace("pow2", "ue8m0")) for layer in layers.values()}


def _config(model: Any, layers: dict[str, QuantizedLayer]) -> dict[str, Any]:
    is_static = all(
        getattr(layer, name) is not None for layer in layers.values() for name in layer._INPUT_SCALES
    )
    ((block_size, scale_format),) = _recipes(layers)
    return written_config(block_size, scale_format, is_static, architecture.left_alone(model, layers))


def _weights(
    model: Any, name: str, layer: Any, matrix_names: dict[str, list[str]]
) -> Iterator[tuple[str, Weight]]:
    if isinstance(layer, Linear):
        yield f"{name}.weight", Weight(layer.weight, layer.weight_scale_inv, layer.input_scale)
        return
    for stack in Experts._WEIGHTS:
        weight = Weight(
            *(getattr(layer, stack + ending) for ending in ("", "_scale_inv", "_activation_scale"))
        )
        if stack in matrix_names:
            yield from _unstack(name, layer, weight, matrix_names[stack])
        else:
            if stack == "down_proj":
                heights = layer._block[0], layer.block_size[0]
                scales = _expert_scales.to_height(weight.scales, layer.hidden_size, *heights)
                weight = replace(weight, scales=scales)
            # A checkpoint's other name for the stack is given here, so that the scales' follow it.
            own_name = f"{name}.{stack}"
            (stored_name,) = revert_weight_conversion(model, {own_name: weight.codes})
            yield own_name if stored_name.endswith(stack) else stored_name, weight


def _unstack(name: str, layer: Experts, weight: Weight, parts: list[str]) -> Iterator[tuple[str, Weight]]:
    """Each expert's matrices, with scales in the recipe's own blocks again."""
    codes, held = (tensor.detach().unflatten(1, (len(parts), -1)) for tensor in (weight.codes, weight.scales))
    rows, bn, height = codes.shape[2], layer.block_size[0], layer._block[0]
    scales = _expert_scales.to_height(held, rows, height, bn)
    if not torch.equal(bits(_expert_scales.to_height(scales, rows, bn, height)), bits(held)):
        raise ValueError(
            f"fp8blk: {name} has blocks that lie across gate and up, which a checkpoint holds apart; "
            "convert the unquantized model instead"
        )

    def own_copy(tensor: Tensor) -> Tensor:  # safetensors takes no views, and the GPU may have no room
        return tensor.detach().to("cpu", copy=True)

    for expert in range(len(codes)):
        for half, part in enumerate(parts):
            input_scale = None if weight.input_scale is None else own_copy(weight.input_scale[expert])
            matrix = Weight(own_copy(codes[expert, half]), own_copy(scales[expert, half]), input_scale)
            yield f"{name}.{expert}.{part}.weight", matrix


def make_savable(model: Any) -> None:
    """Make `save_pretrained` write the FP8 layers of a transformers model as an ordinary FP8 checkpoint."""
    model.hf_quantizer = _Quantizer(PlaceLayers({}))
    model.is_quantized = False  # which would forbid casts such as .half(), and our layers survive them
    layers = _layers(model)
    if len(_recipes(layers)) == 1:
        model.config.quantization_config = _config(model, layers)
    else:
        vars(model.config).pop("quantization_config", None)
