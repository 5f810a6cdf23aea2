"""Builds any of transformers' architectures small, by shrinking the sizes in its default config."""

import re

import torch
import transformers
from transformers.models.auto import modeling_auto

CLASSES = {
    model_type: name if isinstance(name, str) else name[0]
    for names in (
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    for model_type, name in names.items()
}
SIZES = {
    "whole": {"hidden": 128, "heads": 2, "inner": 256, "narrow": 128},
    "ragged": {"hidden": 192, "heads": 3, "inner": 224, "narrow": 96},
}
PATCHES_ACROSS = 4

_LAYERS, _EXPERTS, _VOCABULARY, _HEAD, _MOST_VALUES = 2, 4, 256, 64, 30e6
_LAYER_COUNT = (
    r"(\w+_)?(num_|n_)(\w+_)?(layers?|blocks)|(encoder_|decoder_)?layers|depth|num_layers_per_stack"
)
_SET_IF_NONE = r".*experts.*|num_key_value_heads|head_dim|moe_intermediate_size|index(er)?_\w+"
_HAS_MROPE = r"(?!.*vision).*(vl|ocr|glm4v|glm_image|qwen3_5|qwen4|omni|cosmos).*"

# What a default config lacks, or the rules below get wrong. Keys are the model types of configs.
_OWN = {
    "apertus1p5": {"image_token_offset": 208, "audio_token_offset": 224},
    "apertus1p5_text": {"output_vocab_size": None},
    "apertus1p5_vision_tokenizer": {"codebook_size": 16},
    "blip-2": {"image_token_index": 200},
    "chameleon": {"vocabulary_map": {"<image>": 200}},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "diffllama": {"num_attention_heads": 2, "num_key_value_heads": 2},
    "dory": {"num_hidden_layers": 3 * _LAYERS, "layer_types": ["full_attention", "mlp"] * 3},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"layer_types": ["indexed_attention"] * _LAYERS},
    "emu3": {"vocabulary_map": {"<|extra_200|>": 200, "<image>": 201}},
    "florence_vision": {"depths": [1] * 4, "embed_dim": [32, 64, 128, 256]},
    "gemma4_text": {"enable_moe_block": True},
    "granite4_vision": {
        "downsample_rate": "1/2",
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [1],
    },
    "inkling_text": {"mlp_layer_types": ["dense", "sparse"]},
    "instructblip": {"image_token_index": 200},
    "instructblipvideo": {"video_token_index": 200},
    "kolibri1_1": {"index_layers": None, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mimo_v2_flash": {"num_key_value_heads": 1, "num_attention_heads": 2},
    "mistral4": {"head_dim": _HEAD},
    "pp_formulanet_vision": {"global_attn_indexes": [1], "window_size": 2, "post_conv_out_channels": 256},
    "qwen4_exp_text": {"indexer_budget": 64, "indexer_compress_ratio": 4, "indexer_kv_heads": 1},
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local"] * _LAYERS},
    "step3p5": {"sliding_window": 64},
    "vibevoice_acoustic_tokenizer_encoder": {"downsampling_ratios": [2], "depths": [1, 1]},
    "wavtokenizer_encoder": {"codebook_size": 16},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


def _rules(hidden, heads, inner, narrow):
    """Patterns for a config's keys, each with the number that they get. The first that matches wins."""
    return {
        r"num_(kv_shared|nextn_predict|mtp)_layers|zero_expert_num": 0,
        r"n_groups?|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers|mamba_n_?groups": 1,
        r"num_mem_blocks|index_kv_heads": 1,
        r"base_channels": 32,
        _LAYER_COUNT: _LAYERS,
        r"\w*vocab(_size\w*)?|codebook_size": _VOCABULARY,
        # Every token goes to every expert, or rounding would change the routing.
        r"(num_|n_|moe_num_)(local_|routed_)?experts|num_experts_per_tok(en)?": _EXPERTS,
        r"(moe_)?top_?k(_experts)?|moe_k": _EXPERTS,
        r"(moe|expert|(moe_)?shared(_expert)?)_(intermediate_size|ffn_hidden_size)": narrow,
        r"(q|kv|o)_lora_rank|share_expert_dim|shared_experts_intermediate_size": narrow,
        r"\w*(intermediate_size|ffn_dim|ffn_hidden_size)(_mlp)?|(d_?|dim_)ff|[nd]_inner|mlp_dim": inner,
        r"qk_(nope|rope)_head_dim|rotary_dim": _HEAD // 2,
        r"\w*head_(dim|size)|d_kv|(mamba_)?d(im)?_head|kv_channels|mamba_headdim": _HEAD,
        r"mamba_(n|num)_heads|n_mamba_heads": 2 * heads,
        r"\w*(num_|n_)(\w+_)?heads?|\w*attention_heads": heads,
        r"mamba_d_ssm": 2 * hidden,
        r"((out|output|text|vision|attention|projector|moe|audio|decoder)_)?hidden_(size|dim)": hidden,
        r"adapter_out_dim|codebook_dim": hidden,
        r"d_model|n_embd|lru_width|hidden_size_global|encoder_hidden_size|adapter_in(_dim|put_size)": hidden,
        r"(word_)?emb(ed)?(_proj|ding)?_(dim|size)|projection_dim|vision_output_dim": hidden,
        r"(mamba_|ssm_)?(d_state|state_size|chunk_size)": 16,
        r"max_position_embeddings|n_positions|max_seq_len|index_topk": 256,
    }


def _one_of_each(values):
    """A setting for each layer, with the first two kinds of layer."""
    kinds = [value for index, value in enumerate(values) if value not in values[:index]]
    return (kinds * _LAYERS)[:_LAYERS]


def _shrunk(content, rules):
    counts = [n for key, n in content.items() if re.fullmatch(_LAYER_COUNT, str(key)) and type(n) is int]
    small = {}
    for index, (key, value) in enumerate(content.items()):
        name = str(key)
        new = next((number for pattern, number in rules.items() if re.fullmatch(pattern, name)), None)
        if name == "per_layer_config":
            continue
        if isinstance(value, dict):
            value = _shrunk(value, rules)
        elif re.search("token_(ids?|index)$", name) and value is not None:
            value = [2] if isinstance(value, list) else min(value, 100 + index % 150)
        elif isinstance(value, (list, tuple)) and value and (len(value) in counts or "layer_types" in name):
            value = [new] * _LAYERS if new else _one_of_each(value)
        elif new is not None and (
            type(value) is int and value > 0 or value is None and re.fullmatch(_SET_IF_NONE, name)
        ):
            value = new
        small[key] = value
    return small | _following(small) | _OWN.get(small.get("model_type"), {})


def _following(content):
    """The settings that follow from the sizes."""
    changes, model_type = {}, content.get("model_type", "")
    if {"qk_rope_head_dim", "qk_nope_head_dim", "head_dim"} <= content.keys():
        changes["head_dim"] = _HEAD // 2
    if isinstance(patch := content.get("patch_size"), int) and isinstance(content.get("image_size"), int):
        changes["image_size"] = PATCHES_ACROSS * patch
    fixed = {"mm_tokens_per_image": 4, "attn_layer_period": 2, "attn_layer_offset": 1}
    fixed |= dict.fromkeys(("deepstack_visual_indexes", "fullatt_block_indexes", "attn_layer_indices"), [1])
    fixed |= dict.fromkeys(("out_indices", "out_features", "stage_names", "num_attention_heads_per_layer"))
    fixed |= {"moe_layers": [1], "hybrid_layer_ids": [1], "intermediate_layers_indices": [0]}
    changes |= {key: value for key, value in fixed.items() if key in content}
    if isinstance(layers := content.get("vision_feature_layer"), list):
        changes["vision_feature_layer"] = [-1] * len(layers)
    if model_type == "mamba2":
        changes["num_heads"] = 2 * content["num_heads"]
    if model_type.startswith("zamba"):
        changes |= {"attention_hidden_size": 2 * content["hidden_size"], "attention_head_dim": 2 * _HEAD}
    if "rope_type" in (rope := content.get("rope_parameters") or {}) and re.fullmatch(_HAS_MROPE, model_type):
        pairs = int(changes.get("head_dim", _HEAD) * (rope.get("partial_rotary_factor") or 1)) // 2
        changes["rope_parameters"] = rope | {"mrope_section": [pairs // 4, pairs // 4, pairs // 2]}
    return changes


def shrink(config_class, size):
    return config_class.from_dict(_shrunk(config_class().to_dict(), _rules(**SIZES[size])))


def build(model_type, size):
    """The model in fp32, with weights large enough that every layer shows in the logits."""
    config_class, model_class = (
        transformers.CONFIG_MAPPING[model_type],
        getattr(transformers, CLASSES[model_type]),
    )
    with torch.device("meta"):
        values = model_class(shrink(config_class, size)).num_parameters()
    if values > _MOST_VALUES:
        raise ValueError(f"it keeps {values:,} parameters")
    torch.manual_seed(0)
    model = model_class(shrink(config_class, size))
    for name, parameter in model.named_parameters():
        is_matrix = parameter.dim() > 1 and min(parameter.shape[-2:]) >= _HEAD // 2
        if parameter.is_floating_point() and (is_matrix or (name.endswith("bias") and not parameter.any())):
            parameter.data.normal_(0, 0.025)
    return model
