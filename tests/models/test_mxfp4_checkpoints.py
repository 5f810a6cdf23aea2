"""DeepSeek V4's and gpt-oss's checkpoints, whose experts are MXFP4."""

from typing import ClassVar

import pytest
import torch
from torch import nn
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel

import fp8blk
from support.checkpoint_weights import MX, stored, values
from support.mxfp4_checkpoints import publish
from support.mxfp4_weights import random_mxfp4
from support.oracle import assert_same_bits
from support.tiny_models import (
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


def test_the_published_keys_do_not_undo_a_change_to_the_config(tmp_path):
    publish(tmp_path, "deepseek_v4", (128, 128))
    model = fp8blk.from_pretrained(tmp_path / "published")
    model.save_pretrained(tmp_path / "saved")
    model.config.rope_parameters["compress"]["factor"] = 32
    model.save_pretrained(tmp_path / "saved")
    assert AutoConfig.from_pretrained(tmp_path / "saved").rope_parameters["compress"]["factor"] == 32


class V41Config(PreTrainedConfig):
    model_type = "deepseek_v41"
    sub_configs: ClassVar = {"text_config": PreTrainedConfig}

    def __init__(self, text_config=None, **settings):
        super().__init__(text_config=PreTrainedConfig(**text_config or {}), **settings)


class DeepseekV41ForCausalLM(PreTrainedModel):
    """One of each kind of weight that DeepSeek V4.1 has, under its name. transformers has no such model."""

    config_class = V41Config

    def __init__(self, config):
        super().__init__(config)
        width = config.text_config.hidden_size
        expert = nn.ModuleDict({"w1": nn.Linear(width, 96, False), "w2": nn.Linear(96, width, False)})
        layer = {
            "attn": nn.ModuleDict({"wq_a": nn.Linear(width, 160, False)}),
            "engram": nn.ModuleDict({"embed": nn.Embedding(50, 64)}),
            "ffn": nn.ModuleDict({"experts": nn.ModuleList([expert])}),
        }
        self.layers = nn.ModuleList([nn.ModuleDict(layer)])
        self.post_init()


def test_deepseek_v41_loads_into_a_class_of_the_users_and_is_saved_as_it_came(tmp_path, device):
    tensors, expected = {"vision.norm.weight": torch.ones(8)}, {}
    for name, shape, block in [
        ("layers.0.attn.wq_a", (160, 256), (32, 32)),
        ("layers.0.engram.embed", (50, 64), MX),
        ("mtp.0.main_proj", (64, 256), (32, 32)),
    ]:
        tensors[f"{name}.weight"], tensors[f"{name}.scale"] = weight = stored(
            *shape, block, torch.float8_e8m0fnu
        )
        expected[name] = values(*weight, block)
    for name, shape in [("layers.0.ffn.experts.0.w1", (96, 256)), ("layers.0.ffn.experts.0.w2", (256, 96))]:
        codes, exponents, expected[name] = random_mxfp4(*shape, device="cpu", exponents=(118, 122))
        tensors |= {
            f"{name}.weight": codes.view(torch.int8),
            f"{name}.scale": exponents.view(torch.float8_e8m0fnu),
        }
    recipe = {
        "quant_method": "fp8",
        "weight_block_size": [32, 32],
        "scale_fmt": "ue8m0",
        "expert_dtype": "fp4",
    }
    config = {"model_type": "deepseek_v41", "architectures": ["DeepseekV41ForCausalLM"], "dtype": "bfloat16"}
    config |= {"text_config": {"hidden_size": 256}, "quantization_config": recipe}
    folder = write_checkpoint(tmp_path / "published", config, tensors)
    if "deepseek_v41" not in CONFIG_MAPPING:
        with pytest.raises(ValueError, match='"deepseek_v41", which transformers .* has no model for'):
            fp8blk.from_pretrained(folder)

    model = fp8blk.from_pretrained(folder, DeepseekV41ForCausalLM, device=device)
    assert distance(model.layers[0].engram.embed.weight, expected["layers.0.engram.embed"]) == 0
    assert len(fp8_layers(model)) == 3
    for name, layer in fp8_layers(model).items():
        x = torch.randn(5, layer.in_features)
        assert distance(layer(x.to(device)), x.double() @ expected[name].T) < 0.04
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(read_tensors(tmp_path / "saved"), tensors)
    assert read_config(tmp_path / "saved")["quantization_config"] == recipe


def test_fp8_layers_are_not_saved_in_a_form_that_has_none(tmp_path):
    publish(tmp_path, "gpt_oss")
    model = fp8blk.convert(fp8blk.from_pretrained(tmp_path / "published"))
    assert len(fp8_layers(model)) == 10
    with pytest.raises(ValueError, match="none has model.layers.0.self_attn.k_proj quantized"):
        model.save_pretrained(tmp_path / "saved")
