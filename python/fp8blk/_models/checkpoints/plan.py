"""How a checkpoint is written, so that transformers and vLLM read it rightly or refuse it.

Blocks are written in DeepSeek's form, `quant_method: fp8`. The two readers disagree on that form for every
other recipe, so those are written as compressed-tensors.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ... import _scales
from ...nn._layer import bits
from . import readers
from .layout import Layout, Route, Shapes, is_llama_4
from .left_alone import left_alone
from .parameters import layer_of
from .readers import Entry
from .recipes import ON_LOAD, PER_CHANNEL, PER_TENSOR, PLAIN_STATE_DICT, Recipe
from .vllm_names import unlistable, vllm_names
from .weights import Weight

_FLOAT8 = {"type": "float", "num_bits": 8, "symmetric": True}


def _entries(layout: Layout, recipes: Mapping[str, Recipe]) -> Iterator[Entry]:
    for route in layout.routes:
        found = {recipes.get(layer_of(t)) if t in layout.parameters.matrices else None for t in route.targets}
        if found == {None}:
            continue
        recipe, bundle = found.pop(), layout.bundle(route)
        if found or recipe is None or recipe.block_size is None:
            raise ValueError(
                f"fp8blk: a checkpoint holds {' and '.join(route.layers)} in one tensor, but they are not "
                "quantized alike; convert all of them in one recipe, or none"
            )
        if bundle is None:
            raise ValueError(
                f"fp8blk: a checkpoint holds {route.targets[0]} in a form that codes cannot take; "
                "leave the layer out with skip"
            )
        bn, bk = recipe.block_size
        for matrix, height in zip(bundle.stored, bundle.stored_heights([bn] * len(bundle.held)), strict=True):
            yield Entry(matrix, replace(recipe, block_size=(height, bk)), route)


def _expressible(heights: Iterable[int], bk: int) -> tuple[int, int]:
    """The nearest block size that a config can state. Repeating scales to fill it changes no value."""
    bn = math.gcd(*(max(height, 0) for height in heights))
    if bk == -1:
        return PER_CHANNEL if bn else PER_TENSOR
    return bn or bk, bk


def _group(entry: Entry, targets: list[str]) -> dict[str, Any]:
    (bn, bk), is_static = entry.block_size, entry.recipe.is_static
    weights: dict[str, Any] = {"strategy": "block", "block_structure": [bn, bk]}
    inputs: dict[str, Any] = {"strategy": "group", "group_size": bk}
    if bk == -1:
        weights, inputs = {"strategy": "tensor" if bn == -1 else "channel"}, {"strategy": "token"}
    elif bn == 1:
        weights = {"strategy": "group", "group_size": bk}
    if entry.is_mxfp8:
        weights["scale_dtype"] = inputs["scale_dtype"] = "torch.uint8"
    elif entry.recipe.scale_format == "ue8m0":
        weights["observer_kwargs"] = {"scale_fmt": "ue8m0"}  # the one place that takes any key
    return {
        "targets": targets,
        "weights": _FLOAT8 | weights | {"dynamic": False},
        "input_activations": _FLOAT8
        | ({"strategy": "tensor"} if is_static else inputs)
        | {"dynamic": not is_static},
        "format": "mxfp8-quantized" if entry.is_mxfp8 else "float-quantized",
    }


def _with_experts(layers: Iterable[str]) -> list[str]:
    """compressed-tensors' readers ask about each expert's matrices by name."""
    return [pattern for layer in layers for pattern in (layer, rf"re:^{re.escape(layer)}\.")]


class Plan:
    """
    Args:
        recipes: of the FP8 layers, by name.
        on_load: those of them that are better stored unquantized.
        carried, others: the quantized weights and the other tensors of parts that the model does not build.
        cache: the config's keys for the KV cache.

    Attributes:
        on_load: the layers that are stored so.
        entries: the quantized weights by their stored names.
        config: the `quantization_config`.
        doubts: which reader refuses the checkpoint or needs more, and why.
    """

    def __init__(
        self,
        layout: Layout,
        recipes: Mapping[str, Recipe],
        cache: Mapping[str, Any],
        on_load: Collection[str],
        carried: Iterable[Entry] = (),
        others: Shapes | None = None,
    ) -> None:
        self.layout = layout
        recipes = {
            n: replace(r, scale_format="fp32" if r.scale_format == "fp32" else "ue8m0")
            for n, r in recipes.items()
        }
        later = {name: recipe for name, recipe in recipes.items() if name in on_load}
        if len(set(later.values())) > 1 or len(later) == len(recipes):  # an FP8 config needs some FP8 weight
            later = {}
        self.on_load = later.keys()
        recipes = {name: recipe for name, recipe in recipes.items() if name not in later}
        # Weights of one recipe keep one, also where a file's blocks must be lower for some.
        alike: dict[Recipe, list[Entry]] = {}
        for entry in (*_entries(layout, recipes), *carried):
            alike.setdefault(recipes[entry.route.layers[0]] if entry.route else entry.recipe, []).append(
                entry
            )
        self.entries: dict[str, Entry] = {}
        for entries in alike.values():
            block_size = _expressible((entry.block_size[0] for entry in entries), entries[0].block_size[1])
            recipe = replace(entries[0].recipe, block_size=block_size)
            if (
                block_size == PER_TENSOR
                and not recipe.is_static
                and any(entry.is_expert for entry in entries)
            ):
                recipe = replace(recipe, block_size=PER_CHANNEL)  # vLLM's experts have no such scheme
            for entry in entries:
                by_row = block_size[1] != -1 and readers.vllm_permutes_rows(layout, entry.matrix.name)
                own = replace(recipe, block_size=(1, block_size[1])) if by_row else recipe
                self.entries[entry.matrix.name] = replace(entry, recipe=own)

        if reason := readers.vllm_misreads(layout, self.entries):
            raise ValueError(f"fp8blk: vLLM would misread the checkpoint, as {reason}; convert them in one")
        self.is_compressed, misreading = self._choose_form()
        others = others or {}
        linears, experts = left_alone(layout, self.entries, others)
        if lost := unlistable(layout.parameters.config, linears):
            raise ValueError(
                f"fp8blk: vLLM would misread the checkpoint, as it cannot leave {lost} unquantized; "
                "quantize every layer of the encoder"
            )
        aliases, expert_aliases = (vllm_names(layout.parameters.config, part) for part in (linears, experts))
        if self.is_compressed:
            left = linears + aliases + _with_experts(experts + expert_aliases)
            self.config = self._compressed(left, bool(misreading))
            self.config |= _compressed_cache(cache, [*others, *layout.strays])
        else:
            self.config = self._fp8(linears + experts, bool(misreading)) | dict(cache)
            if aliases or expert_aliases:  # Servers prefer this key, and transformers the other.
                self.config["ignored_layers"] = linears + aliases + experts + expert_aliases
        self.doubts = [f"vLLM refuses it, as {why}" for why in readers.vllm_refusals(layout, self.entries)]
        self.doubts = self.doubts or list(readers.vllm_doubts(layout, self.entries))
        if misreading:
            self.doubts.append(f"transformers' own loader refuses it, as {misreading}")
        else:
            self.doubts += readers.transformers_doubts(layout, self.entries, self.is_compressed)
        if later:
            self._state_on_load(next(iter(later.values())))

    def _state_on_load(self, recipe: Recipe) -> None:
        names = [n for route in self.layout.routes if self._is_on_load(route) for n in route.names]
        self.config[ON_LOAD] = {
            "weights": names,
            "block_size": list(recipe.block_size or ()),
            "scale_fmt": recipe.scale_format,
        }
        self.doubts.append(
            f"it holds the experts, such as {names[0]}, unquantized, as transformers would drop their "
            "scales. Only fp8blk.from_pretrained runs them in FP8. Name a block size to store them in FP8, "
            "in a smaller folder that transformers refuses"
        )

    def _is_on_load(self, route: Route) -> bool:
        return route.layers[0] in self.on_load and route.targets[0] in self.layout.parameters.matrices

    def _choose_form(self) -> tuple[bool, str | None]:
        """Whether it is compressed-tensors, and why transformers must be kept from reading it."""
        layout, entries = self.layout, self.entries.values()
        first = next(iter(entries))
        if (
            any(entry.recipe != first.recipe for entry in entries)
            or first.block_size[1] == -1
            or first.recipe.is_static
            or first.is_mxfp8
            or is_llama_4(layout.parameters.model)
            or readers.ragged_merge(layout, self.entries)
        ):
            return True, readers.transformers_misreads_compressed(layout, self.entries)
        return False, readers.transformers_misreads_fp8(layout, self.entries)

    def _fp8(self, left: list[str], is_closed: bool) -> dict[str, Any]:
        entry, is_for_us = next(iter(self.entries.values())), readers.is_only_served_as_published(self.layout)
        config: dict[str, Any] = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": PLAIN_STATE_DICT if is_for_us else "dynamic",
            "weight_block_size": list(entry.block_size),
            "modules_to_not_convert": left,
        }
        is_pow2 = entry.recipe.scale_format == "ue8m0"
        if is_closed:  # transformers takes only "float" and "ue8m0", and servers take any word.
            return config | {"scale_fmt": "e8m0" if is_pow2 else "fp32"}
        if readers.transformers_must_dequantize(self.layout, self.entries, left):
            config["dequantize"] = True
        return config | ({"scale_fmt": "ue8m0"} if is_pow2 else {})

    def _compressed(self, left: list[str], is_closed: bool) -> dict[str, Any]:
        groups: list[dict[str, Any]] = []
        for recipe, _ in Counter(entry.recipe for entry in self.entries.values()).most_common():
            entries = [entry for entry in self.entries.values() if entry.recipe == recipe]
            targets: dict[str, None] = {}
            for entry in entries if groups else ():  # The first group takes all that the others do not name.
                layers = [layer_of(entry.matrix.name), *(entry.route.layers if entry.route else ())]
                if entry.route and entry.route.is_apart:
                    layers[0] = layers[0].rsplit(".", 2)[0]
                targets |= dict.fromkeys(_with_experts(layers) if entry.is_expert else layers)
            groups.append(_group(entries[0], list(targets) or ["Linear"]))
        formats = {group["format"] for group in groups}
        return {
            "quant_method": "compressed-tensors",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            # transformers takes only the package's own words here, and servers do not look.
            "quantization_status": "compressed_for_servers" if is_closed else "compressed",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": left,
        }

    def cache_name(self, name: str) -> str:
        """vLLM takes a projection's `output_scale` for the KV cache's, but not under compressed-tensors."""
        return re.sub(r"\.([qkv])_proj\.output_scale$", r".\1_scale", name) if self.is_compressed else name

    def tensors(self, name: str, weight: Weight) -> dict[str, Tensor]:
        """A weight's tensors, with the names, shapes and dtypes that the config's readers expect."""
        entry = self.entries[name]
        bn = entry.block_size[0]
        if weight.greatest_height(bn) != bn:
            raise ValueError(
                f"fp8blk: {name} has scales that change within its blocks of {entry.block_size}; "
                "convert the unquantized model instead"
            )
        codes, scales = weight.codes, weight.at_height(bn).scales
        if entry.is_mxfp8:
            values = _scales.to_float(scales, 0)
            scales = _scales.to_exponents(values)
            if not torch.equal(_scales.from_exponents(scales), values):
                raise ValueError(f"fp8blk: {name} has scales that are not powers of two, as MXFP8's must be")
        elif scales.dtype == torch.uint8:  # which vLLM would read as numbers
            scales = _scales.to_float(scales, 0)
        if entry.matrix.is_transposed:
            codes, scales = codes.mT, scales.mT
        is_matrix = codes.dim() == 2
        ending = "_scale" if self.is_compressed else "_scale_inv"
        if not is_matrix and self.layout.parameters.config.model_type == "gpt_oss":
            ending = "_scales"  # vLLM would pass over any other name without a word
        stored = {
            name: codes,
            name + ending: scales.reshape(1) if is_matrix and entry.block_size == PER_TENSOR else scales,
        }
        if weight.input_scale is not None:
            beside = f"{layer_of(name)}.input_scale" if name.endswith(".weight") else f"{name}_input_scale"
            stored[beside] = weight.input_scale.reshape(-1)
        return {key: on_its_own(tensor) for key, tensor in stored.items()}


def on_its_own(tensor: Tensor) -> Tensor:
    """safetensors takes no views."""
    if tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    return bits(tensor).clone(memory_format=torch.contiguous_format).view(tensor.dtype)


def _compressed_cache(cache: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """With a `kv_cache_scheme`, transformers uses each attention's `k_scale`, which must be there."""
    scheme = cache.get("kv_cache_scheme")
    if scheme is None:
        return dict(cache)
    if not any(name.endswith(".k_scale") and not name.endswith("_proj.k_scale") for name in names):
        return {"kv_cache_quant_algo": cache.get("kv_cache_quant_algo", "FP8")}
    usual = _FLOAT8 | {"strategy": "tensor", "dynamic": False}
    return dict(cache) | {"kv_cache_scheme": scheme if isinstance(scheme, dict) else usual}
