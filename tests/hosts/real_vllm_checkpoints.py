"""Our checkpoints in the loaders of vLLM, without our plugin, and of transformers.

It needs a process of its own, as the plugin cannot be taken out again.
"""

import os
import re
import sys

from support.vllm_worker import engine  # isort: skip

import pytest
import torch
import transformers
from vllm.distributed import destroy_model_parallel
from vllm.model_executor.kernels import linear as linear_kernels
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import base_loader, get_model
from vllm.model_executor.models import registry

import fp8blk
from fp8blk._command import main
from support import small_configs
from support.families import make_family
from support.tiny_models import distance, logits, read_config, read_tensors, write_checkpoint

os.environ["FP8BLK_ENABLE"] = "0"

_METHODS = "vllm.model_executor.layers.quantization"
_COMPRESSED_EXPERTS = f"{_METHODS}.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w8a8"

FAMILIES = (
    "llama",
    "smollm2",
    "qwen3",
    "qwen3_moe",
    "qwen3_5",
    "qwen3_5_moe",
    "deepseek_v3",
    "glm4_moe",
    "mixtral",
    "phi3",
    "gemma3",
)
RECIPES = (
    "--scale-format ue8m0",
    "--scale-format pow2 --block-size 32x32",
    "--block-size 64x64",
    "--block-size 128x64",
    "--block-size 1x128",
    "--block-size 1x32 --scale-format ue8m0",
    "--block-size 1x-1",
    "--block-size 1x-1 --scale-format ue8m0",
    "--block-size=-1x-1",
    "--block-size=128x-1",
)
CASES = [
    *((family, flags) for family in FAMILIES for flags in ("", "--skip layers.0", "--skip layers.1 up_proj")),
    *((family, flags) for family in ("llama", "mixtral") for flags in RECIPES),
    *((family, "--block-size 1x-1 --skip layers.1") for family in ("mixtral", "deepseek_v3", "qwen3_5_moe")),
    ("llama", "--skip q_proj"),
    *((family, "") for family in ("llama4_text", "qwen3_vl_moe", "gemma4_text", "gpt_oss", "granitemoe")),
]


class NoKernel:
    def __init__(self, *_, **__):
        pass

    def input_quant_key(self):
        return None


@pytest.fixture(autouse=True)
def as_loaded(monkeypatch):
    """The weights stay as the loader leaves them. No kernel runs, and vLLM has few to choose on the CPU."""
    monkeypatch.setattr(linear_kernels, "choose_scaled_mm_linear_kernel", lambda *_, **__: NoKernel)
    mxfp8_linear = f"{_METHODS}.compressed_tensors.schemes.compressed_tensors_w8a8_mxfp8"
    monkeypatch.setattr(f"{mxfp8_linear}.init_mxfp8_linear_kernel", NoKernel)
    for choose in (
        f"{_METHODS}.fp8.select_fp8_moe_backend",
        f"{_COMPRESSED_EXPERTS}_fp8.select_fp8_moe_backend",
        f"{_COMPRESSED_EXPERTS}_mxfp8.select_mxfp8_moe_backend",
    ):
        monkeypatch.setattr(choose, lambda *_, **__: (Fp8MoeBackend.TRITON, TritonExperts))
    monkeypatch.setattr(base_loader, "process_weights_after_loading", lambda *_, **__: None)
    monkeypatch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())
    monkeypatch.setattr(base_loader.gc, "collect", lambda: 0)  # a second each time


