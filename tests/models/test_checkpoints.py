"""`from_pretrained` and `save_pretrained`, on each publisher's form of checkpoint."""

import json
import re

import pytest
import torch
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    FineGrainedFP8Config,
    LlamaConfig,
    LlamaForCausalLM,
    LlamaModel,
    Qwen3MoeForSequenceClassification,
)

import fp8blk
from support.oracle import assert_same_bits
from support.tiny_models import (
    KINDS,
    TOKENS,
    assert_same_tensors,
    distance,
    fp8_layers,
    logits,
    make_model,
    read_config,
    read_tensors,
    write_checkpoint,
)

LAYER = "model.layers.1.self_attn.o_proj"
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


@pytest.fixture(scope="module")
def bf16(tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in KINDS}
    for kind, folder in folders.items():
        make_model(kind).save_pretrained(folder, max_shard_size="1MB")
    return folders


def compressed(strategy, static=False, **weights):
    common = {"type": "float", "num_bits": 8, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": common | {"strategy": strategy, "dynamic": False} | weights,
        "input_activations": common | {"dynamic": not static},
    }
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"]}


def rotation(location):
    return {
        "config_groups": {"R": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": location}]}}
    }


def quark(scheme, is_dynamic):
    weight = {"dtype": "fp8_e4m3", "qscheme": scheme, "ch_axis": 0, "is_dynamic": False}
    layer = {"weight": weight, "input_tensors": weight | {"is_dynamic": is_dynamic}, "bias": None}
    return {"quant_method": "quark", "global_quant_config": layer, "exclude": ["lm_head"], "export": {}}


def as_e8m0(scales):
    return scales.to(torch.float8_e8m0fnu)


def as_bytes(scales):
    return as_e8m0(scales).view(torch.uint8)


def form(config, name="weight_scale_inv", store=torch.clone, block=(128, 128), rounding="fp32", inputs=None):
    return {
        "config": config,
        "name": name,
        "store": store,
        "block": block,
        "rounding": rounding,
        "inputs": inputs,
    }


FORMS = {
    "DeepSeek V3": form(FP8),
    "DeepSeek V3.1": form(FP8 | {"scale_fmt": "ue8m0"}),
    "DeepSeek V4": form(FP8 | {"scale_fmt": "ue8m0"}, "scale", as_e8m0, rounding="pow2"),
    "DeepSeek V4.1": form(FP8 | {"weight_block_size": [32, 32]}, "scale", as_e8m0, (32, 32), "pow2"),
    "Qwen3 bf16": form(FP8, store=torch.Tensor.bfloat16),
    "Qwen3 fp16": form(FP8, store=torch.Tensor.half),
    "renamed": form(FP8, "weight_scale"),
    "compressed block": form(compressed("block", block_structure=[128, 128]), "weight_scale"),
    "compressed channel": form(compressed("channel"), "weight_scale", torch.Tensor.bfloat16, (1, -1)),
    "compressed tensor": form(
        compressed("tensor", True), "weight_scale", torch.flatten, (-1, -1), inputs="input_scale"
    ),
    "compressed MXFP8": form(compressed("group", group_size=32), "weight_scale", as_bytes, (1, 32), "pow2"),
    "MXFP8": form({"quant_method": "mxfp8"}, store=as_bytes, block=(1, 32), rounding="pow2"),
    "ModelOpt": form(
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, "weight_scale", lambda s: s[:, None, :, None]
    ),
    "fbgemm": form(
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, "weight_scale", block=(1, -1)
    ),
    "quark": form(quark("per_channel", True), "weight_scale", torch.flatten, (1, -1)),
    "Mistral": form(
        {"quant_method": "fp8", "activation_scheme": "static"},
        "qscale_weight",
        torch.squeeze,
        (-1, -1),
        inputs="qscale_act",
    ),
    "per tensor": form(
        {"quant_method": "fp8", "activation_scheme": "static"},
        "weight_scale",
        torch.squeeze,
        (-1, -1),
        inputs="input_scale",
    ),
}


def publish(source, folder, config, name, store, block, rounding, inputs):
    """Writes a checkpoint as its publisher does. Returns the same weights dequantized, and the tensors."""
    tensors, exact = read_tensors(source), read_tensors(source)
    for key in [key for key in tensors if re.search(r"(_proj|\.w\d)\.weight$", key)]:
        # Each gets its own size, so that another's scale would show.
        tensors[key], scales = fp8blk.quantize_weight(
            tensors[key] * (1 + len(key) % 3 / 2), block, scale_format=rounding
        )
        stored = tensors[key.removesuffix("weight") + name] = store(scales)
        exact[key] = fp8blk.dequantize_weight(tensors[key], stored.reshape(scales.shape), block)
        if inputs:
            tensors[key.removesuffix("weight") + inputs] = torch.tensor([0.03])
    write_checkpoint(folder, read_config(source) | {"quantization_config": config}, tensors)
    return exact, tensors


@pytest.mark.parametrize("kind", ["ragged", "ragged_moe"])
@pytest.mark.parametrize("publisher", FORMS)
def test_every_form_loads_unchanged_and_survives_saving(bf16, tmp_path, kind, publisher):
    spec = FORMS[publisher]
    exact, tensors = publish(bf16[kind], tmp_path / "fp8", **spec)
    model = fp8blk.from_pretrained(tmp_path / "fp8")
    layer = model.get_submodule(LAYER)
    assert len(fp8_layers(model)) == (14 if kind == "ragged" else 10)
    assert layer.block_size == spec["block"]
    assert (layer.scale_format == "ue8m0") == ("scale_fmt" in spec["config"] or spec["rounding"] == "pow2")
    assert (layer.input_scale is not None) == bool(spec["inputs"])
    assert_same_bits(layer.weight, tensors[f"{LAYER}.weight"])
    assert_same_bits(layer.weight_scale_inv.flatten(), tensors[f"{LAYER}.{spec['name']}"].flatten())

    reference = AutoModelForCausalLM.from_pretrained(
        write_checkpoint(tmp_path / "exact", read_config(bf16[kind]), exact)
    )
    assert distance(logits(model), logits(reference)) < 0.15
    if kind == "ragged_moe":
        inputs = (
            torch.randn(9, 192).bfloat16(),
            torch.rand(9, 4).topk(2).indices,
            torch.rand(9, 2).bfloat16(),
        )
        assert distance(*(m.model.layers[1].mlp.experts(*inputs) for m in (model, reference))) < 0.07

    model.save_pretrained(tmp_path / "saved")
    saved = read_tensors(tmp_path / "saved")
    weights = {name: tensor for name, tensor in tensors.items() if name.endswith(".weight")}
    assert_same_tensors({name: saved[name] for name in weights}, weights)
    assert len(saved) == len(tensors)
    again = fp8blk.from_pretrained(tmp_path / "saved")
    assert_same_tensors(again.state_dict(), model.state_dict())
    assert_same_bits(logits(again), logits(model))


@pytest.mark.parametrize("kind", KINDS)
def test_an_unquantized_checkpoint_loads_as_convert_makes_it(bf16, device, tmp_path, kind):
    converted = fp8blk.convert(AutoModelForCausalLM.from_pretrained(bf16[kind]).to(device))
    model = fp8blk.from_pretrained(bf16[kind], device_map=device)
    assert_same_tensors(model.state_dict(), converted.state_dict())
    assert_same_bits(logits(model), logits(converted))
    assert model.device.type == device and not model.training
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (kind == "ragged")

    converted.save_pretrained(tmp_path, max_shard_size="500KB")
    assert read_tensors(bf16[kind]).keys() < read_tensors(tmp_path).keys()
    assert_same_bits(logits(fp8blk.from_pretrained(tmp_path, device=device)), logits(converted))


def test_keywords(bf16):
    model = fp8blk.from_pretrained(
        str(bf16["llama"]),
        dtype="float16",
        attn_implementation="eager",
        num_hidden_layers=1,
        skip="mlp",
        block_size=(1, 32),
        scale_format="ue8m0",
        trust_remote_code=False,
    )
    assert (model.dtype, model.config._attn_implementation) == (torch.float16, "eager")
    assert {(layer.block_size, layer.bias.dtype) for layer in fp8_layers(model).values()} == {
        ((1, 32), torch.float16)
    }
    assert len(fp8_layers(model)) == 4 and model.name_or_path == str(bf16["llama"])
    assert logits(model).isfinite().all()


def test_a_device_map_goes_to_transformers(bf16):
    pytest.importorskip("accelerate")
    model = fp8blk.from_pretrained(bf16["moe"], device_map={"model": "cpu", "lm_head": "cpu"})
    assert_same_bits(logits(model), logits(fp8blk.from_pretrained(bf16["moe"])))


def test_generate_follows_the_saved_generation_config(device, tmp_path):
    model = make_model("llama")
    model.generation_config.update(min_new_tokens=4, max_new_tokens=4)
    model.save_pretrained(tmp_path)
    assert fp8blk.from_pretrained(tmp_path, device=device).generate(TOKENS.to(device)).shape == (2, 13)


def test_experts_stored_as_stacks(bf16, tmp_path):
    make_model("ragged_moe").save_pretrained(tmp_path / "stacks", save_original_format=False)
    expected = fp8blk.from_pretrained(bf16["ragged_moe"], block_size=(128, 128)).state_dict()
    assert_same_tensors(
        fp8blk.from_pretrained(tmp_path / "stacks", block_size=(128, 128)).state_dict(), expected
    )
    write_checkpoint(
        tmp_path / "fp8", read_config(tmp_path / "stacks") | {"quantization_config": FP8}, expected
    )
    assert_same_tensors(fp8blk.from_pretrained(tmp_path / "fp8").state_dict(), expected)


@pytest.mark.parametrize("kind", ["llama", "moe"])
def test_transformers_reads_ours(bf16, tmp_path, kind):
    pytest.importorskip("accelerate")
    model = fp8blk.from_pretrained(bf16[kind], skip="layers.0.self_attn")
    model.save_pretrained(tmp_path)
    theirs, report = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=FineGrainedFP8Config(dequantize=True), output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    ours = model.get_submodule(LAYER)
    assert_same_bits(
        theirs.get_submodule(LAYER).weight, fp8blk.dequantize_weight(ours.weight, ours.weight_scale_inv)
    )
    assert distance(logits(theirs), logits(model)) < 0.1


@pytest.mark.parametrize("kind", ["llama", "moe"])
def test_we_read_what_transformers_writes(bf16, tmp_path, monkeypatch, kind):
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    # Its quantizer is plain PyTorch, but refuses to start without a GPU.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    theirs = AutoModelForCausalLM.from_pretrained(bf16[kind], quantization_config=FineGrainedFP8Config())
    theirs.save_pretrained(tmp_path)
    model = fp8blk.from_pretrained(tmp_path)
    assert_same_bits(model.get_submodule(LAYER).weight, theirs.get_submodule(LAYER).weight)
    assert distance(logits(model), logits(make_model(kind))) < 0.15
    assert distance(logits(fp8blk.convert(theirs)), logits(model)) < 0.02


@pytest.fixture(scope="module")
def fp8(bf16, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fp8")
    fp8blk.from_pretrained(bf16["ragged_moe"], skip="q_proj", block_size=(128, 128)).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "config",
    [
        None,
        {"quant_method": "fp8"},
        {"weight_block_size": [128.0, "128"], "modules_to_not_convert": None, "scale_fmt": None},
        {"Quant_Method": "FP8", "fmt": "E4M3", "activation_scheme": "Dynamic", "scale_fmt": "Float"},
        FP8 | {"ignored_layers": ["lm_head", "q_proj"]},
        FP8 | {"ignore": ["re:.*q_proj"], "unheard_of": None, "version": "1"},
        compressed("block", block_structure=[128, 128]) | {"transform_config": rotation("weight_input")},
        {"quant_method": "compressed-tensors", "config_groups": {"FP8_BLOCK": ["Linear"]}},
        {"quant_method": "modelopt", "quantization": {"quant_algo": "FP8_BLOCK_SCALES"}},
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": {LAYER: {"quant_algo": "FP8_PB_WO"}}},
        {"quant_method": "auto-round", "data_type": "fp", "bits": 8, "group_size": [128, 128], "iters": 0},
        {"quantization_config": compressed("block", block_structure=[128, 128]), "sparsity_config": {}},
        compressed("BLOCK", block_structure="128x128") | {"quant_method": "Compressed_Tensors"},
    ],
)
def test_equivalent_configs_load_alike(fp8, tmp_path, config):
    content = read_config(fp8) | {"quantization_config": config}
    write_checkpoint(tmp_path, content, read_tensors(fp8))
    (tmp_path / "config.json").write_text(json.dumps(content, indent=1), "utf-8-sig", newline="\r\n")
    model, expected = fp8blk.from_pretrained(tmp_path), fp8blk.from_pretrained(fp8)
    assert model.config.quantization_config == expected.config.quantization_config
    assert_same_bits(logits(model), logits(expected))


@pytest.mark.parametrize("key", ["modules_to_not_convert", "ignored_layers", "ignore"])
def test_a_config_says_what_to_leave_in_an_unquantized_checkpoint(bf16, tmp_path, key):
    config = read_config(bf16["llama"]) | {"quantization_config": FP8 | {key: ["model.layers.0", "mlp"]}}
    model = fp8blk.from_pretrained(write_checkpoint(tmp_path, config, read_tensors(bf16["llama"])))
    assert list(fp8_layers(model)) == [f"model.layers.1.self_attn.{letter}_proj" for letter in "qkvo"]


@pytest.mark.parametrize("scale_name", ["weight_scale_inv", "weight_scale"])
def test_a_scale_is_used_as_stored_under_either_name(device, fp8, tmp_path, scale_name):
    tensors = read_tensors(fp8)
    tensors[f"{LAYER}.weight"].view(torch.uint8).fill_(0x7E)
    tensors[f"{LAYER}.weight_scale_inv"].fill_(0.75)
    tensors = {name.replace("weight_scale_inv", scale_name): tensor for name, tensor in tensors.items()}
    folder = write_checkpoint(tmp_path / "whole", read_config(fp8), tensors)
    layer = fp8blk.from_pretrained(folder, device=device).get_submodule(LAYER)
    assert (layer(torch.eye(256, dtype=torch.bfloat16, device=device)) == 336).all()

    del tensors[f"{LAYER}.{scale_name}"]
    with pytest.raises(ValueError, match=rf"{LAYER}.weight is FP8 but has no scale"):
        fp8blk.from_pretrained(write_checkpoint(tmp_path / "cut", read_config(fp8), tensors), device=device)


def test_modelopt_keeps_its_config_in_another_file(bf16, tmp_path):
    publish(bf16["llama"], tmp_path, **form(None, "weight_scale", torch.flatten, (1, -1)))
    (tmp_path / "hf_quant_config.json").write_text(
        '{"quantization": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}}'
    )
    assert fp8blk.from_pretrained(tmp_path).get_submodule(LAYER).block_size == (1, -1)


def test_fp8_embeddings_are_dequantized_and_tensors_of_no_layer_are_passed_over(fp8, tmp_path, caplog):
    tensors, name = read_tensors(fp8), "model.embed_tokens.weight"
    tensors[name], tensors[f"{name}_scale_inv"] = fp8blk.quantize_weight(tensors[name])
    tensors["model.layers.2.eh_proj.weight"] = tensors[name].clone()
    model = fp8blk.from_pretrained(write_checkpoint(tmp_path, read_config(fp8), tensors))
    assert_same_bits(
        model.get_parameter(name), fp8blk.dequantize_weight(tensors[name], tensors[f"{name}_scale_inv"])
    )
    assert name in caplog.text


def poisoned(tensor, value):
    values = tensor.float()
    values.view(-1)[-1] = value
    return values.to(tensor.dtype)


EXPERT = "model.layers.0.mlp.experts.2.up_proj"


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        (f"{LAYER}.weight_scale_inv", None, rf"{LAYER}.weight is FP8 but has no scale"),
        (f"{EXPERT}.weight_scale_inv", None, rf"{EXPERT}.weight is FP8 but has no scale"),
        (
            f"{LAYER}.weight_scale_inv",
            lambda s: s[:1],
            rf"{LAYER}.weight_scale_inv has shape \(1, 2\), expected \(2, 2\)",
        ),
        (
            f"{EXPERT}.weight_scale_inv",
            torch.t,
            rf"{EXPERT}.weight_scale_inv has shape \(2, 1\), expected \(1, 2\)",
        ),
        (f"{LAYER}.weight_scale_inv", torch.Tensor.long, rf"{LAYER}.weight_scale_inv has dtype torch.int64"),
        (
            f"{LAYER}.weight_scale_inv",
            lambda s: poisoned(s, torch.inf),
            rf"{LAYER}.weight_scale_inv holds NaN or Inf",
        ),
        (f"{LAYER}.weight", lambda w: poisoned(w, torch.nan), rf"{LAYER}.weight holds NaN"),
        (
            f"{LAYER}.weight",
            lambda w: w[:-1],
            rf"{LAYER}.weight has shape \(191, 256\), expected \(192, 256\)",
        ),
        (f"{LAYER}.weight", torch.Tensor.bfloat16, rf"{LAYER}.weight has dtype BF16, .* there is a scale"),
        (f"{LAYER}.weight", lambda w: w.view(torch.float8_e5m2), rf"{LAYER}.weight has dtype F8_E5M2"),
        ("model.norm.weight", lambda w: poisoned(w, torch.nan), "model.norm.weight holds NaN"),
    ],
)
def test_a_damaged_tensor_is_named_with_its_file(fp8, tmp_path, name, change, complaint):
    tensors = read_tensors(fp8)
    tensor = tensors.pop(name)
    write_checkpoint(tmp_path, read_config(fp8), tensors | ({name: change(tensor)} if change else {}))
    with pytest.raises(ValueError, match=re.escape(f"{tmp_path}/model.safetensors: ") + complaint):
        fp8blk.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("model.norm", "model.norm.weight is in none"),
        (LAYER, f"{LAYER}.weight is in none"),
        (EXPERT, "no up projection for expert 2"),
    ],
)
def test_a_missing_weight_is_not_made_up(fp8, tmp_path, name, complaint):
    tensors = {key: tensor for key, tensor in read_tensors(fp8).items() if not key.startswith(name)}
    with pytest.raises(ValueError, match=complaint):
        fp8blk.from_pretrained(write_checkpoint(tmp_path, read_config(fp8), tensors))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, 'quantization_config.quant_method is "gptq"'),
        ({"quantization_config": FP8 | {"fmt": "e5m2"}}, 'quantization_config.fmt is "e5m2"'),
        ({"quantization_config": FP8 | {"weight_block_size": 128}}, "weight_block_size is 128, expected two"),
        ({"quantization_config": compressed("channel", type="int")}, 'group_0.weights.type is "int"'),
        ({"quantization_config": {"quant_algo": "NVFP4"}}, 'quant_algo is "NVFP4"'),
        (
            {"quantization_config": FP8 | {"online_rotation": True}},
            "online_rotation is true, expected no such",
        ),
        ({"quantization_config": compressed("channel", actorder="group")}, "weights.actorder"),
        ({"quantization_config": compressed("channel", permuted=1)}, "weights.permuted is 1"),
        (
            {"quantization_config": compressed("channel") | {"transform_config": rotation("input")}},
            r"transform_config.config_groups.R.apply\[0\].location",
        ),
        (
            {
                "quantization_config": compressed("channel")
                | {"sparsity_config": {"format": "sparse-24-bitmask"}}
            },
            "sparsity_config.format",
        ),
        (
            {"quantization_config": {"quant_method": "quark", "algo_config": [{"name": "rotation"}]}},
            "algo_config",
        ),
        ({"quantization_config": {"quant_algo": "FP8", "pre_quant_scale": True}}, "pre_quant_scale"),
        ({"hidden_act": "SILU"}, "does not know hidden_act 'SILU'"),
        ({"quantization_config": "fp8"}, "expected a JSON object"),
        (
            {
                "model_type": "homemade",
                "architectures": ["Homemade"],
                "auto_map": {"AutoConfig": "code.Config"},
            },
            "runs no code",
        ),
    ],
)
def test_an_unknown_config_is_named(fp8, tmp_path, change, complaint):
    write_checkpoint(tmp_path, read_config(fp8) | change, read_tensors(fp8))
    with pytest.raises(ValueError, match=re.escape(f"{tmp_path}/config.json: ") + ".*" + complaint):
        fp8blk.from_pretrained(tmp_path)


