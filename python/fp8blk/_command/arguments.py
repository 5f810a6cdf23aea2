"""How sizes are typed on the command line."""

import argparse
import re
from collections.abc import Callable

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_NAMED_BLOCKS = {"channel": (1, -1), "tensor": (-1, -1)}
_LARGEST = 2**31 - 1


def sizes(form: str, *counts: int, whole: bool = False) -> Callable[[str], tuple[int, ...]]:
    """A parser of positive numbers joined by "x" or commas: any number of them, or one of `counts`."""

    def parse(text: str) -> tuple[int, ...]:
        words = re.split(r"\s*[x×,]\s*", text.strip().lower())
        are_sizes = all(
            (word.isdecimal() and 0 < int(word) <= _LARGEST) or (whole and word == "-1") for word in words
        )
        if not are_sizes or (counts and len(words) not in counts):
            raise argparse.ArgumentTypeError(f"expected {form}, got {text!r}")
        return tuple(map(int, words))

    return parse


_block_sides = sizes(
    "sizes such as 128x128, where -1 is the whole dimension, or channel or tensor", 1, 2, whole=True
)


def block_size(text: str) -> tuple[int, int]:
    word = re.sub(r"^per[-_ ]?", "", text.strip().lower())
    sides = _NAMED_BLOCKS.get(word) or _block_sides(text)
    return sides[0], sides[-1]


def byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?((?:[kmg]i?)?)b?", text.strip().lower())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"expected a size such as 500MB or 2GiB, got {text!r}")
    return int(float(match[1]) * _UNITS[match[2]])