def scaled(codes, scales, widths):
    """What a matrix means to vLLM. It has a scale for each of the merged `widths`, or a grid of them."""
    if codes.element_size() > 1:
        return codes.float()
    scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
    if scales.dim() < 2:
        return codes.float() * scales.flatten().repeat_interleave(torch.tensor(widths))[:, None]
    for dim, size in enumerate(codes.shape):
        assert size % scales.shape[dim] == 0
        scales = scales.repeat_interleave(size // scales.shape[dim], dim)
    return codes.float() * scales


def vllm_weights(folder, store, **arguments):
    """The values of each linear layer and stack, and the names of those that are FP8."""
    limits = (
        {"limit_mm_per_prompt": {"image": 1, "video": 0}} if "vision_config" in read_config(folder) else {}
    )
    with engine(folder, store, **limits, **arguments) as config:
        try:
            model = get_model(vllm_config=config)
        finally:
            destroy_model_parallel()  # a model with experts needs other groups
    assert "fp8blk.hosts._vllm.hooks" not in sys.modules
    values, in_fp8 = {}, set()
    for name, module in model.named_modules():
        keys = ("w13_weight", "w2_weight") if isinstance(module, RoutedExperts) else ("weight",)
        for key in keys if isinstance(module, (RoutedExperts, LinearBase)) else ():
            codes = getattr(module, key).data
            scales = getattr(module, f"{key}_scale_inv", getattr(module, f"{key}_scale", None))
            in_fp8 |= set() if scales is None else {name}
            if scales is None:
                values[name, key] = codes.float()
            elif key == "weight":
                values[name, key] = scaled(codes, scales.data, module.output_partition_sizes)
            else:
                widths = [codes.shape[1] // 2] * 2 if key == "w13_weight" else [codes.shape[1]]
                values[name, key] = torch.stack(
                    [scaled(c, s, widths) for c, s in zip(codes, scales.data, strict=True)]
                )
    return values, in_fp8


def publish(model, folder):
    """Gemma 3's tower is published under a prefix that vLLM needs and transformers does not write."""
    model.save_pretrained(folder)
    tensors = {
        re.sub("^vision_tower.", "vision_tower.vision_model.", n): t for n, t in read_tensors(folder).items()
    }
    write_checkpoint(folder, read_config(folder), tensors)


def assert_vllm_agrees(folder, tmp_path):
    """It has the values that it has from a bf16 checkpoint of the weights that `from_pretrained` finds."""
    on_load = read_config(folder)["quantization_config"].get("quantized_on_load", {}).get("weights", ())
    publish(fp8blk.from_pretrained(folder).dequantize(), tmp_path / "values")
    tensors = read_tensors(tmp_path / "values") | {name: read_tensors(folder)[name] for name in on_load}
    write_checkpoint(tmp_path / "values", read_config(tmp_path / "values"), tensors)
    got, in_fp8 = vllm_weights(folder, tmp_path / "store")
    expected, _ = vllm_weights(tmp_path / "values", tmp_path / "store")
    assert in_fp8 and got.keys() == expected.keys()
    for name, values in expected.items():
        assert torch.equal(got[name].bfloat16(), values.bfloat16()), name


@pytest.mark.parametrize(("family", "flags"), CASES)
def test_both_read_the_commands_folder(tmp_path, capsys, family, flags):
    model = make_family(family)
    if not any(name.endswith(".up_proj") for name, _ in model.named_modules()):
        flags = flags.replace("up_proj", "o_proj")
    publish(model, tmp_path / "bf16")
    assert main(["quantize", str(tmp_path / "bf16"), str(tmp_path / "fp8"), *flags.split()]) == 0
    warnings = capsys.readouterr().err
    assert_vllm_agrees(tmp_path / "fp8", tmp_path)

    if "transformers' own loader refuses" in warnings:
        assert "--block-size" in flags
        with pytest.raises(ValueError, match="compressed_for_servers|scale_fmt"):
            type(model).from_pretrained(tmp_path / "fp8")
    else:
        theirs, ours = type(model).from_pretrained(tmp_path / "fp8"), fp8blk.from_pretrained(tmp_path / "fp8")
        assert distance(logits(theirs), logits(ours)) < 0.08
    assert bool(re.search("vLLM refuses", warnings)) == bool(re.search("128x64|1x128", flags))


@pytest.mark.parametrize("flags", ["", "--skip layers.0", "--skip layers.0 --block-size channel"])
@pytest.mark.parametrize("model_type", ["falcon_h1", "granitemoehybrid", "minicpm3", "zamba2"])
def test_layers_that_vllm_has_other_names_for_are_not_misread(tmp_path, model_type, flags):
    if model_type == "minicpm3":  # vLLM has one name for every layer's q_a_proj
        flags = flags.replace("layers.0", "self_attn")
    small_configs.build(model_type, "whole").bfloat16().save_pretrained(tmp_path / "bf16")
    assert main(["quantize", str(tmp_path / "bf16"), str(tmp_path / "fp8"), *flags.split()]) == 0
    assert_vllm_agrees(tmp_path / "fp8", tmp_path)


def save_small(folder, class_name):
    """Also a class that is no language model."""
    model_class = getattr(transformers, class_name)
    config = small_configs.shrink(model_class.config_class, "whole")
    if class_name.startswith("Glm"):  # vLLM rotates half of each head
        config.text_config.rope_parameters |= {"partial_rotary_factor": 0.5, "mrope_section": [4, 4, 8]}
    model_class(config).bfloat16().save_pretrained(folder)


@pytest.mark.parametrize("block", ["128x128", "channel"])
@pytest.mark.parametrize(
    ("class_name", "skip"),
    [
        ("BertModel", "layer.0"),
        ("XLMRobertaForSequenceClassification", "layer.0 classifier"),
        ("ModernBertModel", "layers.0"),
        ("ModernBertForSequenceClassification", "layers.0 head classifier"),
        ("Gemma3TextModel", "layers.0"),
        ("Qwen3Model", "layers.0"),
        ("WhisperForConditionalGeneration", "layers.0"),
        ("GlmOcrForConditionalGeneration", "visual"),
        ("Glm4vForConditionalGeneration", "visual"),
    ],
)
def test_encoders_and_towers_that_vllm_has_other_names_for_are_not_misread(tmp_path, class_name, skip, block):
    save_small(tmp_path / "bf16", class_name)
    flags = ["--skip", *skip.split(), "--block-size", block]
    assert main(["quantize", str(tmp_path / "bf16"), str(tmp_path / "fp8"), *flags]) == 0
    assert_vllm_agrees(tmp_path / "fp8", tmp_path)


def test_vllm_refuses_cosmos_3_edge(tmp_path, capsys):
    save_small(tmp_path / "bf16", "Cosmos3EdgeForConditionalGeneration")
    assert main(["quantize", str(tmp_path / "bf16"), str(tmp_path / "fp8"), "--skip", "layers.0"]) == 0
    assert "vLLM refuses" in capsys.readouterr().err
    with pytest.raises(RuntimeError, match="Cannot find any model weights"):
        vllm_weights(tmp_path / "fp8", tmp_path / "store")


def test_vllm_can_be_told_to_refuse_a_layer_that_it_does_not_find_in_the_list(tmp_path):
    strict = {"model_loader_extra_config": {"enable_weights_track": True}}
    save_small(tmp_path / "bf16", "Gemma3TextModel")
    assert main(["quantize", str(tmp_path / "bf16"), str(tmp_path / "fp8"), "--skip", "layers.0"]) == 0
    assert vllm_weights(tmp_path / "fp8", tmp_path / "store", **strict)[1]
    config = read_config(tmp_path / "fp8")
    del config["quantization_config"]["ignored_layers"]
    write_checkpoint(tmp_path / "unlisted", config, read_tensors(tmp_path / "fp8"))
    with pytest.raises(ValueError, match="not initialized.*weight_scale_inv"):
        vllm_weights(tmp_path / "unlisted", tmp_path / "store", **strict)


@pytest.mark.parametrize("size", small_configs.SIZES)
@pytest.mark.parametrize("model_type", ["bloom", "gpt_bigcode", "phi3"])
def test_the_defaults_fit_projections_that_a_file_fuses(tmp_path, model_type, size):
    small_configs.build(model_type, size).bfloat16().save_pretrained(tmp_path / "bf16")
    assert main(["quantize", str(tmp_path / "bf16"), str(tmp_path / "fp8")]) == 0
    assert_vllm_agrees(tmp_path / "fp8", tmp_path)


def test_vllm_reads_transposed_stacks(tmp_path):
    model = make_family("qwen3_vl_moe")
    fp8blk.convert(make_family("qwen3_vl_moe"), block_size=(128, 128), skip="visual").save_pretrained(
        tmp_path / "fp8"
    )
    got, in_fp8 = vllm_weights(tmp_path / "fp8", tmp_path / "store")
    experts = model.get_decoder().layers[0].mlp.experts
    (name,) = (name for name in in_fp8 if "layers.0.mlp.experts" in name)
    for key, stack in (("w13_weight", experts.gate_up_proj), ("w2_weight", experts.down_proj)):
        assert distance(got[name, key], stack) < 0.03


@pytest.mark.parametrize(
    ("family", "block"),
    [
        ("llama4_text", "32x32"),
        ("gpt2", "128x128"),
        ("granitemoe", "128x128"),
        ("gpt_oss", "64x64"),
        ("gpt_oss", "1x-1"),
        ("smollm2", "128x128"),
        ("llama", "256x256 --skip self_attn"),
        ("mixtral", "256x256 --skip self_attn"),
        ("qwen3_5", "128x128"),
    ],
)
def test_vllm_refuses_where_the_command_says_so(tmp_path, capsys, family, block):
    make_family(family).save_pretrained(tmp_path / "bf16")
    assert (
        main(["quantize", str(tmp_path / "bf16"), str(tmp_path / "fp8"), "--block-size", *block.split()]) == 0
    )
    assert "vLLM refuses" in capsys.readouterr().err
    with pytest.raises((AssertionError, AttributeError, KeyError, RuntimeError, ValueError)) as refusal:
        vllm_weights(tmp_path / "fp8", tmp_path / "store")
    assert "vllm/model_executor" in str(refusal.traceback[-1].path)


@pytest.mark.parametrize("how", ["static", "exponents", "several recipes"])
def test_both_read_a_saved_model(tmp_path, how):
    model = make_family("qwen3_moe" if how == "exponents" else "llama")
    if how == "several recipes":
        fp8blk.convert(model, skip="mlp", block_size=(1, -1))
    fp8blk.convert(model, block_size=(-1, -1) if how == "static" else (128, 128), scale_format="pow2")
    for layer in model.modules():
        if how == "static" and isinstance(layer, fp8blk.nn.Linear):
            layer.input_scale = torch.nn.Parameter(torch.tensor(0.02), requires_grad=False)
        for name, scales in layer.named_parameters(recurse=False):
            if how == "exponents" and name.endswith("scale_inv"):
                scales.data = scales.data.to(torch.float8_e8m0fnu)
    model.save_pretrained(tmp_path / "fp8")
    assert_vllm_agrees(tmp_path / "fp8", tmp_path)
    assert distance(logits(type(model).from_pretrained(tmp_path / "fp8")), logits(model)) < 0.08
