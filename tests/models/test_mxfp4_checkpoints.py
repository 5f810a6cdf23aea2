"""DeepSeek V4's and gpt-oss's checkpoints, whose experts are MXFP4."""

import re

import pytest
import torch

import fp8blk
from support.families import make_family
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

_V4_NAMES = {"embed_tokens.": "embed.", "lm_head.": "head.", "hc_head.hc_": "hc_head_"}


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
        elif re.search(r"(attn\.(wq_a|wq_b|wkv|wo_a|wo_b)|shared_experts\.w\d)\.weight", name):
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


def publish(folder, family, block=None):
    model = make_family(family)
    model.save_pretrained(folder / "bf16")
    tensors, config = (gpt_oss if family == "gpt_oss" else deepseek_v4)(read_tensors(folder / "bf16"), block)
    write_checkpoint(
        folder / "published", read_config(folder / "bf16") | {"quantization_config": config}, tensors
    )
    return type(model), tensors, config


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
    values = write_checkpoint(tmp_path / "values", widened, tensors)
    assert distance(logits(model), logits(model_class.from_pretrained(values))) < 0.12

    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(read_tensors(tmp_path / "saved"), tensors)
    assert read_config(tmp_path / "saved")["quantization_config"] == config
    assert_same_bits(logits(fp8blk.from_pretrained(tmp_path / "saved", device=device)), logits(model))


def test_fp8_layers_are_not_saved_in_a_form_that_has_none(tmp_path):
    publish(tmp_path, "gpt_oss")
    model = fp8blk.convert(fp8blk.from_pretrained(tmp_path / "published"))
    assert len(fp8_layers(model)) == 10
    with pytest.raises(ValueError, match="none has model.layers.0.self_attn.k_proj quantized"):
        model.save_pretrained(tmp_path / "saved")
