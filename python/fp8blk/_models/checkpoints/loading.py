"""`from_pretrained`. We make the FP8 layers from their tensors, and transformers makes the rest."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig

from ..._ops import expectations as expect
from ...nn._layer import QuantizedLayer
from .. import layer_choice
from ..convert import finish
from ..report import announce
from . import architecture, strays
from .files import CONFIG, HUB_KEYWORDS, find_folder, read_json
from .origin import AsPublished, Origin
from .quantizer import PlaceLayers, make_savable
from .quantizing import Quantizer
from .readers import Entry
from .source import Source
from .state_reader import StateReader
from .weights import Matrix

_logger = logging.getLogger("fp8blk")
_STAYS = "and stays so; leave out filter, skip, block_size and scale_format"


def _model_dtype(source: Source, asked: torch.dtype | str | None) -> torch.dtype:
    if asked is None or asked == "auto":
        stored = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
        matrices = (n for n, shape in source.layout.shapes.items() if len(shape) == 2 and n in source.tensors)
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


def _origin(source: Source, state: StateReader, keeps_other_parts: bool) -> Origin:
    tensors, spellings, layout = source.tensors, source.spellings, source.layout
    names = {route.targets[0]: route.names for route in layout.routes}
    origin = Origin(layout.used, names, source.quantization.cache)
    origin.config_keys = architecture.keys_left_out(source.config, source.content)
    carried = [name for name in source.strays if keeps_other_parts or strays.is_for_servers(name)]
    if state.tables or any(spelling.is_mxfp4 for spelling in spellings.values()):
        carried += state.widened
        forms = {n: tensors.form(n) for spelling in spellings.values() for n in spelling.names}
        in_bf16 = {name for name in tensors.paths if tensors.dtype(name) == "BF16"}
        origin.published = AsPublished(source.quantization.content, spellings, forms, in_bf16)
    for name in (*carried, *state.unused):
        spelling = spellings.get(name)
        if spelling and spelling.scale and not spelling.is_mxfp4 and not origin.published:
            matrix = Matrix(name, spelling.shape)
            weight, recipe = state.reader.read(matrix, spelling, [name])
            origin.weights.append((Entry(matrix, replace(recipe, block_size=weight.block_size)), weight))
        else:
            origin.tensors |= {key: tensors.read(key) for key in (spelling.names if spelling else [name])}
    return origin


def _check_recipe_stays(
    folder: Path, layers: Iterable[QuantizedLayer], block_size: Sequence[int] | None, scale_format: str | None
) -> None:
    for layer in layers:
        keeps_blocks = tuple(block_size or layer.block_size) == layer.block_size
        if not keeps_blocks or scale_format not in (None, layer.scale_format):
            raise ValueError(f"{folder} is quantized already, in blocks of {layer.block_size}, {_STAYS}")


def _check_complete(source: Source, missing: Iterable[str], has_new_head: bool) -> None:
    """With another class than the checkpoint's, transformers initializes the head and says so."""
    model = source.skeleton
    base = "" if model.base_model is model else f"{model.base_model_prefix}."
    if names := sorted(name for name in missing if not has_new_head or name.startswith(base)):
        others = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
        raise ValueError(
            f"{source.tensors.folder}: {names[0]} is in none of its files{others}, but {CONFIG} needs it"
        )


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
    model_class: Any = None,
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
    source = Source(folder, model_class, **kwargs)
    if (folder / "adapter_config.json").is_file():
        _logger.warning("%s holds an adapter, which is not applied; model.load_adapter applies it", folder)

    keywords = {"use_kernels": False} | source.unused | architecture.model_keywords(source.skeleton, folder)

    choice = None
    if source.spellings:
        if filter or skip:
            raise ValueError(f"{folder} is quantized already, {_STAYS}")
        on_load, recipe = frozenset(source.layers_on_load()), source.quantization.on_load
        chosen = [*source.quantized_layers(), *on_load]
    else:
        choice, chosen, recipe = source.choose(filter, skip, block_size, scale_format)
        on_load = choice.on_load
    dtype = _model_dtype(source, dtype or torch_dtype)
    state = StateReader(source, chosen, Quantizer(source, recipe, target or torch.device("cpu")), dtype)
    if source.spellings:
        _check_recipe_stays(folder, state.layers.values(), block_size, scale_format)
    if state.widened:
        message = "fp8blk has no layer for %d quantized weights, such as %s; they run in %s"
        _logger.warning(message, len(state.widened), state.widened[0], dtype)
    named = source.content.get("architectures") or ()
    is_own_class = model_class is None or type(source.skeleton).__name__ in named
    is_cut = any(keyword.endswith(("layers", "layer")) for keyword in kwargs)
    origin = _origin(source, state, keeps_other_parts=is_own_class and not is_cut)

    tensors, layers = state.tensors, state.layers
    dtypes: dict[str, torch.dtype] = {}
    for name, layer in layers.items():
        layer.compute_dtype, layer.is_quantized_on_load = dtype, name in on_load
        own = dict(layer.named_parameters(name, recurse=False))
        tensors |= own
        dtypes |= {key: parameter.dtype for key, parameter in own.items()}
    # transformers reports the parts that the model leaves out.
    tensors |= {name: torch.empty(0) for name in source.strays if not strays.is_for_servers(name)}
    if generation_config is None and (path := folder / "generation_config.json").is_file():
        own_class = getattr(source.skeleton, "generation_config_class", GenerationConfig)
        generation_config = own_class.from_dict(read_json(path))
    keywords.pop("name_or_path", None)
    model, loading_info = type(source.skeleton).from_pretrained(
        None,
        config=source.config,
        state_dict=tensors,
        # The tables come later, so that a device map neither counts them nor moves them.
        quantization_config=PlaceLayers(layers | {name: nn.Identity() for name in state.tables}),
        dtype=dtype,
        device_map=None if target else device_map,
        generation_config=generation_config,
        output_loading_info=True,
        **keywords,
    )
    tensors.clear()
    for name, table in state.tables.items():
        model.set_submodule(name, table.eval())
    _check_complete(source, loading_info["missing_keys"], has_new_head=not is_own_class)

    # transformers widens whatever has the name of a module that it keeps in fp32.
    for name, own_dtype in dtypes.items():
        parameter = model.get_parameter(name).requires_grad_(False)
        parameter.data = parameter.data.to(own_dtype)
    model.name_or_path = model.config.name_or_path = str(name_or_folder)
    model = model.to(target) if target else model
    architecture.keep_dtype_through_norms(model)
    finish(model)
    make_savable(model, origin)
    announce(model, choice)
    return (model, loading_info) if output_loading_info else model
