"""Our quantizer for transformers, through which it places the FP8 layers, saves them and dequantizes them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..dequantize import dequantize
from .architecture import put_back
from .layout import identities
from .origin import Origin
from .recipes import PLAIN_STATE_DICT
from .saving import Writer

_METHOD = "fp8blk"


@register_quantization_config(_METHOD)
class PlaceLayers(QuantizationConfigMixin):
    """Carries finished layers through transformers' `from_pretrained`. It is never saved."""

    def __init__(self, layers: Mapping[str, nn.Module]) -> None:
        self.quant_method = _METHOD  # type: ignore[assignment]
        self.layers = layers

    def __deepcopy__(self, memo: dict[int, Any]) -> "PlaceLayers":
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    origin = Origin()

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        for name, layer in self.quantization_config.layers.items():  # type: ignore[attr-defined]
            model.set_submodule(name, layer)

    def update_weight_conversions(self, *_: Any, **__: Any) -> list[Any]:
        return []  # the tensors come converted

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is saved
            return model.state_dict(), {}
        writer = Writer(model, self.origin)
        tensors = writer.tensors()
        model.config.quantization_config = writer.config
        if self.origin.config_keys:
            put_back(model, self.origin.config_keys)
        model._weight_conversions = []  # the tensors have their stored names already
        return tensors, {}

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        model._weight_conversions = None
        return dequantize(model, dtype)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def _config_of_a_part(writer: Writer) -> dict[str, Any]:
    """After `convert(model.model)`, the whole model shares this config but saves its plain `state_dict`.

    Other programs would misread that, and so are given a value that they refuse.
    """
    layer = next(iter(writer.layers.values()))
    return {
        "quant_method": "fp8",
        "activation_scheme": PLAIN_STATE_DICT,
        "weight_block_size": list(layer.block_size),
        "scale_fmt": "fp32" if layer.scale_format == "fp32" else "e8m0",
    }


def make_savable(model: Any, origin: Origin | None = None) -> None:
    """Make `save_pretrained` write a transformers model as an ordinary FP8 checkpoint."""
    former, may_be_a_part = getattr(model, "hf_quantizer", None), origin is None and model.base_model is model
    if origin is None and isinstance(former, _Quantizer):
        origin = former.origin
    elif origin is None and model.config.model_type != type(model.config).model_type:
        origin = Origin(set())  # The config is saved with its class's type, whose names are the model's own.
    elif origin is None:
        used = getattr(model, "_weight_conversions", None)
        origin = Origin(identities(used) if used else None)
    model.hf_quantizer = _Quantizer(PlaceLayers({}))
    model.hf_quantizer.origin = origin
    model.is_quantized = False  # which would forbid casts such as .half(), and our layers survive them
    try:
        writer = Writer(model, origin, reads_weights=False)
        model.config.quantization_config = _config_of_a_part(writer) if may_be_a_part else writer.config
    except ValueError:  # The model runs all the same, and saving it raises this again.
        vars(model.config).pop("quantization_config", None)
