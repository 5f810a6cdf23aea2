"""Tensors that the model has no place for: which of them it is right without."""

import re
from typing import Any

from transformers import PreTrainedModel

CACHE_SCALE = re.compile(
    r".*\.((k|v|q|kv|prob|prob_output|output)_scale|[qkv]_zero_point|([kv]_cache|q)\.scale"
    r"|[qkv]_(bmm|fake)_quantizer\.\w+)"
)
_UNUSED_INPUT_SCALE = re.compile(r".*\.(input_scale|activation_scale|input_zero_point)")
# Older checkpoints hold these, which are computed from the config or only describe another tensor.
_DERIVED = re.compile(r"(.*\.)?(inv_freq|position_ids|masked_bias|causal_mask|_extra_state|weight_shape)")


def is_for_servers(name: str) -> bool:
    """Calibration for the KV cache or for activations. It does not change what any weight means."""
    return bool(CACHE_SCALE.fullmatch(name) or _UNUSED_INPUT_SCALE.fullmatch(name))


def _owner(model: Any, name: str) -> tuple[Any, list[str], list[str]]:
    """The deepest module on a tensor's path, the path to it, and the rest."""
    parts = name.split(".")
    if parts[0] not in model._modules:
        parts = parts[1:] if parts[0] == model.base_model_prefix and len(parts) > 1 else parts
        model = model.base_model
    depth = 0
    while depth < len(parts) and model._modules.get(parts[depth]) is not None:
        model, depth = model._modules[parts[depth]], depth + 1
    return model, parts[:depth], parts[depth:]


def is_harmless(model: Any, name: str, shape: tuple[int, ...]) -> bool:
    """`name` is renamed as the model's own tensors are.

    A whole part that the model leaves out is harmless: a draft layer, a tower or a head. A tensor within a
    layer that it does build is not, unless it is known.
    """
    ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    if is_for_servers(name) or _DERIVED.fullmatch(name) or any(re.search(key, name) for key in ignored):
        return True
    module, path, rest = _owner(model, name)
    is_mask = rest == ["bias"] and len(shape) == 4
    if is_mask or (len(rest) == 1 and rest[0] in module._non_persistent_buffers_set):
        return True
    has_weights = any(True for _ in module.parameters(recurse=False)) and not isinstance(
        module, PreTrainedModel
    )
    return not any(map(str.isdecimal, path)) and not (has_weights and len(rest) == 1)
