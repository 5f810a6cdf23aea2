"""Tiny random transformers models, and checkpoints written by hand, so that nothing is downloaded."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import fp8blk
from support.oracle import assert_same_bits

TOKENS = torch.arange(3, 21).view(2, 9)

_SIZES = {
    "vocab_size": 96,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
KINDS = {
    "llama": ("llama", {"attention_bias": True}),
    "ragged": (
        "llama",
        {"hidden_size": 192, "intermediate_size": 320, "head_dim": 96, "tie_word_embeddings": True},
    ),
    "moe": ("qwen3_moe", _EXPERTS),
    "ragged_moe": ("qwen3_moe", _EXPERTS | {"hidden_size": 192, "moe_intermediate_size": 96}),
    "granite": ("granitemoe", {"num_local_experts": 4, "intermediate_size": 96}),  # stacks under other names
    "mixtral": ("mixtral", {"num_local_experts": 4, "intermediate_size": 192}),
}


def make_model(kind, **changes):
    model_type, own = KINDS[kind]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **_SIZES | own | changes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for name, parameter in model.named_parameters():
        if name.endswith(("bias", "mlp.gate.weight")):
            parameter.data.normal_(0, 0.1)
    return model


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device), use_cache=False).logits.cpu()


def distance(result, expected):
    result, expected = result.cpu().double(), expected.cpu().double()
    return ((result - expected).norm() / expected.norm()).item()


def fp8_layers(model):
    kinds = (fp8blk.nn.Linear, fp8blk.nn.Experts)
    return {name: module for name, module in model.named_modules() if isinstance(module, kinds)}


def read_tensors(folder):
    return {name: t.clone() for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def write_checkpoint(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def assert_same_tensors(got, expected):
    assert got.keys() == expected.keys()
    for name, tensor in expected.items():
        assert_same_bits(got[name].detach().cpu(), tensor.detach().cpu())
