"""Follows sm90 machine code, as cuobjdump prints it, to find what is still in flight at an instruction."""

import re
from typing import NamedTuple

_NO_SCOREBOARD = 7
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(.*?);\s+/\* 0x\w+ \*/\s+/\* 0x(\w+) \*/")


class Instruction(NamedTuple):
    text: str
    sets: int  # the scoreboard that counts its result
    awaits: int  # a bit for each scoreboard that must be clear before it issues


def decoded(function):
    """By address. The upper word of an encoding ends with its scheduling fields."""
    return {
        int(address, 16): Instruction(
            " ".join(text.split()), int(word, 16) >> 46 & 7, int(word, 16) >> 52 & 63
        )
        for address, text, word in _INSTRUCTION.findall(function)
    }


def _successors(address, text):
    if jump := re.search(r"\bBRA\b.*0x(\w+)$", text):
        yield int(jump[1], 16)
    if not re.fullmatch(r"BRA 0x\w+|EXIT", text):
        yield address + 16


def arrivals_ahead_of_loads(code):
    """Each (load, arrival) where a load from shared memory may not have ended as a barrier is arrived on.

    Such loads end in order, so only the latest counts. Shuffles end in the same order, and ptxas relies on
    that: a load with no scoreboard of its own has ended once a later shuffle has.
    """
    found = set()
    for load, first in code.items():
        if not re.search(r"\bLDSM?\b", first.text):
            continue
        todo, seen = [(load + 16, first.sets)], set()
        while todo:
            address, scoreboard = place = todo.pop()
            if place in seen or address not in code:
                continue
            seen.add(place)
            text, sets, awaits = code[address]
            if (scoreboard != _NO_SCOREBOARD and awaits >> scoreboard & 1) or text.startswith("MEMBAR"):
                continue
            if re.search(r"\bLDSM?\b", text) and (scoreboard == _NO_SCOREBOARD or not text.startswith("@")):
                continue
            if scoreboard == _NO_SCOREBOARD and text.startswith("SHFL"):
                scoreboard = sets
            if "SYNCS.ARRIVE" in text:
                found.add((load, address))
            todo += [(following, scoreboard) for following in _successors(address, text)]
    return sorted(found)
