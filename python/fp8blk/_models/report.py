"""Says how much of a model is FP8, and why the largest other parts are not."""

import logging
import re
import sys
from collections import Counter

from torch import nn

from .. import _formats
from ..nn._layer import QuantizedLayer
from . import forms
from .layer_choice import Choice, is_router
from .tables import quantized_tables

_PARTS_SHOWN = 5
_LEAST_SHARE_SHOWN = 0.005

_logger = logging.getLogger("fp8blk.report")
_logger.setLevel(logging.INFO)


def _size(count: int) -> str:
    unit, name = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e5 else (1e3, "kB")
    return f"{count / unit:,.1f} {name}"


def _reason(name: str, module: nn.Module, choice: Choice | None) -> str:
    if choice is not None and name in choice.left:
        return choice.left[name]
    if isinstance(module, nn.Embedding):
        return "it is an embedding"
    if is_router(name):
        return "it is a router"
    form = forms.examine(module)
    if isinstance(form, forms.Form):
        return "the checkpoint does not hold it in FP8"
    return form or f"fp8blk has no layer for {type(module).__name__}"


def describe(model: nn.Module, choice: Choice | None) -> str:
    """`model` is converted, or is yet to be as `choice` says. Bytes are counted as they are after that."""
    chosen = set(choice.names if choice else ())
    quantized = total = sum(table.weight.nbytes for table in quantized_tables(model).values())
    block_sizes: Counter[str] = Counter()
    left: Counter[tuple[str, str]] = Counter()
    seen: set[int] = set()
    for name, module in model.named_modules():
        form = forms.form_of(module) if name in chosen else None
        if isinstance(module, QuantizedLayer):
            block_sizes["x".join(map(str, module.block_size))] += 1
        elif form is not None and choice is not None:
            block_sizes["x".join(map(str, choice.block_size))] += 1
        for own_name, parameter in module.named_parameters(recurse=False):
            if id(parameter) in seen or (
                own_name.endswith("_scale_inv") and isinstance(module, QuantizedLayer)
            ):
                continue
            seen.add(id(parameter))
            is_codes = parameter.dtype in _formats.DTYPES or (form is not None and own_name in form.weights)
            size = parameter.numel() * (1 if is_codes else parameter.element_size())
            total += size
            if is_codes:
                quantized += size
            elif parameter.dim() > 1 and form is None and not isinstance(module, QuantizedLayer):
                part = re.sub(r"(?<![^.])\d+(?![^.])", "*", name or own_name)
                left[part, _reason(name, module, choice)] += size

    count = block_sizes.total()
    summary = f"{quantized / max(total, 1):.0%} of the weights' {_size(total)} is in FP8"
    if count:
        summary += f": {count} layer{'s' * (count > 1)} in blocks of {' and '.join(block_sizes)}"
    lines = [
        f"  {_size(size):>10}  {part}: {reason}"
        for (part, reason), size in left.most_common(_PARTS_SHOWN)
        if size >= _LEAST_SHARE_SHOWN * total
    ]
    return "\n".join([f"{summary}. The largest parts left:", *lines] if lines else [f"{summary}."])


def announce(model: nn.Module, choice: Choice | None) -> None:
    """Logs the description. A program that has set up no logging gets it on standard error."""
    if not _logger.isEnabledFor(logging.INFO):
        return
    if _logger.hasHandlers():
        _logger.info("%s", describe(model, choice))
    else:
        print(f"fp8blk: {describe(model, choice)}", file=sys.stderr)
