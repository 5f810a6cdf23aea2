"""Puts one module in the place of another, with all that was attached to it."""

from collections.abc import Iterable

from torch import nn

_CALL_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_is_full_backward_hook",
)


def names_by_module(model: nn.Module, names: Iterable[str]) -> list[list[str]]:
    """The names of each module. Modules are not kept, so that each is freed as soon as it is replaced."""
    groups: dict[int, list[str]] = {}
    for name in names:
        groups.setdefault(id(model.get_submodule(name)), []).append(name)
    return list(groups.values())


def swap(model: nn.Module, names: list[str], new: nn.Module) -> nn.Module:
    """Returns the model, which is `new` if the name is the model's own."""
    old = model.get_submodule(names[0])
    new.training = old.training
    for attribute in _CALL_HOOKS:  # the same dictionaries, so that the hooks' handles still remove them
        setattr(new, attribute, getattr(old, attribute))
    if hasattr(old, "_hf_hook"):
        from accelerate.hooks import add_hook_to_module  # type: ignore[import-untyped]

        add_hook_to_module(new, old._hf_hook)
        vars(old).pop("forward", None)  # they refer to the old module, and would keep its weight alive
        vars(old).pop("_old_forward", None)
    if old is model:
        return new
    for name in names:
        model.set_submodule(name, new)
    return model
