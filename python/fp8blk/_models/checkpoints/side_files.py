"""The tokenizer, the licence and whatever else a model's folder holds beside its weights."""

import os
import stat
from pathlib import Path
from shutil import copyfileobj

from .files import CONFIG, INDEX
from .recipes import MODELOPT_CONFIG

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack")


class SideFiles:
    """
    Attributes:
        left_out: a sentence for each reason that something is not copied, with the names.
    """

    def __init__(self, folder: Path, weight_files: set[Path]) -> None:
        self.folder = folder
        self._rewritten = weight_files | {folder / name for name in (CONFIG, INDEX, MODELOPT_CONFIG)}
        self._copied: list[Path] = []
        self._left: dict[str, list[str]] = {}
        self._walk(folder)
        self.left_out = [f"not copied, as {why}: {', '.join(names)}" for why, names in self._left.items()]

    def _why_not(self, path: Path) -> str | None:
        top = path.relative_to(self.folder).parts[0]
        if path.name.startswith(".") and path.name != ".gitattributes":
            return "hidden files may be private"
        if not path.exists():
            return "they are links that lead nowhere"
        if not (path.is_file() or path.is_dir()) or (path.is_dir() and path.is_symlink()):
            return "they are links to folders, or special files"
        # Adapters and sentence-transformers' numbered modules have small weights of their own.
        is_own_model = path.name.startswith("adapter_") or (top[0].isdecimal() and top != path.name)
        if path.name.removesuffix(".index.json").endswith(_WEIGHT_SUFFIXES) and not is_own_model:
            return "they hold other weights than those that are quantized"
        return None

    def _walk(self, folder: Path) -> None:
        for path in sorted(set(folder.iterdir()) - self._rewritten):
            if why := self._why_not(path):
                self._left.setdefault(why, []).append(str(path.relative_to(self.folder)))
            elif path.is_file():
                self._copied.append(path)
            else:
                self._walk(path)

    def copy_to(self, destination: Path) -> None:
        """Nothing becomes readable for anyone who could not read it."""
        for path in self._copied:
            relative = path.relative_to(self.folder)
            for parent in reversed(relative.parents[:-1]):
                (destination / parent).mkdir(
                    (self.folder / parent).stat().st_mode | stat.S_IRWXU, exist_ok=True
                )
            mode = (path.stat().st_mode | stat.S_IRUSR | stat.S_IWUSR) & 0o777
            created = os.open(destination / relative, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
            with open(created, "wb") as copy, path.open("rb") as original:
                copyfileobj(original, copy)
