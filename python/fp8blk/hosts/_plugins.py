"""The entry points that vLLM and SGLang call in each of their processes. While off, they import no more."""

import functools
import logging
import os
import re
from importlib import import_module

from .._version import __version__

SWITCH, PREPARE_SWITCH = "FP8BLK_ENABLE", "FP8BLK_PREPARE"
_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")

# Neither host has set up logging for other packages yet, so nothing below a warning would be seen.
log = logging.getLogger("fp8blk")


def is_on(switch: str = SWITCH, default: bool = False) -> bool:
    value = os.environ.get(switch, "")
    word = value.strip().lower()
    if word and word not in _ON + _OFF:
        raise ValueError(
            f"fp8blk: {switch} is {value!r}, expected 1, true, yes or on, or else 0, false, no or off"
        )
    return word in _ON if word else default


def _series(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _why_not(adapter: str, version: str, oldest: str) -> str:
    if _series(version) < _series(oldest):
        return f"it needs {oldest} or later"
    from ._hooks import misfits

    # The adapters use private names, which any release may change.
    found = misfits(import_module(f"{adapter}.needs").NEEDS)
    if not found:
        try:
            found = import_module(f"{adapter}.hooks").misfits()
        except (ImportError, AttributeError) as error:
            found = [str(error)]
    return "; ".join(found)


@functools.cache
def _take_over(host: str, tested: tuple[str, ...]) -> None:
    version, adapter = import_module(host.lower()).__version__, f"{__package__}._{host.lower()}"
    fitting = " or ".join(f"{series}.x" for series in tested)
    if reason := _why_not(adapter, version, tested[0]):
        log.error(
            f"fp8blk {__version__} does not fit {host} {version}, which keeps its own kernels; "
            f"install {host} {fitting}, or unset {SWITCH}. The reason: {reason}"
        )
        return
    import_module(f"{adapter}.hooks").install()
    note = (
        "" if _series(version) in map(_series, tested) else f"; its hooks fit, but only {fitting} was tested"
    )
    log.warning(
        f"fp8blk {__version__} takes over the block-scaled FP8 layers of {host} {version} ({SWITCH}){note}"
    )


def vllm() -> None:
    if is_on():
        _take_over("vLLM", ("0.35", "0.36"))


def sglang() -> None:
    if is_on():
        _take_over("SGLang", ("1.0",))
