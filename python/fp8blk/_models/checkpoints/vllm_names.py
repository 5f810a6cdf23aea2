"""The names under which vLLM looks a layer up in a config, where they are not the checkpoint's.

If it does not find an unquantized layer there, it casts the weight to FP8 and runs it with no scales.
"""

import re
from collections.abc import Iterable
from typing import Any


def _renamings(config: Any) -> list[tuple[str, Any]]:
    match config.model_type:
        case "bert" | "camembert" | "roberta" | "xlm-roberta":
            return [
                (r"self\.qkv_proj$", "output.qkv_proj"),
                (r"^roberta\.(.*)", lambda m: "bert." + m[1].replace("self.qkv_proj", "output.qkv_proj")),
            ]
        case "blip-2":
            return [(r"^vision_model\.", ".")]
        case "colpali":
            return [(r"^vlm\.language_model\.", "")]
        case "ernie4_5_vl_moe":
            kinds = ("text", "vision")
            return [
                *((r"\.mlp\.experts$", f".mlp.{kind}_experts") for kind in kinds),
                *((r"\.mlp\.gate$", f".mlp.{kind}_experts_gate") for kind in kinds),
            ]
        case "falcon_h1":
            first = config.num_hidden_layers
            return [(r"layers\.(\d+)\.mamba", lambda m: f"{first + int(m[1])}.mixer"), (r"\.self_attn", "")]
        case "gemma3_text":
            return [(r"^(?=layers\.)", ".")]
        case "gemma3n_text":
            part = r"(?=altup_projections|per_layer_model_projection)"
            return [
                (rf"^model\.{part}", "model.self_decoder."),
                (rf"^model\.language_model\.{part}", "language_model.model.self_decoder."),
            ]
        case "glm46v" | "glm4v" | "glm4v_moe" | "glm5_next" | "glm_ocr" | "glmga":
            return [(r"\.attn\.qkv$", ".attn.qkv_proj")]
        case "granitemoehybrid":
            return [(r"\.mamba\.", ".mixer.")]
        case "lfm2_vl":
            return [(r"^model\.language_model", "language.model")]
        case "minicpm3":
            return [(r".*\.q_a_proj$", "")]
        case "minimax_m3_vl":
            return [(r"\.mlp(?=\.fc[12]$)", "")]
        case "modernbert":
            return [(r"^(model\.)?(?=layers\.)", f"{root}.encoder_layer.") for root in ("", "modernbert")]
        case "molmo2":
            return [(r"^model\.transformer\.blocks\..*", "")]
        case "nomic_bert":
            layer = r"^layers(\.\d+)"
            return [
                (rf"{layer}\.self_attn\.qkv_proj", r".encoder.layer\1.attention.qkv_proj"),
                (rf"{layer}\.self_attn\.o_proj", r".encoder.layer\1.attention.dense"),
                (rf"{layer}(?=\.mlp)", r".encoder.layer\1"),
            ]
        case "olmo_hybrid":
            return [
                (r"linear_attn\.(?=[ab]_proj)", "linear_attn.in_proj_ba."),
                (r"(?<=linear_attn\.)o_", "out_"),
            ]
        case "paddleocr_vl":
            return [(r"^model\.(?=layers\.)", "")]
        case "paligemma":
            return [(r"^language_model\.", "")]
        case "step3p7":
            merged = r"^model\.vision_model\.layers(\.\d+)\.self_attn\.qkv_proj"
            return [(merged, r"vision_model.transformer.resblocks\1.attn.qkv_proj")]
        case "whisper":
            layer = r"^model(\.\w+\.layers\.\d+)\."
            return [(rf"{layer}(?=\w+_attn)", r"\1.layers."), (rf"{layer}(?=fc)", r"\1.layers.mlp.")]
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
    body = (r"^(?=layers\.)", "model.")  # An embedding model is built as a language model without its head.
    renamings = [tower, body, *_renamings(config), *_renamings(config.get_text_config())]
    renamed = (re.subn(pattern, new, layer) for layer in layers for pattern, new in renamings)
    return list(dict.fromkeys(name for name, count in renamed if count))


def unlistable(config: Any, layers: Iterable[str]) -> str | None:
    """One of these layers that vLLM finds under no name, as it renames the list but not its own layers."""
    return next((layer for layer in layers if config.model_type == "gte" and "encoder.layer." in layer), None)
