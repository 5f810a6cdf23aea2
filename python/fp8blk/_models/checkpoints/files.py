"""A checkpoint's folder, its JSON files and its tensors, with errors that name the file and the tensor."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..._backends.reference.pieces import leading_pieces
from ..._backends.reference.quantizers import NAN_CODE
from ...nn._layer import CODES, bits

CONFIG = "config.json"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
HUB_KEYWORDS = ("revision", "token", "cache_dir", "force_download", "local_files_only")

_SIDE_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "LICENSE*")
_LENGTH_BYTES = 8
_DTYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": CODES,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
}


def find_folder(
    name_or_folder: str | os.PathLike[str], subfolder: str = "", *, weights: bool = True, **hub_keywords: Any
) -> Path:
    path = Path(name_or_folder).expanduser()
    if path.is_dir():
        return path / subfolder
    if path.exists():
        raise NotADirectoryError(f"{path} is a file, expected the folder that holds {CONFIG} and the weights")
    prefix = f"{subfolder}/" if subfolder else ""
    try:
        folder = snapshot_download(
            str(name_or_folder),
            allow_patterns=[
                prefix + name for name in (("*.safetensors", *_SIDE_FILES) if weights else (CONFIG,))
            ],
            # Other formats of the same weights. Numbered folders are sentence-transformers' modules.
            ignore_patterns=[f"{prefix}[!0-9]*/*.safetensors", f"{prefix}consolidated*"],
            **hub_keywords,
        )
    except (OSError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise FileNotFoundError(
            f"{name_or_folder} is not a folder, nor a model on the Hub: {reason}"
        ) from error
    return Path(folder, subfolder)


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing, expected a Hugging Face model's folder")
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path}: holds a {type(content).__name__}, expected a JSON object")
    return content


def _where_it_ends(path: Path) -> str:
    """What a file that safetensors refuses is short of, if its header can say."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = _LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if start > size:
            return "it is truncated within its header, or is not safetensors (a Git LFS pointer, perhaps)"
        try:
            header = json.loads(file.read(start - _LENGTH_BYTES))
            header.pop("__metadata__", None)
            ends = sorted((start + entry["data_offsets"][1], name) for name, entry in header.items())
        except (ValueError, TypeError, LookupError, AttributeError):
            return "its header is damaged"
    cut = next((name for end, name in ends if end > size), None)
    return f"it is truncated to {size} of {ends[-1][0]} bytes, within {cut}" if cut else "it is damaged"


class Tensors:
    """The tensors of a single-file or sharded checkpoint, read one at a time."""

    def __init__(self, folder: Path, extra_files: Iterable[str] = ()) -> None:
        self.folder = folder
        self._handles: dict[Path, Any] = {}
        if (folder / SINGLE_FILE).is_file():
            self.paths = dict.fromkeys(self._open(folder / SINGLE_FILE).keys(), folder / SINGLE_FILE)
        elif (folder / INDEX).is_file():
            self.paths = self._from_index(folder / INDEX)
        else:
            raise FileNotFoundError(
                f"{folder} has neither {SINGLE_FILE} nor {INDEX}; only safetensors are read, never pickles"
            )
        for path in filter(Path.is_file, (folder / file for file in extra_files)):
            self.paths |= dict.fromkeys(self._open(path).keys(), path)

    def _from_index(self, index: Path) -> dict[str, Path]:
        listed = read_json(index).get("weight_map")
        if not isinstance(listed, dict) or not all(isinstance(file, str) for file in listed.values()):
            raise ValueError(f"{index}: has no weight_map, expected one from tensor names to file names")
        paths: dict[str, Path] = {}
        for file, name in {file: name for name, file in listed.items()}.items():
            if not (self.folder / file).is_file():
                raise FileNotFoundError(f"{self.folder / file} is missing, and {index.name} has {name} in it")
            paths |= dict.fromkeys(self._open(self.folder / file).keys(), self.folder / file)
        if name := min(listed.keys() - paths.keys(), default=""):
            raise ValueError(f"{self.folder / listed[name]}: {name} is missing, though {index.name} lists it")
        return paths

    def _open(self, path: Path) -> Any:
        if path not in self._handles:
            if len(self._handles) >= 64:  # a large model has more shards than a process may have open
                del self._handles[next(iter(self._handles))]
            try:
                # Not mmap, whose pages would stay in this process's memory until the file is closed.
                self._handles[path] = safe_open(path, "pt", backend="pread")
            except SafetensorError as error:
                raise ValueError(f"{path}: {_where_it_ends(path)}; download it again ({error})") from None
        return self._handles[path]

    def __contains__(self, name: str) -> bool:
        return name in self.paths

    def error(self, name: str, complaint: str) -> ValueError:
        return ValueError(f"{self.paths[name]}: {name} {complaint}")

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._open(self.paths[name]).get_slice(name).get_shape())

    def dtype(self, name: str) -> str:
        """As safetensors spells it: "BF16", "F8_E4M3"."""
        return str(self._open(self.paths[name]).get_slice(name).get_dtype())

    def form(self, name: str) -> tuple[tuple[int, ...], torch.dtype]:
        """The shape and the dtype that `read` gives."""
        shape, dtype = self.shape(name), self.dtype(name)
        if dtype == "F4":
            return (*shape[:-1], shape[-1] // 2), torch.float4_e2m1fn_x2
        return shape, _DTYPES[dtype]

    def is_codes(self, name: str) -> bool:
        return self.dtype(name) == "F8_E4M3"

    def read(self, name: str) -> Tensor:
        tensor: Tensor = self._open(self.paths[name]).get_tensor(name)
        if any(_has_nan(piece) for (piece,) in leading_pieces(tensor)):
            raise self.error(name, "holds NaN, expected numbers; the checkpoint is damaged")
        return tensor


def _has_nan(piece: Tensor) -> bool:
    if piece.numel() == 0 or not piece.is_floating_point() or piece.dtype == torch.float4_e2m1fn_x2:
        return False
    if piece.dtype == CODES:
        return bool((bits(piece) & NAN_CODE).max() == NAN_CODE)
    return bool((piece.to(torch.float32) if piece.element_size() == 1 else piece).max().isnan())