def test_damaged_and_missing_files(tmp_path):
    make_model("llama").save_pretrained(tmp_path, max_shard_size="1MB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    content = shard.read_bytes()
    for size, complaint in (
        (-1, r"truncated to \d+ of \d+ bytes, within model\.layers\."),
        (20, "truncated within"),
        (0, "truncated"),
    ):
        shard.write_bytes(content[:size])
        with pytest.raises(ValueError, match=f"{shard.name}: it is {complaint}"):
            fp8blk.from_pretrained(tmp_path)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=rf"{shard.name} is missing, .* has model\.layers\."):
        fp8blk.from_pretrained(tmp_path)
    (tmp_path / "model.safetensors.index.json").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="never pickles"):
        fp8blk.from_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="nowhere is not a folder"):
        fp8blk.from_pretrained(tmp_path / "nowhere")


def test_nothing_is_requantized(fp8):
    with pytest.raises(ValueError, match="quantized already"):
        fp8blk.from_pretrained(fp8, block_size=(1, 128))


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        (f"{LAYER}.pre_quant_scale", "is nothing that"),
        (f"{LAYER}.weight_scale_2", "is nothing that"),
        (f"{LAYER}.bias", "is nothing that"),
        (f"{EXPERT}.weight_g_idx", "is nothing that"),
        ("model.layers.0.extra_norm.weight", "is nothing that"),
        ("lm_head.pre_quant_scale", "is nothing that"),
        (f"{LAYER}.weight_zero_point", "is not zero"),
    ],
)
def test_a_tensor_that_would_go_unused_is_refused(fp8, tmp_path, name, complaint):
    write_checkpoint(tmp_path, read_config(fp8), read_tensors(fp8) | {name: torch.ones(4)})
    with pytest.raises(ValueError, match=f"{name} {complaint}"):
        fp8blk.from_pretrained(tmp_path)


