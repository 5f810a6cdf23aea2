"""Models with the sizes of published ones and random weights, so that nothing has to be downloaded."""

import math
import zlib
from typing import Any

import torch

_BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_FP8 = {"type": "float", "num_bits": 8}
_PER_CHANNEL = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "all": {
            "targets": ["Linear"],
            "weights": _FP8 | {"strategy": "channel"},
            "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
        }
    },
}
_COMMON = {"tie_word_embeddings": False, "dtype": "bfloat16", "quantization_config": _BLOCK_FP8}
_QWEN3 = _COMMON | {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128, "rope_theta": 1e6}
_QWEN3_8B = _QWEN3 | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "num_hidden_layers": 36,
    "num_key_value_heads": 8,
    "hidden_size": 4096,
    "intermediate_size": 12288,
}
_QWEN3_30B = _QWEN3 | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
# The layers of DeepSeek-V3, in about the sizes of DeepSeek-V2-Lite.
_SMALL_DEEPSEEK_V3 = _COMMON | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "num_hidden_layers": 27,
    "first_k_dense_replace": 1,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 64,
    "num_experts_per_tok": 6,
    "kv_lora_rank": 512,
    "max_position_embeddings": 8192,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
_GPT_OSS_20B = _COMMON | {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "num_hidden_layers": 24,
    "num_local_experts": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "quantization_config": {"quant_method": "mxfp4"},
}
MODELS: dict[str, dict[str, Any]] = {
    "qwen3-8b": _QWEN3_8B,
    "qwen3-8b-per-channel": _QWEN3_8B | {"quantization_config": _PER_CHANNEL},
    "qwen3-30b-a3b": _QWEN3_30B,
    "qwen3-30b-a3b-mxfp4": _QWEN3_30B | {"quantization_config": {"quant_method": "mxfp4"}},
    "small-deepseek-v3": _SMALL_DEEPSEEK_V3,
    "gpt-oss-20b": _GPT_OSS_20B,
}
LEAST_VOCABULARY = 129280
_CODE_DEVIATION = 100  # fills the e4m3 range; the tensor cores run faster on small numbers
_E2M1_DEVIATION = 3


def config_of(name: str, layers: int | None) -> dict[str, Any]:
    config = MODELS[name] | ({"num_hidden_layers": layers} if layers else {})
    if config["quantization_config"] is _BLOCK_FP8 and "moe_intermediate_size" in config:
        routers = [f"model.layers.{layer}.mlp.gate" for layer in range(config["num_hidden_layers"])]
        config["quantization_config"] = _BLOCK_FP8 | {"modules_to_not_convert": routers}
    return config


def cache_bytes_a_token(config: dict[str, Any]) -> int:
    is_latent = "kv_lora_rank" in config
    values = (
        config["kv_lora_rank"] + 64 if is_latent else 2 * config["num_key_value_heads"] * config["head_dim"]
    )
    return int(2 * values * config["num_hidden_layers"])


@torch.no_grad()
def fill(model: torch.nn.Module) -> None:
    """The same weights in every engine, at sizes that keep each layer's share of the logits."""
    parameters = dict(model.named_parameters())
    for name, parameter in parameters.items():
        torch.manual_seed(zlib.crc32(name.encode()))
        if "weight_scale" in name:
            codes = parameters[name.partition("_scale")[0]]
            if codes.dtype == torch.uint8:
                exponent = 127 - round(math.log2(2 * _E2M1_DEVIATION * (2 * codes.shape[-1]) ** 0.5))
                parameter.random_(exponent - 1, exponent + 1)
            else:
                parameter.uniform_(0.25, 0.75).div_(_CODE_DEVIATION * codes.shape[-1] ** 0.5)
        elif parameter.dtype == torch.uint8:
            parameter.random_(256)
        elif parameter.dtype == torch.float8_e4m3fn:
            values = torch.randn_like(parameter, dtype=torch.bfloat16) * _CODE_DEVIATION
            parameter.copy_(values.clamp_(-448, 448))
        elif "norm" in name:
            parameter.uniform_(0.75, 1.25)
        elif "bias" in name or parameter.dim() == 1:
            parameter.normal_(0, 0.01)
        elif parameter.dim() == 2:
            parameter.normal_(0, 1 if "embed" in name else 2 / parameter.shape[1] ** 0.5)
