"""The names under which vLLM looks a layer up in a config, where they are not the checkpoint's.

If it does not find an unquantized layer there, it casts the weight to FP8 and runs it with no scales.
"""

import re
from collections.abc import Iterable
from typing import Any


def _renamings(config: Any) -> list[tuple[str, Any]]:
    match config.model_type:
        case "blip-2":
            return [(r"^vision_model\.", ".")]
        case "falcon_h1":
            first = config.num_hidden_layers
            return [(r"layers\.(\d+)\.mamba", lambda m: f"{first + int(m[1])}.mixer"), (r"\.self_attn", "")]
        case "gemma3n_text":
            part = r"(?=altup_projections|per_layer_model_projection)"
            return [
                (rf"^model\.{part}", "model.self_decoder."),
                (rf"^model\.language_model\.{part}", "language_model.model.self_decoder."),
            ]
        case "granitemoehybrid":
            return [(r"\.mamba\.", ".mixer.")]
        case "lfm2_vl":
            return [(r"^model\.language_model", "language.model")]
        case "minicpm3":
            return [(r".*\.q_a_proj$", "")]
        case "paligemma":
            return [(r"^language_model\.", "")]
        case "zamba2":
            first, layer = len(config.hybrid_layer_ids), r"^model\.layers\.(\d+)"
            return [
                (rf"{layer}\.(mamba_decoder\.)?mamba", lambda m: f"{first + int(m[1])}.mixer"),
                (rf"{layer}\.linear", lambda m: f"{first + int(m[1])}.linear"),
                (rf"{layer}\.shared_transformer(\.self_attn)?", "model"),
                (r".*\.(feed_forward\.\w+_list\.\d+)\.([01])$", lambda m: f"model.{m[1]}.{'AB'[int(m[2])]}"),
                (r".*\.(linear_._adapter)_list\.\d+\.([01])$", lambda m: f"model.{m[1]}.{'AB'[int(m[2])]}"),
            ]
    return []


def vllm_names(config: Any, layers: Iterable[str]) -> list[str]:
    """Its other names for these layers."""
    tower = (r"^((model\.)?vision_tower\.)(?=encoder|head)", r"\1vision_model.")
    renamings = [tower, *_renamings(config), *_renamings(config.get_text_config())]
    renamed = (re.subn(pattern, new, layer) for layer in layers for pattern, new in renamings)
    return list(dict.fromkeys(name for name, count in renamed if count))
