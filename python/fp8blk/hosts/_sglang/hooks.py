# mypy: disable-error-code="import-not-found"
"""Registers the hooks. Each is given SGLang's own function first, and passes it what fp8blk does not take."""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from . import deep_gemm_wrapper, deepseek_v4, experts, fusion, linear, reloading

_HOOKS = {
    f"sglang.srt.{target}": hook
    for part in (linear, deep_gemm_wrapper, deepseek_v4, experts, fusion, reloading)
    for target, hook in part.HOOKS.items()
}


def _takes_every_call(hook: Callable[..., Any], target: Any) -> bool:
    parameters = inspect.signature(target).parameters.values()
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    by_name = {p.name: None for p in parameters if p.kind is p.KEYWORD_ONLY}
    is_method = positional[:1] == ["self"]
    own = [p.name for p in inspect.signature(hook).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD][
        1:
    ]
    try:
        inspect.signature(hook).bind(
            target, *[None] * is_method, **dict.fromkeys(positional[is_method:]), **by_name
        )
    except TypeError:
        return False
    return own[is_method:] == positional[is_method : len(own)]


def misfits() -> list[str]:
    found = []
    for name, hook in _HOOKS.items():
        try:
            target = pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            found.append(f"{name} is missing")
        else:
            found += [f"{name} takes other arguments"] * (not _takes_every_call(hook, target))
    return found


def install() -> None:
    for name, hook in _HOOKS.items():
        HookRegistry.register(name.replace(":", "."), hook, HookType.AROUND)
