"""Which of a model's modules can become FP8 layers, and which of those do unless the user says otherwise."""

import copy
import fnmatch
import re
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from ..nn._experts import ACTIVATIONS, Activation
from ..nn._layer import CODES, QuantizedLayer

Filter = Callable[[str, nn.Module], bool]

_HEADS = {"lm_head", "head", "output", "embed_out", "score", "classifier"}
_ROUTERS = {"gate", "router", "shared_expert_gate"}


def is_linear(module: nn.Module) -> bool:
    # A subclass may compute something else, or have a parent that reads its weight.
    return type(module) is nn.Linear or (
        type(module).__name__ == "FP8Linear" and isinstance(module, nn.Linear)
    )


def is_experts(module: nn.Module) -> bool:
    """Whether it is a stack of gated MLPs in transformers' usual form, with no other weights."""
    weights = dict(module.named_parameters(recurse=False))
    w13, w2 = weights.get("gate_up_proj"), weights.get("down_proj")
    if w13 is None or w2 is None or w2.dim() != 3 or isinstance(module, QuantizedLayer):
        return False
    others = {name for name, _ in module.named_parameters() if not name.endswith(("_scale_inv", "_scale"))}
    return (
        w13.shape == (w2.shape[0], 2 * w2.shape[2], w2.shape[1])
        and others == {"gate_up_proj", "down_proj"}
        and (w13.dtype == CODES or w13.element_size() > 1)
        and getattr(module, "is_concatenated", True)
        and not getattr(module, "has_post_expert_norm", False)
        and (hasattr(module, "_apply_gate") or hasattr(module, "act_fn"))
    )


def convertible_names(model: nn.Module) -> list[str]:
    modules = model.named_modules(remove_duplicate=False)
    return [name for name, module in modules if is_linear(module) or is_experts(module)]


class _Gate:
    """The gating function of an experts module, without its weights."""

    def __init__(self, experts: nn.Module) -> None:
        self.shell = copy.copy(experts)
        self.shell._parameters = {}

    def __call__(self, gate_up: Tensor) -> Tensor:
        if hasattr(self.shell, "_apply_gate"):
            return self.shell._apply_gate(gate_up)  # type: ignore[operator]
        gate, up = gate_up.chunk(2, dim=-1)
        return self.shell.act_fn(gate) * up  # type: ignore[operator]


def activation_of(experts: nn.Module) -> Activation:
    """The name of its activation if `moe` has it. Models clamp and cap in many ways, so it is tried out."""
    function = _Gate(experts)
    magnitudes = torch.logspace(-2, 5, 64, dtype=torch.float32, device="cpu")
    gate = torch.cat([magnitudes, -magnitudes, magnitudes.flip(0)])[None]
    up = torch.cat([magnitudes, magnitudes, -magnitudes])[None]
    result = function(torch.cat([gate, up], dim=-1))
    for name, activation in ACTIVATIONS.items():
        if torch.allclose(result, activation(gate) * up, rtol=1e-5, atol=1e-6):
            return name
    return function


def matches(name: str, patterns: Iterable[str]) -> bool:
    """A pattern is a run of whole parts of the name, with wildcards, or `re:` and a regular expression."""
    return any(
        re.match(pattern[3:], name)
        if pattern.startswith("re:")
        else fnmatch.fnmatchcase(f".{name}.", f"*.{pattern.removesuffix('.weight').strip('.')}.*")
        for pattern in patterns
    )


def must_stay_float(model: nn.Module) -> list[str]:
    """Patterns of the modules that a transformers model wants in fp32."""
    lists = (getattr(model, name, None) for name in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"))
    return [f"*{pattern.removesuffix('.weight')}*" for patterns in lists for pattern in patterns or ()]


def default_filter(model: nn.Module) -> Filter:
    """Leaves output heads, layers tied to an embedding, and routers."""
    left: set[int] = set()
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    for module in model.modules():
        if callable(get_head := getattr(module, "get_output_embeddings", None)):
            left.add(id(get_head()))
        if isinstance(module, nn.Linear) and id(module.weight) in embeddings:
            left.add(id(module))
        if isinstance(module, nn.TransformerEncoderLayer):  # its fast path reads the weights itself
            left.update(map(id, module.children()))
    in_float = must_stay_float(model)

    def is_chosen(name: str, module: nn.Module) -> bool:
        parts = name.split(".")
        is_head = parts[-1] in _HEADS and not any(part.isdecimal() for part in parts)
        return not (id(module) in left or is_head or _ROUTERS & set(parts) or matches(name, in_float))

    return is_chosen


def choose(model: nn.Module, filter: Filter | None, skip: str | Iterable[str]) -> list[str]:
    is_chosen = filter or default_filter(model)
    patterns = [skip] if isinstance(skip, str) else list(skip)
    names = convertible_names(model)
    return [
        name for name in names if not matches(name, patterns) and is_chosen(name, model.get_submodule(name))
    ]
