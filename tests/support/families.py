"""Tiny models of the families whose checkpoints servers read, each in its own way."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

_SIZES = {
    "vocab_size": 96,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_HEADS = _SIZES | {"head_dim": 64}
# Every expert takes every token, so that rounding cannot change the routing.
_EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 2}
_ROUTED = _EXPERTS | {"n_routed_experts": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_LOCAL = {"num_local_experts": 2, "num_experts_per_tok": 2}
_LATENT = {
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 64,
    "v_head_dim": 64,
}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
_TOWER = {"depth": 1, "hidden_size": 144, "intermediate_size": 200, "num_heads": 2, "out_hidden_size": 256}

FAMILIES = {
    "llama": _HEADS,
    "smollm2": _SIZES
    | {"hidden_size": 192, "num_attention_heads": 3, "num_key_value_heads": 1, "tie_word_embeddings": True},
    "qwen3": _HEADS,
    "qwen3_moe": _HEADS | _EXPERTS | {"num_experts": 2},
    "qwen3_5": {"text_config": _HEADS | _HYBRID, "vision_config": _TOWER},
    "qwen3_5_moe": {
        "text_config": _HEADS
        | _HYBRID
        | _EXPERTS
        | {"num_experts": 2, "shared_expert_intermediate_size": 128},
        "vision_config": _TOWER,
    },
    "qwen3_vl_moe": {
        "text_config": _HEADS
        | _EXPERTS
        | {"num_experts": 2, "moe_intermediate_size": 384, "rope_parameters": _MROPE, "norm_topk_prob": True},
        "vision_config": _TOWER | {"deepstack_visual_indexes": []},
    },
    "deepseek_v3": _SIZES
    | _ROUTED
    | _LATENT
    | {"num_key_value_heads": 4, "topk_method": "noaux_tc", "moe_layer_freq": 1, "scoring_func": "sigmoid"},
    "glm4_moe": _HEADS | _ROUTED,
    "mixtral": _HEADS | _LOCAL,
    "granitemoe": _SIZES | _LOCAL,
    "llama4_text": _HEADS | _LOCAL | {"intermediate_size_mlp": 256},
    "gpt_oss": _HEADS | _LOCAL | {"intermediate_size": 192, "swiglu_limit": 7.0},
    "gpt2": {
        "vocab_size": 96,
        "n_embd": 128,
        "activation_function": "relu",
        "n_layer": 2,
        "n_head": 2,
        "bos_token_id": 1,
        "eos_token_id": 2,
    },
    "phi3": _SIZES,
    "gemma3": {
        "text_config": _HEADS,
        "vision_config": _TOWER
        | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14},
        "mm_tokens_per_image": 4,
        "image_token_index": 95,
    },
    "gemma4_text": _HEADS
    | {
        "enable_moe_block": True,
        "num_experts": 2,
        "top_k_experts": 2,
        "moe_intermediate_size": 192,
        "global_head_dim": 128,
        "hidden_size_per_layer_input": 0,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "deepseek_v4": _HEADS
    | _EXPERTS
    | {
        "num_key_value_heads": 1,
        "head_dim": 128,
        "n_routed_experts": 2,
        "q_lora_rank": 128,
        "o_groups": 2,
        "o_lora_rank": 128,
        "index_n_heads": 2,
        "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"],
        "mlp_layer_types": ["hash_moe", "moe"],
    },
}


def make_family(name, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        "llama" if name == "smollm2" else name, **copy.deepcopy(FAMILIES[name] | changes)
    )
    auto = AutoModelForImageTextToText if "vision_config" in FAMILIES[name] else AutoModelForCausalLM
    # Older releases of transformers cannot run their own DeepSeek V4 in bf16.
    dtype = torch.float32 if name == "deepseek_v4" else torch.bfloat16
    model = auto.from_config(config, dtype=dtype).eval()
    for layer in model.model.layers if name == "gemma4_text" else ():
        layer.self_attn.q_norm.weight.data /= 8  # its attention has no other scale
    return model
