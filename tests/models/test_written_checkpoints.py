"""What transformers' own loader makes of our checkpoints. tests/hosts/real_vllm_checkpoints.py has vLLM's."""

import copy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import fp8blk
from fp8blk._command import main
from support import small_configs
from support.families import FAMILIES, make_family
from support.oracle import assert_same_bits
from support.tiny_models import assert_same_tensors, distance, fp8_layers, logits, read_config, read_tensors

RELEASED = Path(__file__).parent / "written_by_0.1.0"
# transformers drops the scales of their experts when it dequantizes.
STACKED = ("qwen3_vl_moe", "gpt_oss", "granitemoe", "gemma4_text")


def assert_it_finds_every_scale_on_a_gpu(model_class, folder, monkeypatch):
    """There transformers keeps the weights in FP8. Its kernels would have to be downloaded."""
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    model, report = model_class.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"] and not report["mismatched_keys"]
    in_fp8 = (
        sum(tensor.numel() for tensor in tensors.values() if tensor.dtype == torch.float8_e4m3fn)
        for tensors in (model.state_dict(), read_tensors(folder))
    )
    assert read_config(folder)["quantization_config"].get("dequantize") or len(set(in_fp8)) == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_the_defaults_give_one_model_that_transformers_reads(tmp_path, monkeypatch, family):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # so that transformers dequantizes
    model = make_family(family)
    model.save_pretrained(tmp_path / "bf16")
    model = type(model).from_pretrained(tmp_path / "bf16")
    expected = logits(model)
    fp8blk.convert(model).save_pretrained(tmp_path / "saved")
    assert main(["quantize", str(tmp_path / "bf16"), str(tmp_path / "command")]) == 0
    for folder in ("bf16", "saved", "command"):
        assert_same_bits(logits(fp8blk.from_pretrained(tmp_path / folder)), logits(model))

    if family == "llama4_text":
        pytest.importorskip("compressed_tensors")
    for folder in ("saved", "command"):
        assert distance(logits(type(model).from_pretrained(tmp_path / folder)), expected) < 0.1
    assert_it_finds_every_scale_on_a_gpu(type(model), tmp_path / "command", monkeypatch)


def stored_dtypes(folder):
    return {t.dtype for name, t in read_tensors(folder).items() if t.dim() == 3 and "scale" not in name}


@pytest.mark.parametrize("scale_format", ["fp32", "ue8m0"])
@pytest.mark.parametrize("family", STACKED)
def test_experts_that_transformers_would_misread_are_quantized_on_load(
    tmp_path, device, family, scale_format
):
    model = fp8blk.convert(make_family(family).to(device), scale_format=scale_format)
    assert any(isinstance(layer, fp8blk.nn.Experts) for layer in model.modules())
    model.save_pretrained(tmp_path / "first")
    fp8blk.from_pretrained(tmp_path / "first", device=device).save_pretrained(tmp_path / "second")
    assert stored_dtypes(tmp_path / "second") == {torch.bfloat16}
    again = fp8blk.from_pretrained(tmp_path / "second", device=device)
    assert fp8_layers(again).keys() == fp8_layers(model).keys()
    assert_same_tensors(again.dequantize().state_dict(), model.dequantize().state_dict())


@pytest.mark.parametrize(
    "why", ["a block size is named", "nothing else is FP8", "they would be rounded again"]
)
def test_such_experts_are_stored_in_fp8_and_refused_by_transformers_if(tmp_path, caplog, why):
    keywords = {
        "a block size is named": {"block_size": (128, 128)},
        "nothing else is FP8": {"skip": "self_attn"},
    }
    model = fp8blk.convert(make_family("granitemoe"), **keywords.get(why, {}))
    for layer in model.model.layers if why not in keywords else ():
        codes = layer.block_sparse_moe.experts.down_proj
        codes.copy_(codes.float() * 0.7)
    model.save_pretrained(tmp_path)
    assert stored_dtypes(tmp_path) == {torch.float8_e4m3fn} and "own loader refuses" in caplog.text
    assert_same_bits(logits(fp8blk.from_pretrained(tmp_path)), logits(model))
    with pytest.raises(ValueError, match="scale_fmt"):
        type(model).from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("family", "block_size", "left"),
    [
        ("smollm2", (64, 64), None),
        ("deepseek_v3", (128, 128), "model.layers.0.self_attn.q_a_proj"),
        ("qwen3_5", (128, 128), "model.language_model.layers.0.linear_attn.in_proj_a"),
        ("gpt_oss", (128, 128), "model.layers.0.mlp.experts"),
        ("granitemoe", (128, 128), "model.layers.0.block_sparse_moe.experts"),
    ],
)
def test_the_default_recipe_and_layers(family, block_size, left):
    model = fp8blk.convert(make_family(family))
    assert {layer.block_size for layer in fp8_layers(model).values()} == {block_size}
    assert left is None or left in model.config.quantization_config["modules_to_not_convert"]


