"""FP8 weights that a file holds in other pieces, or another orientation, than the model."""

import itertools

import pytest
import torch
import transformers

import fp8blk
from support.families import make_family
from support.mxfp4_weights import random_mxfp4
from support.oracle import assert_same_bits
from support.tiny_models import assert_same_tensors, fp8_layers, read_config, read_tensors, write_checkpoint

BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def group(targets, **weights):
    return {"targets": targets, "weights": {"type": "float", "num_bits": 8} | weights}


def quantized(matrices, block_size):
    """Codes, scales and their values. Rows differ in size, so that a misplaced scale shows."""
    codes, scales = fp8blk.quantize_weight(
        matrices * torch.logspace(0, 1, matrices.shape[-2])[:, None], block_size
    )
    return codes, scales, fp8blk.dequantize_weight(codes, scales, block_size)


def assert_loads(folder, tensors, config, values):
    """The named parameters stay quantized, and have these values before and after saving."""
    write_checkpoint(folder, read_config(folder) | {"quantization_config": config}, tensors)
    first = fp8blk.from_pretrained(folder)
    first.save_pretrained(folder / "again")
    for loaded in (first, fp8blk.from_pretrained(folder / "again")):
        assert fp8_layers(loaded).keys() == {name.rpartition(".")[0] for name in values}
        state = loaded.dequantize().state_dict()
        assert_same_tensors({name: state[name] for name in values}, values)


def saved(folder, family):
    model = make_family(family)
    model.save_pretrained(folder)
    return model, read_tensors(folder)


@pytest.mark.parametrize("parts", [("gate_proj", "up_proj"), ("w1", "w3"), ("gate_up_proj",)])
def test_llama_4_with_a_matrix_for_each_expert(tmp_path, parts):
    _, tensors = saved(tmp_path, "llama4_text")
    values = {}
    for name in [name for name in tensors if ".experts." in name]:
        codes, scales, exact = quantized(tensors.pop(name).mT, (1, -1))
        layer, _, stack = name.rpartition(".")
        own, values[name] = parts if stack == "gate_up_proj" else [stack], exact.mT
        for expert in range(len(codes)):
            for part, *pair in zip(
                own, codes[expert].chunk(len(own)), scales[expert].chunk(len(own)), strict=True
            ):
                prefix = f"{layer}.{expert}.{part}.weight"
                tensors[prefix], tensors[f"{prefix}_scale"] = (tensor.clone() for tensor in pair)
    config = {
        "quant_method": "compressed-tensors",
        "config_groups": {"0": group(["Linear"], strategy="channel")},
    }
    assert_loads(tmp_path, tensors, config, values)