def test_what_only_servers_use_is_saved_again(fp8, tmp_path):
    tensors = read_tensors(fp8)
    tensors |= {
        name.replace(".1.", ".2.", 1): t.clone() for name, t in tensors.items() if "layers.1." in name
    }
    tensors |= {f"model.layers.0.self_attn.{x}_scale": torch.tensor(0.03) for x in "kv"}
    tensors[f"{LAYER}.input_scale"] = torch.tensor(0.5)
    config = read_config(fp8)
    config["quantization_config"]["kv_cache_scheme"] = "static"
    fp8blk.from_pretrained(write_checkpoint(tmp_path / "first", config, tensors)).save_pretrained(tmp_path)
    assert_same_tensors(read_tensors(tmp_path), tensors)
    written = read_config(tmp_path)["quantization_config"]
    assert written["kv_cache_scheme"] == "static"
    assert "model.layers.2.self_attn.qkv_proj" in written["modules_to_not_convert"]


def test_the_caches_scales_get_names_that_vllm_reads_in_the_written_form(bf16, tmp_path):
    _, tensors = publish(bf16["llama"], tmp_path / "quark", **FORMS["quark"])
    tensors["model.layers.0.self_attn.k_proj.output_scale"] = torch.tensor(0.25)
    write_checkpoint(tmp_path / "quark", read_config(tmp_path / "quark"), tensors)
    fp8blk.from_pretrained(tmp_path / "quark").save_pretrained(tmp_path)
    assert read_tensors(tmp_path)["model.layers.0.self_attn.k_scale"] == 0.25


