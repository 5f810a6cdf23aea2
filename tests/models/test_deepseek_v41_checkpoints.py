"""Reading, changing and saving a checkpoint of DeepSeek V4.1."""

import json

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModel, AutoModelForCausalLM, LlamaConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

import fp8blk
from fp8blk._command import main
from support.deepseek_v41 import publish_v41
from support.oracle import assert_same_bits
from support.tiny_models import (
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

TABLE = "layers.1.engram.embed"


@pytest.fixture
def folder(tmp_path):
    return publish_v41(tmp_path / "published")


def change(folder, tensors=None, **keys):
    config = read_config(folder)
    config["text_config"] |= keys
    write_checkpoint(folder, config, read_tensors(folder) | (tensors or {}))


def test_it_is_saved_as_it_came(folder, tmp_path, device):
    model, saved = fp8blk.from_pretrained(folder, AutoModelForCausalLM, device=device), tmp_path / "saved"
    model.save_pretrained(saved, max_shard_size="500KB")
    assert_same_tensors(read_tensors(saved), read_tensors(folder))
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        assert (saved / name).read_bytes() == (folder / name).read_bytes()
    assert_same_bits(logits(fp8blk.from_pretrained(saved, device=device)), logits(model))

    model.config.text_config.index_topk = 3
    model.save_pretrained(saved)
    assert (
        read_config(saved)["text_config"].items()
        >= (read_config(folder)["text_config"] | {"index_topk": 3}).items()
    )


def test_the_tables_stay_quantized_in_host_memory(folder, device):
    model = fp8blk.from_pretrained(folder, dtype="float16")
    expected, address = logits(model), model.get_submodule(TABLE).weight.data_ptr()
    state, stored = model.to(device, torch.bfloat16).state_dict(), read_tensors(folder)
    assert state[f"{TABLE}.weight"].data_ptr() == address
    for name in (f"{TABLE}.weight", f"{TABLE}.scale"):
        assert_same_bits(state[name], stored[name])
    assert distance(logits(model), expected) < 0.3


def test_a_device_map_spreads_the_layers_and_leaves_the_tables(folder, tmp_path, device):
    pytest.importorskip("accelerate")
    first = 0 if torch.device(device).type == "cuda" else "cpu"
    places = dict.fromkeys(["embed", "norm", "head", *(f"layers.{layer}" for layer in range(7))], first)
    places |= dict.fromkeys(["layers.1", "layers.2", "layers.5"], "cpu" if first == 0 else "disk")
    expected = logits(fp8blk.from_pretrained(folder, device=device))
    for device_map in (places, "auto"):
        model = fp8blk.from_pretrained(folder, device_map=device_map, offload_folder=tmp_path / "offloaded")
        assert model.get_submodule(TABLE).weight.is_cpu
        assert distance(logits(model), expected) < (0.3 if first == 0 else 1e-6)


def test_other_weights_are_written_in_place(folder, tmp_path):
    other = fp8blk.from_pretrained(publish_v41(tmp_path / "other", seed=1))
    expected, model = logits(other), fp8blk.from_pretrained(folder)
    own = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.load_state_dict(other.state_dict())
    assert_same_bits(logits(model), expected)

    model.load_state_dict(own)
    values = other.dequantize().state_dict()
    fp8blk.update_weights(model, values)
    assert_same_bits(logits(model), expected)
    with pytest.raises(ValueError, match="embed.weight holds NaN"):
        fp8blk.update_weights(model, {f"{TABLE}.weight": values[f"{TABLE}.weight"] / 0})
    with pytest.raises(RuntimeError, match="update_weights"):
        model.load_state_dict({f"{TABLE}.weight": values[f"{TABLE}.weight"]}, strict=False)
    assert_same_bits(logits(model), expected)


def test_a_dequantized_one_is_saved_quantized_again_and_compared(folder, tmp_path, capsys):
    bf16, fp8, text = tmp_path / "bf16", tmp_path / "fp8", tmp_path / "text.txt"
    model = fp8blk.from_pretrained(folder).dequantize()
    model.save_pretrained(bf16)
    assert read_tensors(bf16).keys() < read_tensors(folder).keys()
    assert main(["quantize", str(bf16), str(fp8), "--block-size", "32x32"]) == 0
    assert "vLLM refuses it" in capsys.readouterr().err
    assert read_config(fp8)["quantization_config"]["activation_scheme"] == "only_for_fp8blk"
    again = fp8blk.from_pretrained(fp8)
    assert fp8_layers(again).keys() == fp8_layers(fp8blk.from_pretrained(folder)).keys()
    assert distance(logits(again), logits(model)) < 0.4
    text.write_text("Twenty bytes of text")
    assert main(["compare", str(bf16), str(folder), "--text", str(text), "--device", "cpu"]) == 0
    assert "On 19 predicted tokens" in capsys.readouterr().out


def test_its_first_layers_load_alone(folder):
    whole = fp8blk.from_pretrained(folder)(TOKENS, output_hidden_states=True)
    first = fp8blk.from_pretrained(folder, num_hidden_layers=3)(TOKENS, output_hidden_states=True)
    assert len(first.hidden_states) == 4
    assert_same_bits(first.hidden_states[2].detach(), whole.hidden_states[2].detach())


def test_the_config_is_read_as_other_programs_save_it(folder):
    expected, config = logits(fp8blk.from_pretrained(folder)), read_config(folder)
    text = config.pop("text_config")
    text["rope_parameters"] = text.pop("rope_scaling") | {"rope_theta": text.pop("rope_theta")}
    (folder / "config.json").write_text(json.dumps(text | config))
    assert_same_bits(logits(fp8blk.from_pretrained(folder)), expected)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"engram_compressed_vocab_size": 400}, "has 358 tokens that differ once normalized, expected 400"),
        ({"engram_vocab_size": 200}, "engram_num_embeddings is .660, 864., expected"),
        ({"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "expected 'yarn'"),
        ({"compress_ratios": [0, 0, 2]}, "one for each of 7 layers"),
        ({"compress_ratios": [0, 0, 2, 1, 1, 1, 1]}, "layer 3 has the compress ratio 1"),
        ({"candidate_source_layer_id": 2}, "the same entries as layer 4"),
    ],
)
def test_a_config_that_would_give_wrong_values_is_refused(folder, keys, message):
    change(folder, **keys)
    with pytest.raises(ValueError, match=message):
        fp8blk.from_pretrained(folder)


def test_a_damaged_or_incomplete_folder_is_refused(folder):
    with pytest.raises(ValueError, match="only as a causal language model"):
        fp8blk.from_pretrained(folder, AutoModel)
    change(folder, {f"{TABLE}.scale": torch.full((660, 2), 255, dtype=torch.uint8)})
    with pytest.raises(ValueError, match="embed.scale holds NaN"):
        fp8blk.from_pretrained(folder)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(FileNotFoundError, match="tokenizer.json is missing, and DeepSeek V4.1 hashes"):
        fp8blk.from_pretrained(folder)


def test_transformers_own_model_comes_first(tmp_path, monkeypatch):
    """Llama stands in for the model that it will have."""
    make_model("llama").save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(read_config(tmp_path) | {"model_type": "deepseek_v41"}))
    monkeypatch.setitem(CONFIG_MAPPING_NAMES, "deepseek_v41", "LlamaConfig")
    monkeypatch.setitem(CONFIG_MAPPING._extra_content, "deepseek_v41", LlamaConfig)
    assert type(fp8blk.from_pretrained(tmp_path)).__name__ == "LlamaForCausalLM"
