"""peft's adapters and transformers' Trainer, on FP8 models."""

import copy

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from transformers import Trainer, TrainingArguments

import fp8blk
from support.oracle import assert_same_bits
from support.tiny_models import TOKENS, assert_same_tensors, distance, fp8_layers, logits, make_model

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
ADAPTERS = {
    "lora": ("llama", LoraConfig(target_modules="all-linear", init_lora_weights=False)),
    "dora": (
        "llama",
        LoraConfig(target_modules=["v_proj", "down_proj"], init_lora_weights=False, use_dora=True),
    ),
    "ia3": ("llama", IA3Config(target_modules=["v_proj", "down_proj"], init_ia3_weights=False)),
    "experts": (
        "moe",
        LoraConfig(target_modules=["v_proj"], target_parameters=EXPERTS, init_lora_weights=False),
    ),
}


def unquantized(kind):
    """Rounding changes no routing in it, and unmerging rounds no bias."""
    return make_model(kind, num_experts_per_tok=4, attention_bias=False)


def loaded(kind, folder, device="cpu"):
    unquantized(kind).save_pretrained(folder / "base")
    return fp8blk.from_pretrained(folder / "base", device=device)


def codes_of(model):
    layers = fp8_layers(model).values()
    tensors = {f"{i}.{name}": t for i, layer in enumerate(layers) for name, t in layer.state_dict().items()}
    return {name: tensor.clone() for name, tensor in tensors.items()}


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_an_adapter_from_bf16_loads_merges_and_unmerges(device, adapter, tmp_path):
    kind, config = ADAPTERS[adapter]
    reference = get_peft_model(unquantized(kind), copy.deepcopy(config))
    reference.save_pretrained(tmp_path / "adapter")
    expected, base = logits(reference), loaded(kind, tmp_path, device)
    codes, plain = codes_of(base), logits(base)
    assert distance(plain, expected) > 0.4
    model = PeftModel.from_pretrained(base, tmp_path / "adapter")
    adapted = logits(model)
    assert distance(adapted, expected) < 0.15
    with model.disable_adapter():
        assert_same_bits(logits(model), plain)

    model.merge_adapter()
    assert distance(logits(model), expected) < 0.2
    model.unmerge_adapter()
    assert_same_tensors(codes_of(model), codes)
    assert_same_bits(logits(model), adapted)

    merged = model.merge_and_unload(safe_merge=True)
    assert distance(logits(merged), expected) < 0.2
    merged.save_pretrained(tmp_path / "merged")
    assert_same_bits(logits(fp8blk.from_pretrained(tmp_path / "merged", device=device)), logits(merged))


@pytest.mark.parametrize("recipe", ["fp32", "ue8m0", "mxfp4"])
def test_merging_keeps_an_adapter_that_is_far_below_a_codes_step(device, recipe):
    if recipe == "mxfp4":
        codes = torch.randint(256, (512, 256), dtype=torch.uint8) & 0xDD
        scales = torch.full((512, 16), 120, dtype=torch.uint8)
        layer = fp8blk.nn.Linear.from_quantized(codes, scales, block_size=(1, 32))
    else:
        layer = fp8blk.nn.Linear.from_float(torch.nn.Linear(512, 512, bias=False), scale_format=recipe)

    def values():
        return fp8blk.dequantize_weight(*layer.state_dict().values(), layer.block_size, dtype=torch.float32)

    model = torch.nn.Sequential(layer).to(device)
    model = get_peft_model(model, LoraConfig(target_modules=["0"], init_lora_weights=False))
    old, wrapper = values(), model.base_model.model[0]
    wrapper.scaling["default"] *= float(
        0.015 * old.norm() / wrapper.get_delta_weight("default").norm().detach()
    )
    change = wrapper.get_delta_weight("default").detach()
    model.merge_and_unload()
    assert float(((values() - old) * change).sum() / change.square().sum()) == pytest.approx(1, abs=0.1)
    assert distance(values(), old + change) < (0.1 if recipe == "mxfp4" else 0.04)


def test_transformers_load_adapter(tmp_path):
    reference = get_peft_model(unquantized("llama"), copy.deepcopy(ADAPTERS["lora"][1]))
    reference.save_pretrained(tmp_path / "adapter")
    model = loaded("llama", tmp_path)
    model.load_adapter(tmp_path / "adapter")
    assert distance(logits(model), logits(reference)) < 0.15
    model.save_pretrained(tmp_path / "again")
    twin = PeftModel.from_pretrained(loaded("llama", tmp_path), tmp_path / "again")
    assert distance(logits(twin), logits(reference)) < 0.15


def test_an_initialization_that_changes_the_base_weight_reaches_the_codes(tmp_path):
    model = loaded("llama", tmp_path)
    expected = logits(model)
    config = LoraConfig(target_modules=["v_proj", "o_proj"], r=32, lora_alpha=32, init_lora_weights="pissa")
    assert distance(logits(get_peft_model(model, config)), expected) < 0.15


@pytest.mark.parametrize(
    ("kind", "targets"), [("llama", {}), ("moe", {}), ("moe", {"target_parameters": EXPERTS})]
)
def test_trainer_lowers_the_loss_and_leaves_the_codes(device, kind, targets, tmp_path):
    model = get_peft_model(
        loaded(kind, tmp_path, device), LoraConfig(target_modules=["q_proj", "v_proj"], **targets)
    )
    codes = codes_of(model)
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}
    arguments = TrainingArguments(
        tmp_path / "run",
        max_steps=4,
        learning_rate=1e-2,
        logging_steps=1,
        bf16=True,
        gradient_checkpointing=True,
        use_cpu=device == "cpu",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS])
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0] - 0.3
    assert_same_tensors(codes_of(model), codes)
    assert (tmp_path / "run" / "checkpoint-4" / "adapter_model.safetensors").is_file()
