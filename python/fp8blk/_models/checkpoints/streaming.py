"""Quantizes a checkpoint into another folder, holding one output shard and one input tensor at a time."""

import json
import math
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm  # type: ignore[import-untyped]

from ..._backends.reference.pieces import matrices, row_pieces
from ..._backends.reference.quantizers import decode
from ...nn._expert_scales import common_height
from . import architecture, weights
from .files import CONFIG, INDEX, SINGLE_FILE
from .recipes import MODELOPT_CONFIG, Recipe, written_config
from .source import Source

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack")
_TEMPLATES = "additional_chat_templates"


@dataclass
class Report:
    bytes_read: int = 0
    bytes_written: int = 0
    shards: int = 0
    tensors: int = 0
    errors: dict[str, float] = field(default_factory=dict)
    """The relative Frobenius error of each weight that was quantized."""


def check_destination(destination: Path) -> None:
    if destination.exists() and not (destination.is_dir() and not any(destination.iterdir())):
        raise FileExistsError(f"{destination} exists and is not an empty folder; nothing is ever overwritten")


class _Shards:
    """Collects tensors, and writes them as numbered parts whose names no loader looks for."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder, limit
        self.parts: list[list[str]] = []
        self.pending: dict[str, Tensor] = {}
        self.pending_bytes = self.total_bytes = 0

    def add(self, tensors: dict[str, Tensor]) -> None:
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self.pending_bytes + size > self.limit:
            self.flush()
        self.pending |= tensors
        self.pending_bytes += size
        self.total_bytes += size

    def flush(self) -> None:
        if self.pending:
            save_file(self.pending, self.folder / f"part-{len(self.parts)}", metadata={"format": "pt"})
            self.parts.append(list(self.pending))
            self.pending, self.pending_bytes = {}, 0

    def publish(self, destination: Path) -> None:
        count = len(self.parts)
        weight_map: dict[str, str] = {}
        for index, names in enumerate(self.parts):
            file = SINGLE_FILE if count == 1 else f"model-{index + 1:05}-of-{count:05}.safetensors"
            (self.folder / f"part-{index}").rename(destination / file)
            weight_map |= dict.fromkeys(names, file)
        if count > 1:
            _write_json(
                destination / INDEX, {"metadata": {"total_size": self.total_bytes}, "weight_map": weight_map}
            )


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _relative_error(values: Tensor, weight: weights.Weight, block_size: tuple[int, int]) -> float:
    error = size = 0.0
    for matrix, codes, scales in matrices(values, weight.codes, weight.scales):
        for rows in row_pieces(matrix):
            exact = matrix[rows].float()
            error += float(decode(codes, scales, rows, block_size).sub_(exact).norm()) ** 2
            size += float(exact.norm()) ** 2
    return math.sqrt(error / size) if size else 0.0


def _quantize_tensors(
    source: Source,
    chosen: list[str],
    recipe: Recipe,
    config: dict[str, Any],
    shards: _Shards,
    device: torch.device,
) -> Report:
    assert recipe.block_size is not None
    bn, bk = recipe.block_size
    tensors, report = source.tensors, Report(tensors=len(source.tensors.paths))
    to_quantize = {name for layer in chosen for name in source.layers[layer]}

    def pass_on(name: str) -> dict[str, Tensor]:
        values = tensors.read(name)
        report.bytes_read += values.nbytes
        if name not in to_quantize:
            return {name: values}
        values = values.to(device)
        parameter = source.places[name].parameter
        weight = weights.quantize(tensors, name, values, recipe, parameter)
        height = (
            common_height(values.shape[1] // 2, bn) if weights.is_gate_up_stack(values, parameter) else bn
        )
        report.errors[name] = _relative_error(values, weight, (height, bk))
        return {key: tensor.cpu() for key, tensor in weights.to_stored(name, weight, config).items()}

    sizes = {name: math.prod(tensors.shape(name)) for name in tensors.paths}
    with tqdm(total=sum(sizes.values()), desc="Quantizing", unit=" values", unit_scale=True) as progress:
        for name, size in sizes.items():
            shards.add(pass_on(name))
            progress.update(size)
        shards.flush()
    report.bytes_written, report.shards = shards.total_bytes, len(shards.parts)
    return report


def _copy_side_files(source: Path, destination: Path) -> None:
    """The tokenizer, the licence and whatever else is not weights."""
    for path in source.iterdir():
        is_weights = path.name.removesuffix(".index.json").endswith(_WEIGHT_SUFFIXES)
        if path.name == _TEMPLATES:
            shutil.copytree(path, destination / path.name)
        elif path.is_file() and not is_weights and path.name not in (CONFIG, MODELOPT_CONFIG):
            shutil.copyfile(path, destination / path.name)


def quantize_folder(
    folder: Path,
    destination: Path,
    *,
    skip: list[str],
    block_size: tuple[int, int] | None,
    scale_format: str | None,
    max_shard_bytes: int,
    device: torch.device,
) -> Report:
    check_destination(destination)
    source = Source(folder)
    if source.is_quantized:
        name = next(filter(source.tensors.is_codes, source.tensors.paths))
        raise source.tensors.error(name, "is FP8 already; load this checkpoint with fp8blk.from_pretrained")
    chosen, recipe = source.choose(None, skip, block_size, scale_format)
    assert recipe.block_size is not None and recipe.scale_format is not None
    # Matrices that transformers has no place for, such as a draft layer's, stay as they are too.
    strays = [
        name.removesuffix(".weight")
        for name in source.tensors.paths
        if name not in source.places and name.endswith(".weight") and len(source.tensors.shape(name)) == 2
    ]
    left_alone = architecture.left_alone(source.skeleton, chosen) + strays
    config = written_config(recipe.block_size, recipe.scale_format, False, left_alone)

    # The work is done on the destination's file system, and config.json arrives last.
    destination = destination.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    nearby = destination if destination.exists() else destination.parent
    with tempfile.TemporaryDirectory(prefix=f"{destination.name}.incomplete-", dir=nearby) as temporary:
        work = Path(temporary)
        shards = _Shards(work, max_shard_bytes)
        report = _quantize_tensors(source, chosen, recipe, config, shards, device)
        (work / "side").mkdir()
        _copy_side_files(folder, work / "side")
        destination.mkdir(exist_ok=True)
        if any(path != work for path in destination.iterdir()):
            raise FileExistsError(f"{destination} is no longer empty; nothing is ever overwritten")
        _write_json(work / "last", source.content | {"quantization_config": config})
        for part in work.glob("part-*"):
            shutil.copymode(work / "last", part)  # safetensors writes files that only their owner can read
        for path in (work / "side").iterdir():
            path.rename(destination / path.name)
        shards.publish(destination)
        (work / "last").rename(destination / CONFIG)
    return report
