"""One JSON object of a quantization config, read so that no key is passed over."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ONLY_E4M3 = "fp8blk reads only e4m3 FP8 and MXFP4 weights"


class Section:
    """Letter case does not matter, and null is the same as missing. `close` refuses what was not read."""

    def __init__(self, path: Path, name: str, content: Any) -> None:
        self.path, self.name = path, name
        if not isinstance(content, dict):
            raise ValueError(f"{path}: {name} is {json.dumps(content)}, expected a JSON object")
        self._values = {key.strip().lower(): value for key, value in content.items() if value is not None}
        self._spellings = {key.strip().lower(): key for key in content}
        self._unread = set(self._values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __bool__(self) -> bool:
        return bool(self._values)

    def __iter__(self) -> Iterator[str]:
        """The keys as they are spelled, for those that are names of modules."""
        return (self._spellings[key] for key in self._values)

    def get(self, key: str, default: Any = None) -> Any:
        self._unread.discard(key.lower())
        return self._values.get(key.lower(), default)

    def error(self, key: str, expected: str) -> ValueError:
        found = json.dumps(self._values[key]) if key in self._values else "missing"
        found = found if len(found) < 200 else f"{found[:200]}…"
        return ValueError(f"{self.path}: {self.name}.{key} is {found}, expected {expected}")

    def close(self, harmless: str = "") -> None:
        """`harmless` lists the keys that have no bearing on the values of the weights."""
        for key in sorted(self._unread.difference(harmless.split())):
            if self._values[key]:
                raise self.error(
                    key,
                    "no such key; fp8blk does not apply it, and the model could be wrong without it. "
                    "Remove it if it does not change what the weights mean",
                )

    def section(self, key: str) -> "Section":
        return Section(self.path, f"{self.name}.{key}", self.get(key, {}))

    def sections(self, key: str) -> list["Section"]:
        """The objects of a list."""
        items = self.get(key, [])
        if not isinstance(items, list):
            raise self.error(key, "a list")
        return [Section(self.path, f"{self.name}.{key}[{index}]", item) for index, item in enumerate(items)]

    def word(self, key: str, *choices: str, remedy: str = ONLY_E4M3) -> str | None:
        if key not in self:
            return None
        word = str(self.get(key)).strip().lower().replace("-", "_").removeprefix("torch.")
        if word not in choices:
            raise self.error(key, f"one of {', '.join(choices)}; {remedy}")
        return word

    def flag(self, key: str) -> bool | None:
        word = self.word(key, "true", "false", remedy="it is a flag")
        return None if word is None else word == "true"

    def width(self, key: str) -> int:
        width = self.get(key)
        if not isinstance(width, int) or (width < 1 and width != -1):
            raise self.error(key, "a positive integer")
        return width

    def block(self, key: str) -> tuple[int, int] | None:
        if key not in self:
            return None
        value = self.get(key)
        # compressed-tensors may write "128x128".
        sides = value.lower().split("x") if isinstance(value, str) else value
        try:
            bn, bk = map(float, sides)
        except (TypeError, ValueError):
            bn = bk = 0.0
        if not all(side.is_integer() and (side > 0 or side == -1) for side in (bn, bk)):
            raise self.error(key, "two positive integers, such as [128, 128]")
        return int(bn), int(bk)

    def names(self, *keys: str) -> tuple[str, ...]:
        patterns = []
        for key in keys:
            value = self.get(key, [])
            names = [value] if isinstance(value, str) else value
            if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
                raise self.error(key, "a list of module names")
            patterns += names
        return tuple(patterns)
