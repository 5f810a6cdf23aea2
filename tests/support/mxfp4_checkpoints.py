"""Tiny checkpoints of DeepSeek V4 and gpt-oss, with the names and forms of the published ones."""

import re

import torch

import fp8blk
from support.families import make_family
from support.mxfp4_weights import random_mxfp4
from support.tiny_models import read_config, read_tensors, write_checkpoint

_V4_NAMES = {
    "embed_tokens.": "embed.",
    "lm_head.": "head.",
    "hc_head.hc_": "hc_head_",
    "attn.norm.": "attn.kv_norm.",
}
_V4_KEYS = {
    "compress_ratios": [128, 4, 0],
    "num_hash_layers": 1,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
}
_V4_RESPELLED = ("layer_types", "mlp_layer_types", "compress_rates", "rope_parameters")
_V4_SERVED = {
    "hidden_size": 1024,
    "num_hidden_layers": 3,
    "num_attention_heads": 64,
    "head_dim": 512,
    "q_lora_rank": 256,
    "o_groups": 8,
    "index_n_heads": 64,
    "n_routed_experts": 16,
    "num_experts_per_tok": 6,
    "max_position_embeddings": 4096,
    "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention", "sliding_attention"],
    "mlp_layer_types": ["hash_moe", "moe", "moe"],
}


def deepseek_v4(tensors, block):
    stored = {}
    for name, tensor in tensors.items():
        name = name.removeprefix("model.")
        for own, published in _V4_NAMES.items():
            name = name.replace(own, published)
        scale = name.removesuffix("weight") + "scale"
        if ".experts." in name:
            codes, exponents, _ = random_mxfp4(*tensor.shape, device="cpu", exponents=(118, 122))
            stored |= {name: codes.view(torch.int8), scale: exponents.view(torch.float8_e8m0fnu)}
        elif re.search(r"(attn\.(wq_a|wq_b|wkv|wo_a|wo_b|indexer\.wq_b)|shared_experts\.w\d)\.weight", name):
            codes, scales = fp8blk.quantize_weight(tensor, block, scale_format="pow2")
            stored |= {name: codes, scale: scales.to(torch.float8_e8m0fnu)}
        else:
            stored[name] = tensor
    config = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": list(block)}
    return stored, config | {"activation_scheme": "dynamic", "expert_dtype": "fp4"}


def gpt_oss(tensors, _):
    stored = {}
    for name, tensor in tensors.items():
        if name.endswith("_proj"):
            codes, exponents, _ = random_mxfp4(*tensor.mT.shape, device="cpu", exponents=(118, 122))
            stored |= {f"{name}_blocks": codes.unflatten(-1, (-1, 16)), f"{name}_scales": exponents}
        else:
            stored[name] = torch.randn_like(tensor) / 10 if name.endswith("_proj_bias") else tensor
    return stored, {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"],
    }


def publish(folder, family, block=None, **changes):
    model = make_family(family, **changes)
    model.save_pretrained(folder / "bf16")
    tensors, config = (gpt_oss if family == "gpt_oss" else deepseek_v4)(read_tensors(folder / "bf16"), block)
    content = read_config(folder / "bf16") | {"quantization_config": config}
    if family == "deepseek_v4":
        content = {key: value for key, value in content.items() if key not in _V4_RESPELLED} | _V4_KEYS
    write_checkpoint(folder / "published", content, tensors)
    return type(model), tensors, config


def publish_served_v4(folder, **changes):
    """With the sizes that the hosts' kernels need, each kind of layer, and no weight left at a constant."""
    _, tensors, _ = publish(folder, "deepseek_v4", (128, 128), **_V4_SERVED | changes)
    experts, chosen = _V4_SERVED["n_routed_experts"], _V4_SERVED["num_experts_per_tok"]
    for name, tensor in tensors.items():
        if name.endswith("tid2eid"):
            tensors[name] = torch.rand(len(tensor), experts).argsort()[:, :chosen]
        elif tensor.dtype == torch.float8_e8m0fnu:
            tensors[name] = (tensor.float() / 2 ** torch.randint(2, tensor.shape)).to(tensor.dtype)
        elif tensor.dtype == torch.float32:
            varied = tensor + torch.randn_like(tensor) / 10 if tensor.min() == tensor.max() else tensor
            tensors[name] = varied.bfloat16() if name.endswith("weight") else varied
    tensors["embed.weight"] *= 10  # as large as what a layer adds to it
    config = read_config(folder / "published") | {"dtype": "bfloat16", "expert_dtype": "fp4"}
    write_checkpoint(folder / "published", config | {"topk_method": "noaux_tc"}, tensors)