@pytest.mark.parametrize(("model_type", "block_size"), [("llama", (1, -1)), ("gpt2", (32, 32))])
def test_the_smallest_blocks_are_the_last_resort(model_type, block_size):
    config = AutoConfig.for_model(
        model_type,
        vocab_size=32,
        hidden_size=96,
        num_attention_heads=3,
        num_hidden_layers=1,
        intermediate_size=160,
    )
    model = fp8blk.convert(AutoModel.from_config(config))
    assert {layer.block_size for layer in fp8_layers(model).values()} == {block_size}


def test_what_is_left_is_listed_by_the_files_names_and_merged_layers_are_left_whole(tmp_path):
    fp8blk.convert(
        make_family("mixtral"), skip=["layers.0.mlp", "layers.1.self_attn.q_proj"]
    ).save_pretrained(tmp_path)
    listed = read_config(tmp_path)["quantization_config"]["modules_to_not_convert"]
    attention = [f"model.layers.1.self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")]
    assert {"model.layers.0.block_sparse_moe.experts", *attention} <= set(listed)
    assert read_tensors(tmp_path)[f"{attention[2]}.weight"].dtype == torch.bfloat16


def test_what_is_left_is_also_listed_by_vllms_own_names():
    config = fp8blk.convert(small_configs.build("granitemoehybrid", "whole")).config.quantization_config
    assert "model.layers.0.mamba.in_proj" in config["modules_to_not_convert"]
    assert "model.layers.0.mixer.in_proj" in config["ignored_layers"]


@pytest.mark.parametrize(
    ("model_type", "skip", "name"),
    [
        ("ernie4_5_vl_moe", (), "model.layers.1.mlp.vision_experts_gate"),
        ("ernie4_5_vl_moe", "layers.1", "model.layers.1.mlp.text_experts"),
        ("olmo_hybrid", (), "model.layers.0.linear_attn.in_proj_ba.a_proj"),
        ("step3p7", (), "vision_model.transformer.resblocks.0.attn.qkv_proj"),
        ("paddleocr_vl", "layers.0", "layers.0.mlp.down_proj"),
    ],
)
def test_vllms_names_for_routers_experts_and_towers_are_listed(model_type, skip, name):
    model = fp8blk.convert(small_configs.build(model_type, "whole"), skip=skip)
    assert name in model.config.quantization_config["ignored_layers"]


def test_a_layer_that_vllm_cannot_leave_unquantized_is_not_written(tmp_path, capsys):
    config = small_configs.shrink(type(AutoConfig.for_model("gte")), "whole")
    AutoModel.from_config(config).save_pretrained(tmp_path / "bf16")
    assert main(["quantize", str(tmp_path / "bf16"), str(tmp_path / "fp8"), "--skip", "layers.0"]) != 0
    assert "vLLM would misread" in capsys.readouterr().err and not (tmp_path / "fp8").exists()


def test_a_filter_that_splits_a_merged_layer_is_followed_with_a_warning(tmp_path, caplog):
    model = fp8blk.convert(make_family("llama"), filter=lambda name, _: name.endswith("q_proj"))
    model.save_pretrained(tmp_path)
    assert len(fp8_layers(model)) == 2 and "vLLM refuses it, as it merges" in caplog.text


