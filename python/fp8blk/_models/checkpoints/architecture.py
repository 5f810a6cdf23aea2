"""The model that a config describes, and where in it each of a checkpoint's tensors belongs."""

import copy
import json
import re
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from ...nn import Experts, Linear
from .. import forms, layer_choice
from .files import CONFIG, read_json
from .recipes import pop_quantization

_EXPERT_NUMBER = re.compile(r"\.(\d+)\.[^.]+\.weight$")


def make_config(path: Path, content: dict[str, Any], **kwargs: Any) -> tuple[Any, dict[str, Any]]:
    """transformers' config for the content of the file at `path`, and the keywords that are not for it."""
    if (
        not isinstance(model_type := content.get("model_type"), str)
        or model_type not in transformers.CONFIG_MAPPING
    ):
        raise ValueError(
            f"{path}: model_type is {json.dumps(model_type)}, which transformers {transformers.__version__} "
            "does not know; upgrade it, as fp8blk runs no code from a checkpoint"
        )
    with tempfile.TemporaryDirectory() as folder:  # AutoConfig reads only files
        Path(folder, CONFIG).write_text(json.dumps(content))
        try:
            return transformers.AutoConfig.from_pretrained(
                folder, trust_remote_code=False, return_unused_kwargs=True, **kwargs
            )
        except Exception as error:  # each model validates in its own way
            raise ValueError(f"{path}: {' '.join(str(error).split())}") from error


def make_skeleton(path: Path, config: Any) -> Any:
    """The model on the meta device."""
    named = getattr(transformers, str((config.architectures or [""])[0]), None)
    is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
    try:
        model_class: Any = named if is_model else transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        config = copy.deepcopy(config)
        config._attn_implementation = "eager"  # others may load kernels
        with torch.device("meta"):
            return model_class(config)
    except Exception as error:
        keys = [key for key, value in config.to_dict().items() if (value,) == error.args]
        reason = f"it does not know {keys[0]} {error.args[0]!r}" if keys else repr(error)
        raise ValueError(f"{path}: transformers cannot build a language model from it: {reason}") from error


def weight_shapes(path: Path) -> list[tuple[int, ...]]:
    """Each `(N, K)` among the matrices that `convert` would quantize in the model of this config file."""
    content = read_json(path)
    pop_quantization(content)
    model = make_skeleton(path, make_config(path, content)[0])
    layers = map(model.get_submodule, layer_choice.choose(model, None, ()).names)
    return list(
        dict.fromkeys(tuple(w.shape[-2:]) for layer in layers for w in layer.parameters() if w.dim() > 1)
    )


@dataclass(frozen=True)
class Place:
    layer: str
    parameter: str
    shape: tuple[int, ...] | None
    """What the tensor's must be. None if transformers rearranges it in a way that codes cannot follow."""
    expert: int | None = None
    """Set if the tensor is one expert's matrix in a stack."""
    half: int = 0
    """1 for an up projection, which goes below the gate."""


def _expert_stackers(transforms: Iterable[Any]) -> list[Any]:
    """The converters that stack one matrix an expert into `gate_up_proj` or `down_proj`."""
    forms = {("gate_up_proj", "MergeModulelist", "Concatenate"), ("down_proj", "MergeModulelist")}
    return [
        converter
        for converter in transforms
        if isinstance(converter, WeightConverter)
        and (_parts(converter.target_patterns[0])[-1], *(type(op).__name__ for op in converter.operations))
        in forms
    ]


def _parts(pattern: str) -> list[str]:
    return re.findall(r"\w+", pattern)


def expert_matrix_names(model: Any) -> dict[str, list[str]]:
    """What this architecture's checkpoints call the parts of each stack: "gate_up_proj" may be "w1", "w3"."""
    return {
        _parts(stacker.target_patterns[0])[-1]: [_parts(source)[-2] for source in stacker.source_patterns]
        for stacker in _expert_stackers(get_model_conversion_mapping(model))
    }


def find_places(model: Any, names: Iterable[str]) -> dict[str, Place]:
    """The places of those tensors that the model has one for."""
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    halves = {
        source: half
        for stacker in _expert_stackers(transforms)
        for half, source in enumerate(stacker.source_patterns)
    }
    state, places = model.state_dict(), {}
    for name in names:
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if target not in state and name in state:
            target, pattern = name, None
        if target not in state:
            continue
        layer, _, parameter = target.rpartition(".")
        shape = tuple(state[target].shape)
        if pattern in halves and (number := _EXPERT_NUMBER.search(name)):
            rows = shape[1] // 2 if parameter == "gate_up_proj" else shape[1]
            places[name] = Place(layer, parameter, (rows, shape[2]), int(number[1]), halves[pattern])
        else:
            places[name] = Place(layer, parameter, shape if pattern is None else None)
    return places


def weights_by_layer(model: Any, places: dict[str, Place]) -> dict[str, list[str]]:
    """The names of the weights of each layer that can be made from them directly."""
    layers: dict[str, list[str]] = {
        layer: []
        for layer, module in model.named_modules()
        if (form := forms.form_of(module))
        and form.layer_class in (Linear, Experts)
        and list(form.weights.values()) in ([(False, None)], [(False, "stacked"), (False, None)])
        and form.biases in ((), ("bias",))
        and form.after_down is None
    }
    for name, place in places.items():
        if place.layer in layers and place.parameter != "bias":
            layers[place.layer].append(name)
    return {layer: names for layer, names in layers.items() if names and all(places[n].shape for n in names)}


def _is_linear_elsewhere(module: torch.nn.Module) -> bool:
    """Routers are classes of their own in transformers, but linear layers in vLLM."""
    weight = getattr(module, "weight", None)
    return (
        isinstance(weight, torch.Tensor) and weight.dim() == 2 and not isinstance(module, torch.nn.Embedding)
    )


def left_alone(model: Any, quantized: Iterable[str]) -> list[str]:
    """The layers that another loader would take for FP8 unless the config named them."""
    done = set(quantized)
    return [
        name
        for name, module in model.named_modules()
        if name not in done and (_is_linear_elsewhere(module) or name.endswith(".experts"))
    ]