def test_several_recipes_and_some_input_scales_survive_saving(tmp_path):
    model = fp8blk.convert(make_model("moe"), skip="self_attn")
    fp8blk.convert(model, skip="layers.0", block_size=(1, -1), scale_format="pow2")
    fp8blk.convert(model, block_size=(1, 32), scale_format="ue8m0")
    model.get_submodule(LAYER).input_scale = torch.nn.Parameter(torch.tensor(0.01), requires_grad=False)
    model.save_pretrained(tmp_path)
    again = fp8blk.from_pretrained(tmp_path)
    assert len(again.config.quantization_config["config_groups"]) == 4
    assert_same_tensors(again.state_dict(), model.state_dict())
    assert_same_bits(logits(again), logits(model))


def test_the_model_class(fp8):
    whole, base = fp8blk.from_pretrained(fp8), fp8blk.from_pretrained(fp8, AutoModel)
    assert_same_tensors(base.state_dict(), whole.model.state_dict())
    classifier = fp8blk.from_pretrained(fp8, model_class=Qwen3MoeForSequenceClassification, num_labels=3)
    assert (
        classifier.score.weight.shape == (3, 192)
        and fp8_layers(classifier).keys() == fp8_layers(whole).keys()
    )
    with pytest.raises(ValueError, match="qwen3_moe, which LlamaModel is not for"):
        fp8blk.from_pretrained(fp8, LlamaModel)