@pytest.mark.parametrize("parts", [("gate_proj", "up_proj"), ("gate_up_proj",)])
def test_gpt_oss_with_a_matrix_and_a_bias_for_each_expert(tmp_path, parts):
    """Gate and up are interleaved where they are stored together."""
    _, tensors = saved(tmp_path, "gpt_oss")
    values = {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        codes, scales, exact = quantized(tensors.pop(name).mT, (1, -1))
        bias = torch.randn_like(tensors.pop(f"{name}_bias"))
        values |= {name: exact.mT, f"{name}_bias": bias}
        layer, _, stack = name.rpartition(".")
        own = parts if stack == "gate_up_proj" else [stack]
        for expert, (index, part) in itertools.product(range(len(codes)), enumerate(own)):
            for key, tensor in (("weight", codes), ("weight_scale", scales), ("bias", bias)):
                tensors[f"{layer}.{expert}.{part}.{key}"] = tensor[expert, index :: len(own)].clone()
    assert_loads(tmp_path, tensors, {"quant_method": "fbgemm_fp8"}, values)


@pytest.mark.parametrize(
    ("family", "config", "block_size", "ending"),
    [
        ("qwen3_vl_moe", BLOCKS, (128, 128), "_scale_inv"),
        ("llama4_text", {"quant_method": "fbgemm_fp8"}, (1, -1), "_scale"),
        ("llama4_text", {"quant_method": "modelopt", "quant_algo": "FP8"}, (-1, -1), "_weight_scale"),
    ],
)
def test_transposed_stacks(tmp_path, family, config, block_size, ending):
    model, tensors = saved(tmp_path, family)
    values = {}
    for name, stack in model.state_dict().items():
        if ".experts." in name:
            is_llama = family == "llama4_text"
            codes, scales, exact = quantized(stack.mT if is_llama else stack, block_size)
            is_upright = ending == "_scale" and name.endswith("down_proj")  # as fbgemm has it
            tensors[name], tensors[name + ending] = codes.mT, scales if is_upright else scales.mT
            values[name] = exact.mT if is_llama else exact
    assert_loads(tmp_path, tensors, config, values)


def test_a_recipe_for_each_group_of_layers(tmp_path):
    _, tensors = saved(tmp_path, "llama")
    values = {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        block_size = (128, 128) if ".mlp." in name else (1, -1)
        tensors[name], tensors[f"{name}_scale"], values[name] = quantized(tensors[name], block_size)
    groups = {
        "attention": group(["re:.*self_attn.*"], strategy="channel"),
        "mlp": group(["re:.*mlp.*"], strategy="block", block_structure=[128, 128]),
    }
    assert_loads(tmp_path, tensors, {"quant_method": "compressed-tensors", "config_groups": groups}, values)


def test_torchaos_flattened_tensors(tmp_path):
    _, tensors = saved(tmp_path, "llama")
    name = "model.layers.0.mlp.down_proj"
    codes, scales, exact = quantized(tensors.pop(f"{name}.weight"), (1, -1))
    tensors |= {f"{name}._weight_qdata": codes, f"{name}._weight_scale": scales}
    config = {
        "quant_method": "torchao",
        "quant_type": {"default": {"_type": "Float8WeightOnlyConfig", "_version": 2}},
    }
    assert_loads(tmp_path, tensors, config, {f"{name}.weight": exact})


def test_compressed_tensors_packed_mxfp4_experts(tmp_path):
    model, tensors = saved(tmp_path, "qwen3_moe")
    values = {}
    for stack, parts in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
        layer = "model.layers.1.mlp.experts"
        codes, exponents, exact = random_mxfp4(*model.get_parameter(f"{layer}.{stack}").shape, device="cpu")
        values[f"{layer}.{stack}"] = exact.bfloat16()
        for expert in range(len(codes)):
            halves = (tensor[expert].chunk(len(parts)) for tensor in (codes, exponents))
            for part, own_codes, own_exponents in zip(parts, *halves, strict=True):
                del tensors[name := f"{layer}.{expert}.{part}.weight"]
                tensors |= {f"{name}_packed": own_codes.clone(), f"{name}_scale": own_exponents.clone()}
    groups = {"0": group(["Linear"], num_bits=4, strategy="group", group_size=32)}
    config = {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized", "config_groups": groups}
    assert_loads(tmp_path, tensors, config, values)


@pytest.mark.skipif("qwen4_exp_text" not in transformers.CONFIG_MAPPING, reason="needs a newer transformers")
def test_a_table_in_shards_that_share_one_scale(tmp_path):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    config = transformers.Qwen4ExpTextConfig(
        vocab_size=32,
        num_hidden_layers=2,
        num_experts=2,
        num_experts_per_tok=2,
        eos_token_id=2,
        ple_layer_ids=[1],
        ngram_vocab_size_base=64,
        split_ngram_parts=2,
        **sizes,
    )
    transformers.Qwen4ExpForCausalLM(config).save_pretrained(tmp_path)
    tensors = read_tensors(tmp_path)
    shards = sorted(name for name in tensors if ".shard_" in name)
    tensors |= {name: (tensors[name] * 512).to(torch.float8_e4m3fn) for name in shards}
    table = shards[0].removesuffix(".shard_0.weight")
    tensors[f"{table}.weight_scale"] = torch.tensor([0.25])
    write_checkpoint(tmp_path, read_config(tmp_path) | {"quantization_config": BLOCKS}, tensors)
    expected = torch.cat([tensors[name].float() for name in shards]) / 4
    assert_same_bits(fp8blk.from_pretrained(tmp_path).get_parameter(f"{table}.weight").detach(), expected)
