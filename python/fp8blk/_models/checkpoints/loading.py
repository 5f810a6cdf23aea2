"""`from_pretrained`. We make the FP8 layers from their tensors, and transformers makes the rest."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from ..._ops import expectations as expect
from ..._ops.weights import dequantize_weight
from ...nn._layer import QuantizedLayer
from .. import layer_choice
from . import weights
from .files import CONFIG, HUB_KEYWORDS, find_folder, read_json
from .layer_reader import LayerReader
from .recipes import Recipe
from .saving import PlaceLayers, make_savable
from .source import Source

_logger = logging.getLogger("fp8blk")


def _model_dtype(source: Source, asked: torch.dtype | str | None) -> torch.dtype:
    if asked is None or asked == "auto":
        stored = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
        matrices = (name for name in source.places if len(source.tensors.shape(name)) == 2)
        candidates = (source.config.dtype, *(stored.get(source.tensors.dtype(name)) for name in matrices))
        return next((dtype for dtype in candidates if dtype in expect.FLOAT_DTYPES), torch.bfloat16)
    dtype = getattr(torch, asked, asked) if isinstance(asked, str) else asked
    if dtype not in expect.FLOAT_DTYPES:
        raise ValueError(
            f"fp8blk.from_pretrained: dtype is {asked!r}, expected 'auto', "
            f"{expect.any_of(expect.FLOAT_DTYPES)}; "
            "it is that of the activations, and of the weights that are not quantized"
        )
    return dtype


def _read_state(
    source: Source, chosen: list[str], recipe: Recipe, dtype: torch.dtype, device: torch.device
) -> tuple[dict[str, QuantizedLayer], dict[str, Tensor]]:
    """The FP8 layers by name, and the whole model's tensors."""
    tensors = source.tensors
    owned = {name for layer in chosen for name in source.layers[layer]}
    scales = {
        s for name in tensors.paths if tensors.is_codes(name) for s in weights.companions(tensors, name)
    }
    names_by_place = {(place.layer, place.parameter): name for name, place in source.places.items()}

    reader = LayerReader(source, recipe, device)
    layers: dict[str, QuantizedLayer] = {}
    state: dict[str, Tensor] = {}
    for layer in chosen:
        bias = None
        if getattr(source.skeleton.get_submodule(layer), "bias", None) is not None:
            if (layer, "bias") not in names_by_place:
                raise ValueError(f"{tensors.paths[source.layers[layer][0]]}: {layer}.bias is missing")
            owned.add(names_by_place[layer, "bias"])
            bias = tensors.read(names_by_place[layer, "bias"]).to(dtype)
        layers[layer] = reader.layer(layer, bias)
        state |= layers[layer].state_dict(prefix=f"{layer}.")

    widened = []
    for name in tensors.paths:
        if name in owned or name in scales or name in state:
            continue
        if not tensors.is_codes(name):
            # A tensor without a place is only reported, or ignored, by transformers.
            state[name] = tensors.read(name) if name in source.places else torch.empty(0)
        elif name in source.places:
            assert recipe.block_size is not None
            weight = weights.with_scales(tensors, name, tensors.read(name), replace(recipe, is_static=False))
            state[name] = dequantize_weight(weight.codes, weight.scales, recipe.block_size, dtype=dtype)
            widened.append(name)
        else:
            state[name] = torch.empty(0)
    if widened:
        _logger.warning(
            "fp8blk has no layer for %d FP8 weights, such as %s; they run in %s",
            len(widened),
            widened[0],
            dtype,
        )
    return layers, state


def _single_device(device: Any, device_map: Any) -> torch.device | None:
    """Where the whole model goes, or None if transformers is to spread it."""
    if device is not None and device_map is not None:
        raise ValueError("fp8blk.from_pretrained: got both device and device_map, expected one of them")
    if isinstance(device_map, dict) and list(device_map) == [""]:
        device_map = device_map[""]
    if isinstance(device_map, dict) or device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        return None
    return torch.device(next(where for where in (device, device_map, "cpu") if where is not None))


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    device_map: Any = None,
    dtype: torch.dtype | str | None = None,
    torch_dtype: torch.dtype | str | None = None,
    filter: layer_choice.Filter | None = None,
    skip: str | Iterable[str] = (),
    block_size: Sequence[int] | None = None,
    scale_format: str | None = None,
    subfolder: str = "",
    generation_config: Any = None,
    output_loading_info: bool = False,
    **kwargs: Any,
) -> Any:
    for keyword in ("config", "quantization_config", "state_dict", "gguf_file", "variant", "key_mapping"):
        if kwargs.pop(keyword, None) is not None:
            raise ValueError(
                f"fp8blk.from_pretrained: {keyword} is not supported; load the model with transformers, "
                "and pass it to fp8blk.convert"
            )
    kwargs.pop("trust_remote_code", None)  # only transformers' own models are ever built
    target = _single_device(device, device_map)
    hub_keywords = {keyword: kwargs.pop(keyword) for keyword in HUB_KEYWORDS if keyword in kwargs}
    folder = find_folder(name_or_folder, subfolder, **hub_keywords)
    source = Source(folder, **kwargs)

    if source.is_quantized:
        recipe = weights.complete(source.recipe, source.tensors)
        keeps_recipe = tuple(block_size or recipe.block_size or ()) == recipe.block_size
        if filter or skip or not keeps_recipe or scale_format not in (None, recipe.scale_format):
            raise ValueError(
                f"{folder} is quantized already, in blocks of {recipe.block_size}, and stays so; "
                "leave out filter, skip, block_size and scale_format"
            )
        chosen = [layer for layer, names in source.layers.items() if all(map(source.tensors.is_codes, names))]
    else:
        chosen, recipe = source.choose(filter, skip, block_size, scale_format)

    dtype = _model_dtype(source, dtype or torch_dtype)
    layers, state = _read_state(source, chosen, recipe, dtype, target or torch.device("cpu"))
    if generation_config is None and (path := folder / "generation_config.json").is_file():
        generation_config = GenerationConfig.from_dict(read_json(path))
    keywords = {"use_kernels": False} | source.unused
    keywords.pop("name_or_path", None)
    model, report = type(source.skeleton).from_pretrained(
        None,
        config=source.config,
        state_dict=state,
        quantization_config=PlaceLayers(layers),
        dtype=dtype,
        device_map=None if target else device_map,
        generation_config=generation_config,
        output_loading_info=True,
        **keywords,
    )
    del state
    if missing := sorted(report["missing_keys"]):
        others = f" (and {len(missing) - 1} more)" if len(missing) > 1 else ""
        raise ValueError(f"{folder}: {missing[0]} is in none of its files{others}, but {CONFIG} needs it")

    for layer in layers.values():
        layer.requires_grad_(False)
    model.name_or_path = model.config.name_or_path = str(name_or_folder)
    model._weight_conversions = None  # it saw our layers under their new names, so save by the usual ones
    make_savable(model)
    model = model.to(target) if target else model
    return (model, report) if output_loading_info else model
