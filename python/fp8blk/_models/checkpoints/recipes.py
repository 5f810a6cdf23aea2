"""A checkpoint's `quantization_config`, in each publisher's spelling, and the one that we write."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .files import CONFIG, read_json

MODELOPT_CONFIG = "hf_quant_config.json"

PER_TENSOR, PER_CHANNEL, MXFP8 = (-1, -1), (1, -1), (1, 32)

_CONFIG_KEYS = ("quantization_config", "compression_config")
_SKIP_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_MODELOPT_BLOCKS = {
    "fp8": PER_TENSOR,
    "fp8_per_channel_per_token": PER_CHANNEL,
    "fp8_pb_wo": (128, 128),
    "mxfp8": MXFP8,
}


@dataclass(frozen=True)
class Recipe:
    """None stands for what the config does not say."""

    block_size: tuple[int, int] | None = None
    scale_format: str | None = None
    is_static: bool | None = None
    skip: tuple[str, ...] = ()


class _Section:
    """One JSON object of a config, read without regard to letter case. Null is the same as missing."""

    def __init__(self, path: Path, name: str, content: Any) -> None:
        self.path, self.name = path, name
        if not isinstance(content, dict):
            raise ValueError(f"{path}: {name} is {json.dumps(content)}, expected a JSON object")
        self.values = {key.lower(): value for key, value in content.items() if value is not None}

    def error(self, key: str, expected: str) -> ValueError:
        found = json.dumps(self.values[key]) if key in self.values else "missing"
        return ValueError(f"{self.path}: {self.name}.{key} is {found}, expected {expected}")

    def section(self, key: str) -> "_Section":
        return _Section(self.path, f"{self.name}.{key}", self.values.get(key, {}))

    def word(self, key: str, *choices: str) -> str | None:
        if key not in self.values:
            return None
        word = str(self.values[key]).strip().lower().replace("-", "_").removeprefix("torch.")
        if word not in choices:
            raise self.error(key, f"one of {', '.join(choices)}; fp8blk reads only e4m3 FP8 weights")
        return word

    def block(self, key: str) -> tuple[int, int] | None:
        if key not in self.values:
            return None
        value = self.values[key]
        # compressed-tensors may write "128x128".
        sides = value.lower().split("x") if isinstance(value, str) else value
        try:
            bn, bk = map(float, sides)
        except (TypeError, ValueError):
            bn = bk = 0.0
        if not all(side.is_integer() and (side > 0 or side == -1) for side in (bn, bk)):
            raise self.error(key, "two positive integers, such as [128, 128]")
        return int(bn), int(bk)

    def skipped(self) -> tuple[str, ...]:
        patterns = []
        for key in _SKIP_KEYS:
            value = self.values.get(key, [])
            names = [value] if isinstance(value, str) else value
            if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
                raise self.error(key, "a list of module names")
            patterns += names
        return tuple(patterns)


def _fp8(config: _Section, is_mxfp8: bool) -> Recipe:
    config.word("fmt", "e4m3", "e4m3fn", "float8_e4m3fn")
    scale_fmt = config.word("scale_fmt", "ue8m0", "e8m0", "float", "fp32", "float32")
    scheme = config.word("activation_scheme", "dynamic", "static")
    return Recipe(
        config.block("weight_block_size") or (MXFP8 if is_mxfp8 else None),
        "ue8m0" if is_mxfp8 or scale_fmt in ("ue8m0", "e8m0") else "fp32" if scale_fmt else None,
        scheme == "static" if scheme else None,
        config.skipped(),
    )


def _compressed_group(group: _Section, skip: tuple[str, ...]) -> Recipe:
    weights, inputs = group.section("weights"), group.section("input_activations")
    for tensors in (weights, inputs):
        tensors.word("type", "float")
        tensors.word("num_bits", "8", "8.0")
        tensors.word("symmetric", "true")
    strategy = weights.word("strategy", "block", "channel", "tensor", "group")
    block_size = {"channel": PER_CHANNEL, "tensor": PER_TENSOR}.get(strategy or "")
    if strategy == "group" or (strategy is None and "group_size" in weights.values):
        width = weights.values.get("group_size")
        if not isinstance(width, int) or (width < 1 and width != -1):
            raise weights.error("group_size", "a positive integer")
        block_size = (1, width)
    dynamic = inputs.word("dynamic", "true", "false")
    block_size = block_size or weights.block("block_structure")
    return Recipe(block_size, None, dynamic == "false" if dynamic else None, skip)


def _compressed_tensors(config: _Section) -> Recipe:
    groups = config.section("config_groups")
    recipes = {_compressed_group(groups.section(name), config.skipped()) for name in groups.values}
    if len(recipes) > 1:
        raise ValueError(
            f"{config.path}: {groups.name} has {len(recipes)} recipes, expected one for all layers"
        )
    return recipes.pop() if recipes else Recipe(skip=config.skipped())


def _modelopt(config: _Section) -> Recipe:
    algorithm = config.word("quant_algo", *_MODELOPT_BLOCKS)
    return Recipe(_MODELOPT_BLOCKS.get(algorithm or ""), skip=config.skipped())


def _parse(config: _Section) -> Recipe:
    method = config.word("quant_method", "fp8", "mxfp8", "compressed_tensors", "modelopt")
    if method == "modelopt" or (method is None and "quant_algo" in config.values):
        return _modelopt(config)
    if method == "compressed_tensors" or (method is None and "config_groups" in config.values):
        return _compressed_tensors(config)
    return _fp8(config, is_mxfp8=method == "mxfp8")


def pop_quantization(config: dict[str, Any]) -> list[tuple[str, Any]]:
    """Remove from the content of a config.json what it says of quantization."""
    return [
        (key, content)
        for owner in (config, config.get("text_config"))
        if isinstance(owner, dict)
        for key in list(owner)
        if key.lower() in _CONFIG_KEYS and (content := owner.pop(key))
    ]


def read_config(folder: Path) -> tuple[dict[str, Any], Recipe]:
    """The content of config.json without its quantization, and that."""
    config = read_json(folder / CONFIG)
    sections = [_Section(folder / CONFIG, *item) for item in pop_quantization(config)]
    if not sections and (path := folder / MODELOPT_CONFIG).is_file():
        return config, _modelopt(_Section(path, "quantization", read_json(path).get("quantization")))
    return config, _parse(sections[0]) if sections else Recipe()


def written_config(
    block_size: Sequence[int], scale_format: str, is_static: bool, left_alone: Sequence[str]
) -> dict[str, Any]:
    """DeepSeek's and transformers' form, or compressed-tensors' for the one recipe that only it can say."""
    if tuple(block_size) == PER_CHANNEL and scale_format == "fp32":
        common = {"type": "float", "num_bits": 8, "symmetric": True}
        inputs = {"strategy": "tensor" if is_static else "token", "dynamic": not is_static}
        group = {
            "targets": ["Linear"],
            "weights": common | {"strategy": "channel", "dynamic": False},
            "input_activations": common | inputs,
        }
        return {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": list(left_alone),
        }
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "static" if is_static else "dynamic",
        "weight_block_size": None if tuple(block_size) == PER_TENSOR else list(block_size),
        **({} if scale_format == "fp32" else {"scale_fmt": "ue8m0"}),
        "modules_to_not_convert": list(left_alone),
    }