def test_a_merged_layer_in_two_recipes_is_not_saved(tmp_path):
    model = fp8blk.convert(make_family("llama"), filter=lambda name, _: name.endswith("q_proj"))
    with pytest.raises(ValueError, match="vLLM would misread"):
        fp8blk.convert(model, block_size=(1, -1)).save_pretrained(tmp_path)


def test_prepared_weights_are_saved_in_their_own_recipe(tmp_path, device):
    recipe = {"block_size": (1, 32), "scale_format": "ue8m0"}
    fp8blk.convert(make_family("qwen3_moe"), **recipe).save_pretrained(tmp_path / "first")
    fp8blk.from_pretrained(tmp_path / "first", device=device).save_pretrained(tmp_path / "second")
    assert_same_tensors(read_tensors(tmp_path / "second"), read_tensors(tmp_path / "first"))


@pytest.mark.parametrize("family", ["smollm2", "mixtral"])
def test_a_model_whose_body_alone_was_converted_is_not_misread(tmp_path, family):
    model = make_family(family)
    fp8blk.convert(model.model)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="only_for_fp8blk"):
        type(model).from_pretrained(tmp_path)
    assert_same_bits(logits(fp8blk.from_pretrained(tmp_path)), logits(model))


def test_exponents_are_written_as_numbers_unless_they_are_mxfp8s(tmp_path):
    name = "model.layers.0.mlp.up_proj.weight"
    for block_size, ending, dtype in (
        ((128, 128), "_scale_inv", torch.float32),
        ((1, 32), "_scale", torch.uint8),
    ):
        model = fp8blk.convert(make_family("llama"), block_size=block_size, scale_format="ue8m0")
        model.save_pretrained(tmp_path)
        assert read_tensors(tmp_path)[name + ending].dtype == dtype
        assert_same_bits(logits(fp8blk.from_pretrained(tmp_path)), logits(model))


def test_transformers_is_kept_from_misreading_parts_of_blocks(tmp_path):
    """It would take 192 rows with two scales for blocks of 96."""
    model = make_family("smollm2")
    fp8blk.convert(copy.deepcopy(model), block_size=(128, 128), skip="self_attn").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="scale_fmt"):
        type(model).from_pretrained(tmp_path)


@pytest.mark.parametrize("block_size", [(128, 128), (1, 32), (1, -1), (-1, -1), (64, -1), (-1, 64)])
@pytest.mark.parametrize("family", ["gte", "gpt_oss", "granitemoe"])
def test_weights_that_a_file_fuses_or_interleaves_keep_their_values(tmp_path, family, block_size):
    if family == "gte":
        sizes = {
            "hidden_size": 160,
            "intermediate_size": 224,
            "num_attention_heads": 2,
            "num_hidden_layers": 1,
        }
        model = AutoModel.from_config(
            AutoConfig.for_model("gte", vocab_size=32, **sizes), dtype=torch.bfloat16
        )
    else:
        model = make_family(family)
    model.save_pretrained(tmp_path / "bf16")
    fp8blk.convert(model, block_size=block_size).save_pretrained(tmp_path / "saved")
    flag = f"--block-size={block_size[0]}x{block_size[1]}"
    assert main(["quantize", str(tmp_path / "bf16"), str(tmp_path / "command"), flag]) == 0
    assert_same_tensors(read_tensors(tmp_path / "command"), read_tensors(tmp_path / "saved"))
    again = fp8blk.from_pretrained(tmp_path / "saved")
    assert fp8_layers(again).keys() == fp8_layers(model).keys()
    assert_same_tensors(again.dequantize().state_dict(), model.dequantize().state_dict())


@pytest.mark.parametrize("folder", sorted(path.name for path in RELEASED.iterdir() if path.is_dir()))
def test_a_folder_of_the_first_release_opens_whole_and_is_written_again(tmp_path, folder):
    def output(model):
        return model(torch.arange(3, 12)[None])[0].detach().float()

    model = fp8blk.from_pretrained(RELEASED / folder)
    assert distance(output(model), load_file(RELEASED / folder / "output.expected")["output"]) < 0.02
    model.save_pretrained(tmp_path)
    assert_same_bits(output(fp8blk.from_pretrained(tmp_path)), output(model))