def test_an_unknown_model_type_with_a_known_architecture(fp8, tmp_path):
    write_checkpoint(tmp_path, read_config(fp8) | {"model_type": "rebranded"}, read_tensors(fp8))
    assert_same_bits(logits(fp8blk.from_pretrained(tmp_path)), logits(fp8blk.from_pretrained(fp8)))


def test_an_unknown_architecture_loads_into_a_class_of_the_users(tmp_path):
    class OwnConfig(LlamaConfig):
        model_type = "own"

    class OwnModel(LlamaForCausalLM):
        config_class = OwnConfig

    model = fp8blk.convert(make_model("llama"))
    model.save_pretrained(tmp_path)
    config = read_config(tmp_path) | {"model_type": "own", "architectures": ["OwnModel"]}
    write_checkpoint(tmp_path, config, read_tensors(tmp_path))
    with pytest.raises(ValueError, match='model_type is "own".*model_class'):
        fp8blk.from_pretrained(tmp_path)
    assert_same_bits(logits(fp8blk.from_pretrained(tmp_path, OwnModel)), logits(model))


def test_one_ranks_share_is_not_saved_as_a_checkpoint(tmp_path):
    model = fp8blk.convert(make_model("llama"))
    model.model.layers[1].mlp.up_proj._is_shard = True
    with pytest.raises(ValueError, match="model.layers.1.mlp.up_proj holds one rank's share"):
        model.save_pretrained(tmp_path)
