"""Which of a model's modules become FP8 layers. `convert`, `from_pretrained` and the command all ask here."""

import difflib
import fnmatch
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch import nn

from ..nn._layer import QuantizedLayer, check_recipe
from . import forms, weight_readers
from .weight_readers import Use

Filter = Callable[[str, nn.Module], bool]

DEFAULT_BLOCK_SIZE = (128, 128)
SKIPPED, FILTERED = "it matches skip", "the filter leaves it"

_HEADS = {"lm_head", "head", "output", "embed_out", "score", "classifier"}
_ROUTERS = {"gate", "router", "shared_expert_gate"}
_MODULE_ARGUMENTS, _NAME_ARGUMENTS = {"module", "mod", "m", "layer"}, {"name", "fqn", "n", "path"}


class Choice(NamedTuple):
    """The modules to convert, their block size, and the reason for each one that is left."""

    names: list[str]
    block_size: tuple[int, int]
    left: dict[str, str]
    on_load: frozenset[str] = frozenset()
    """Those of the names that a checkpoint holds unquantized, and that are quantized as it is read."""


def is_transformers_model(model: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def convertible_names(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules(remove_duplicate=False) if forms.form_of(module)]


def is_router(name: str) -> bool:
    return not _ROUTERS.isdisjoint(name.split("."))


def matches(name: str, patterns: Iterable[str]) -> bool:
    """A pattern is a run of whole parts of the name, with wildcards, or `re:` and a regular expression."""
    return any(
        re.match(pattern[3:], name)
        if pattern.startswith("re:")
        else fnmatch.fnmatchcase(f".{name}.", f"*.{pattern.removesuffix('.weight').strip('.')}.*")
        for pattern in patterns
    )


def skip_patterns(model: nn.Module, skip: str | Iterable[str]) -> list[str]:
    """The user's patterns, one by one. Each must match a module."""
    patterns: list[str] = []
    for entry in [skip] if isinstance(skip, str) else skip:
        if not isinstance(entry, str):
            raise ValueError(f"fp8blk: skip holds a {type(entry).__name__}, expected names of modules")
        patterns += [entry] if entry.startswith("re:") else entry.replace(",", " ").split()
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    for pattern in patterns:
        try:
            if any(matches(name, [pattern]) for name in names):
                continue
        except re.error as error:
            raise ValueError(
                f"fp8blk: the skip pattern {pattern!r} is no regular expression: {error}"
            ) from None
        length = pattern.count(".") + 1
        parts = [name.split(".") for name in names]
        runs = {".".join(own[start : start + length]) for own in parts for start in range(len(own))}
        close = difflib.get_close_matches(pattern, sorted(runs), n=1)
        remedy = f"did you mean {close[0]!r}?" if close else "give whole parts of a name in named_modules()"
        raise ValueError(
            f"fp8blk: the skip pattern {pattern!r} matches no module of {type(model).__name__}; {remedy}"
        )
    return patterns


def _check_filter(filter: Filter) -> None:
    """torchao's filters take the module first, and one such as `name != "lm_head"` would pass everything."""
    arguments = [name.strip("_") for name in inspect.signature(filter).parameters][:2]
    if len(arguments) == 2 and (arguments[0] in _MODULE_ARGUMENTS or arguments[1] in _NAME_ARGUMENTS):
        raise ValueError(
            f"fp8blk: filter takes ({', '.join(arguments)}), expected (name, module); swap the two"
        )


def _kept_in_fp32(model: nn.Module) -> list[str]:
    lists = (getattr(model, name, None) for name in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"))
    return [pattern for patterns in lists for pattern in patterns or ()]


def _default_reasons(model: nn.Module, uses: dict[int, Use]) -> Callable[[str, nn.Module], str | None]:
    """Gives the reason to leave a module unless a filter asks for it."""
    heads = {
        id(get())
        for module in model.modules()
        if callable(get := getattr(module, "get_output_embeddings", None))
    }
    owners: dict[int, set[int]] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owners.setdefault(id(parameter), set()).add(id(module))
    in_fp32, dtype_givers = _kept_in_fp32(model), weight_readers.dtype_givers(model)

    def reason(name: str, module: nn.Module) -> str | None:
        parts, weights = name.split("."), [id(p) for p in module.parameters(recurse=False) if p.dim() > 1]
        if id(module) in heads or (parts[-1] in _HEADS and not any(part.isdecimal() for part in parts)):
            return "it is an output head"
        if any(part.startswith("lora_") for part in parts):
            return "it is an adapter"
        if is_router(name):
            return "it is a router"
        if any(len(owners[weight]) > 1 for weight in weights):
            return "its weight is tied to another module's"
        if matches(name, in_fp32):
            return "transformers keeps it in fp32"
        if uses.get(id(module)) is Use.READS:
            return "a parent or a hook reads its weight"
        if dtype_givers.intersection(weights):
            return "the model takes its dtype from its weight"
        return None

    return reason


def choose(
    model: nn.Module,
    filter: Filter | None,
    skip: str | Iterable[str],
    block_size: Sequence[int] | None = None,
    scale_format: str = "fp32",
    *,
    also_skip: Iterable[str] = (),
    is_portable: bool = True,
) -> Choice:
    """The model may be on the meta device.

    Args:
        also_skip: a config's patterns, which need match nothing.
        is_portable: whether other programs are to read a checkpoint of the result.
    """
    check_recipe("fp8blk", DEFAULT_BLOCK_SIZE if block_size is None else block_size, scale_format)
    patterns = [*skip_patterns(model, skip), *also_skip]
    if filter is not None:
        _check_filter(filter)
    uses = weight_readers.find(model)
    default_reason = _default_reasons(model, uses)
    modules = dict(model.named_modules(remove_duplicate=False))
    reasons: dict[int, str] = {}
    candidates, is_filter_met = [], False
    for name, module in modules.items():
        form = forms.examine(module)
        if form is None and not isinstance(module, QuantizedLayer):
            continue
        is_wanted = filter is None or filter(name, module)
        is_filter_met |= bool(is_wanted) and not isinstance(form, str)
        if form is None:
            continue
        candidates.append(name)
        if matches(name, patterns):
            reasons[id(module)] = SKIPPED
        elif not is_wanted:
            reasons[id(module)] = FILTERED
        elif isinstance(form, str):
            reasons[id(module)] = form
        elif uses.get(id(module)) is Use.WRITES:
            reasons[id(module)] = "a parent or a hook changes its weight"
        elif uses.get(id(module)) is Use.READS and "weight" not in form.weights:
            reasons[id(module)] = "a parent or a hook reads its weights"
        elif filter is None and (reason := default_reason(name, module)):
            reasons[id(module)] = reason
    if filter is not None and not is_filter_met:
        raise ValueError(
            f"fp8blk: filter selects no layer of {type(model).__name__} that can be converted; "
            f"it is called as filter(name, module), with names such as {next(iter(candidates), '')!r}"
        )

    # A module that has several names is converted under all of them or none.
    left = {name: reasons[id(modules[name])] for name in candidates if id(modules[name]) in reasons}
    names = [name for name in candidates if name not in left]
    block = None if block_size is None else (block_size[0], block_size[1])
    if not (is_portable and is_transformers_model(model) and names):
        return Choice(names, block or DEFAULT_BLOCK_SIZE, left)
    from .checkpoints.portability import fit

    block, unfit, on_load = fit(model, names, block, keeps_names=filter is not None)
    return Choice([name for name in names if name not in unfit], block, left | unfit, on_load)
