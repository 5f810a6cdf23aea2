"""The examples, on a tiny random model with ragged sizes, so that nothing is downloaded."""

import re

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch._dynamo.testing import CompileCounter
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import demo
import first_layers
import fp8_linear
import fp8blk
import recipe_errors
import sample


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    words = sorted(set(sample.TEXT.read_text(encoding="utf-8").split()))
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(words),
        hidden_size=192,
        intermediate_size=320,
        num_hidden_layers=3,
        num_attention_heads=3,
        num_key_value_heads=1,
        max_position_embeddings=101,
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def layers_file(folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("layers") / "layers.safetensors"
    first_layers.main(["save", str(path), "--model", folder, "--tokens", "37"])
    return path


def test_demo_reports_device_sizes_and_perplexity(folder, capsys):
    demo.main([folder])
    output = capsys.readouterr().out
    assert f"Device: {torch.cuda.get_device_name() if torch.cuda.is_available() else 'CPU'}" in output
    assert "21 linear layers quantized, 101 tokens" in output
    # 3 layers of 192 * (2 * 192 + 2 * 64 + 3 * 320) weights: two bytes each, then one.
    assert re.search(r"linear layers, MB +1\.70 +0\.85 ", output)
    bf16, fp8 = map(float, re.search(r"perplexity +(\S+) +(\S+)", output).groups())
    assert fp8 == pytest.approx(bf16, rel=0.03)


def test_recipe_errors_are_those_of_e4m3(folder, capsys, monkeypatch):
    monkeypatch.setattr(recipe_errors, "RECIPES", [((128, 128), "fp32"), ((1, 32), "ue8m0")])
    recipe_errors.main([folder])
    means = [
        float(mean) for mean in re.findall(r"^\| `\(.*? \| (\S+)%", capsys.readouterr().out, re.MULTILINE)
    ]
    assert means[:3] == pytest.approx([2.65, 2.65, 3.74], abs=0.1)
    assert 2.65 < means[3] < 3.84  # a block whose scale is the tensor's is not rounded again


def test_demo_fails_when_the_fp8_model_is_broken(folder, monkeypatch):
    quantize_weight = fp8blk.quantize_weight
    monkeypatch.setattr(fp8blk, "quantize_weight", lambda w: quantize_weight(w * torch.nan))
    with pytest.raises(SystemExit, match="not within 3%"):
        demo.main([folder])


def test_demo_names_a_folder_that_has_no_model(tmp_path):
    with pytest.raises(SystemExit, match=re.escape(f"Cannot load {tmp_path}")):
        demo.main([str(tmp_path)])


def test_linear_layers_are_one_graph_and_keep_their_bias():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(576, 192, dtype=torch.bfloat16)).requires_grad_(False)
    model[0].bias.fill_(2)
    x = torch.randn(2, 5, 576, dtype=torch.bfloat16)
    expected = model(x)
    counter = CompileCounter()
    product = torch.compile(fp8_linear.quantize_and_multiply, backend=counter, fullgraph=True)
    assert fp8_linear.quantize_linears(model, product) == ["0"]
    assert first_layers.error(model(x), expected) < 0.02
    assert counter.frame_count == 1


@torch.no_grad()
def test_saved_layers_give_the_whole_models_hidden_state(folder, layers_file):
    model, tokens = sample.load_model_and_tokens(folder)
    expected = model(tokens[:, :37], output_hidden_states=True).hidden_states[2]
    assert torch.equal(first_layers.run(*first_layers.load(layers_file)), expected)


def test_first_layers_agree_with_the_cpu_ops(layers_file, capsys):
    first_layers.main(["check", str(layers_file)])
    output = capsys.readouterr().out
    assert output.count("_proj") == 14
    assert 0 < float(re.search(r"compiled ops against bf16 +(\S+)", output)[1]) < 0.1


def test_first_layers_fail_when_the_two_sides_differ(layers_file, monkeypatch):
    product = first_layers.quantize_and_multiply
    monkeypatch.setattr(first_layers, "quantize_and_multiply", lambda *operands: product(*operands) * 1.02)
    with pytest.raises(SystemExit, match="Too far from the CPU ops: layers.0.self_attn.q_proj"):
        first_layers.main(["check", str(layers_file)])
