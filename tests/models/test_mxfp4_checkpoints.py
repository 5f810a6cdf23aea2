"""DeepSeek V4's and gpt-oss's checkpoints, whose experts are MXFP4."""

import pytest
import torch
from transformers import AutoConfig

import fp8blk
from support.mxfp4_checkpoints import publish
from support.oracle import assert_same_bits
from support.tiny_models import (
    TOKENS,
    assert_same_tensors,
    distance,
    fp8_layers,
    logits,
    read_config,
    read_tensors,
    write_checkpoint,
)


@pytest.mark.parametrize(
    ("family", "block"), [("deepseek_v4", (128, 128)), ("deepseek_v4", (32, 32)), ("gpt_oss", None)]
)
def test_it_loads_unchanged_and_is_saved_as_it_came(tmp_path, device, family, block):
    model_class, tensors, config = publish(tmp_path, family, block)
    model = fp8blk.from_pretrained(tmp_path / "published", device=device)
    held = model.state_dict()
    for dtypes in ((torch.float8_e4m3fn,), (torch.uint8, torch.int8, torch.float8_e8m0fnu)):
        assert (
            len({sum(t.numel() for t in each.values() if t.dtype in dtypes) for each in (held, tensors)}) == 1
        )
    widened = read_config(tmp_path / "published") | {"quantization_config": config | {"dequantize": True}}
    unquantized = write_checkpoint(tmp_path / "values", widened, tensors)
    assert distance(logits(model), logits(model_class.from_pretrained(unquantized))) < 0.12

    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(read_tensors(tmp_path / "saved"), tensors)
    published = read_config(tmp_path / "published")
    assert {key: read_config(tmp_path / "saved").get(key) for key in published} == published
    assert_same_bits(logits(fp8blk.from_pretrained(tmp_path / "saved", device=device)), logits(model))


def test_deepseek_v4_runs_in_bf16_and_its_norms_are_saved_so(tmp_path, device):
    _, tensors, _ = publish(tmp_path, "deepseek_v4", (128, 128))
    expected = logits(fp8blk.from_pretrained(tmp_path / "published", device=device))
    tensors |= {
        name: tensor.bfloat16()
        for name, tensor in tensors.items()
        if name.endswith(".weight") and tensor.dtype == torch.float32
    }
    config = read_config(tmp_path / "published") | {"dtype": "bfloat16"}
    model = fp8blk.from_pretrained(write_checkpoint(tmp_path / "narrow", config, tensors), device=device)
    assert distance(logits(model), expected) < 0.2  # each of the two rounds its own activations
    assert model.generate(TOKENS.to(device), min_new_tokens=5, max_new_tokens=5).shape == (2, 14)
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(read_tensors(tmp_path / "saved"), tensors)


def test_the_published_keys_do_not_undo_a_change_to_the_config(tmp_path):
    publish(tmp_path, "deepseek_v4", (128, 128))
    model = fp8blk.from_pretrained(tmp_path / "published")
    model.save_pretrained(tmp_path / "saved")
    model.config.rope_parameters["compress"]["factor"] = 32
    model.save_pretrained(tmp_path / "saved")
    assert AutoConfig.from_pretrained(tmp_path / "saved").rope_parameters["compress"]["factor"] == 32


def test_fp8_layers_are_not_saved_in_a_form_that_has_none(tmp_path):
    publish(tmp_path, "gpt_oss")
    model = fp8blk.convert(fp8blk.from_pretrained(tmp_path / "published"))
    assert len(fp8_layers(model)) == 10
    with pytest.raises(ValueError, match="none has model.layers.0.self_attn.k_proj quantized"):
        model.save_pretrained(tmp_path / "saved")
