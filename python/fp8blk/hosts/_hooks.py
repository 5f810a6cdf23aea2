"""Checks that a host has the private names that a plugin hooks or calls, before anything is changed."""

import inspect
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any

Needs = Mapping[str, str]
"""From `module:name` to what is needed of it, as words.

Of a function those are its first parameters, in order; a later release may add others that have defaults.
Of anything else they are attributes, which a class may also set in its constructor.
"""


def _has_attribute(owner: Any, name: str) -> bool:
    if hasattr(owner, name) or name in getattr(owner, "__dataclass_fields__", ()):
        return True
    constructors = (inspect.unwrap(vars(base).get("__init__", len)) for base in getattr(owner, "__mro__", ()))
    return any(name in init.__code__.co_names for init in constructors if inspect.isfunction(init))


def _misfits(target: str, found: Any, words: list[str]) -> Iterator[str]:
    if not inspect.isroutine(found):
        yield from (f"{target} has no {word}" for word in words if not _has_attribute(found, word))
        return
    parameters = list(inspect.signature(found).parameters.values())
    names = [parameter.name for parameter in parameters]
    later = (p for p in parameters[len(words) :] if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    if words and (names[: len(words)] != words or any(p.default is p.empty for p in later)):
        yield f"{target} takes ({', '.join(names)}), not ({', '.join(words)})"


def misfits(needs: Needs) -> list[str]:
    """What is missing or different, in words."""
    found: list[str] = []
    for target, words in needs.items():
        try:
            found += _misfits(target, pkgutil.resolve_name(target), words.split())
        except (ImportError, AttributeError):
            found.append(f"{target} is missing")
    return found
