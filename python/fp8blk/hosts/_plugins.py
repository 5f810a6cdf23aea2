"""The entry points that vLLM and SGLang call in each of their processes. While off, they import no more."""

import functools
import logging
import os
from importlib import import_module

from .._version import __version__

SWITCH = "FP8BLK_ENABLE"
_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off", "")

# Neither host has set up logging for other packages yet, so nothing below a warning would be seen.
log = logging.getLogger("fp8blk")


def _is_on() -> bool:
    value = os.environ.get(SWITCH, "")
    word = value.strip().lower()
    if word not in _ON + _OFF:
        raise ValueError(
            f"fp8blk: {SWITCH} is {value!r}, expected 1, true, yes or on to use fp8blk's kernels, "
            "or 0, false, no or off"
        )
    return word in _ON


@functools.cache
def _take_over(host: str, series: tuple[str, ...]) -> None:
    """The adapters use the host's private names, so each fits only the series that it was tested on."""
    version = import_module(host.lower()).__version__
    if ".".join(version.split(".")[:2]) not in series:
        fitting = " or ".join(f"{name}.x" for name in series)
        log.error(
            f"fp8blk {__version__} does not fit {host} {version}, which keeps its own kernels; "
            f"install {host} {fitting}, or unset {SWITCH}"
        )
        return
    import_module(f"{__package__}._{host.lower()}").install()
    log.warning(f"fp8blk {__version__} takes over the block-scaled FP8 layers of {host} {version} ({SWITCH})")


def vllm() -> None:
    if _is_on():
        _take_over("vLLM", ("0.35",))


def sglang() -> None:
    if _is_on():
        _take_over("SGLang", ("1.0",))
