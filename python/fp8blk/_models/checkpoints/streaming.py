"""Quantizes a checkpoint into another folder, holding one output shard and one input tensor at a time."""

import json
import math
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm  # type: ignore[import-untyped]

from .files import CONFIG, INDEX, SINGLE_FILE
from .layout import Layout, WrittenLayout
from .plan import Plan
from .quantizing import Quantizer
from .side_files import SideFiles
from .source import Source

_INCOMPLETE = ".incomplete-"


@dataclass
class Report:
    bytes_read: int
    bytes_written: int
    shards: int


def check_destination(destination: Path) -> None:
    found = list(destination.iterdir()) if destination.is_dir() else []
    if found or (destination.exists() and not destination.is_dir()):
        leftovers = [str(path) for path in found if _INCOMPLETE in path.name]
        remedy = (
            f". Remove {' and '.join(leftovers)}, left by a run that was killed, unless one is still running"
        )
        raise FileExistsError(
            f"{destination} exists and is not an empty folder; nothing is ever overwritten"
            + remedy * bool(leftovers)
        )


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


def _written_layout(source: Source, layers: list[str]) -> Layout:
    """The source's own, but with stacked experts apart or transposed where the readers want them so."""
    usual, shapes = WrittenLayout(source.parameters, source.layout.used, layers), dict(source.layout.shapes)
    for route in (route for layer in source.parameters.layers for route in source.routes_of(layer)):
        if (other := usual.route_to.get(route.targets[0])) is None:
            continue
        is_cut = other.is_apart and not route.is_apart and route.layers[0] in layers
        is_turned = other.names == route.names and (b := usual.bundle(other)) and b.stored[0].is_transposed
        if is_cut or is_turned:
            for name in route.names:
                shapes.pop(name, None)
            shapes |= {name: usual.shapes[name] for name in other.names}
    return source.layout if shapes == source.layout.shapes else Layout(source.parameters, shapes)


class Job:
    """Everything is checked and decided when it is made, and `run` does the work.

    Attributes:
        choice: the layers and the block size.
        plan, side_files: each has something to tell the user before the work starts.
    """

    def __init__(
        self, folder: Path, *, skip: list[str], block_size: tuple[int, int] | None, scale_format: str | None
    ) -> None:
        self.source = source = Source(folder)
        for name in source.spellings:
            raise source.error(name, "is FP8 already; load this checkpoint with fp8blk.from_pretrained")
        self.choice, layers, self.recipe = source.choose(None, skip, block_size, scale_format)
        layout = _written_layout(source, layers)
        recipes = dict.fromkeys(layers, self.recipe)
        self.plan = Plan(layout, recipes, source.quantization.cache, self.choice.on_load)
        self.side_files = SideFiles(folder, set(source.tensors.paths.values()))

    def _tensors(self, quantizer: Quantizer) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """Each written matrix or tensor: its name, and what is stored for it."""
        layout, read = self.source.layout, self.source.tensors.read
        for route in layout.routes:
            written = self.plan.layout.route_to[route.targets[0]]
            if written.names[0] not in self.plan.entries:
                for name in route.names:
                    is_turned = self.plan.layout.shapes[name] != layout.shapes[name]
                    yield name, {name: read(name).mT.contiguous() if is_turned else read(name)}
                continue
            bundle = self.plan.layout.bundle(written)
            assert bundle is not None
            is_same = written.names == route.names
            weights = quantizer.stored(route) if is_same else iter(bundle.to_stored(quantizer.held(route)))
            for matrix in bundle.stored:
                yield matrix.name, self.plan.tensors(matrix.name, next(weights))
            del weights
        yield from ((name, {self.plan.cache_name(name): read(name)}) for name in layout.strays)

    def _write_shards(self, shards: _Shards, device: torch.device) -> None:
        sizes = {name: math.prod(shape) for name, shape in self.plan.layout.shapes.items()}
        with tqdm(total=sum(sizes.values()), desc="Quantizing", unit=" values", unit_scale=True) as progress:
            for name, tensors in self._tensors(Quantizer(self.source, self.recipe, device)):
                shards.add(tensors)
                tensors.clear()  # or they would outlast their shard
                progress.update(sizes[name])
            shards.flush()

    def run(self, destination: Path, max_shard_bytes: int, device: torch.device) -> Report:
        """The work is done on the destination's file system, and config.json arrives last."""
        check_destination(destination)
        destination = destination.resolve()
        destination.parent.mkdir(parents=True, exist_ok=True)
        nearby = destination if destination.exists() else destination.parent
        with tempfile.TemporaryDirectory(prefix=f"{destination.name}{_INCOMPLETE}", dir=nearby) as temporary:
            work = Path(temporary)
            shards, finished = _Shards(work, max_shard_bytes), work / "finished"
            self._write_shards(shards, device)
            finished.mkdir()
            self.side_files.copy_to(finished)
            _write_json(work / "last", self.source.content | {"quantization_config": self.plan.config})
            for part in work.glob("part-*"):
                shutil.copymode(
                    work / "last", part
                )  # safetensors writes files that only their owner can read
            shards.publish(finished)
            destination.mkdir(exist_ok=True)
            if any(path != work for path in destination.iterdir()):
                raise FileExistsError(f"{destination} is no longer empty; nothing is ever overwritten")
            moves = {path: destination / path.name for path in finished.iterdir()}
            _move_all(moves | {work / "last": destination / CONFIG})
        bytes_read = sum(path.stat().st_size for path in set(self.source.tensors.paths.values()))
        return Report(bytes_read, shards.total_bytes, len(shards.parts))


def _move_all(moves: dict[Path, Path]) -> None:
    """Or none, if it is interrupted."""
    try:
        for old, new in moves.items():
            old.rename(new)
    except BaseException:
        for old, new in moves.items():
            if new.exists() and not old.exists():
                new.rename(old)
        raise
