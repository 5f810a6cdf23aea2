"""`fp8blk compare`."""

import json

import pytest
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import fp8blk
from fp8blk._command import main
from support.tiny_models import make_model

IDS = torch.arange(60) * 7 % 96
CULPRIT = "model.layers.1.mlp.down_proj"


def run(*words):
    return main([str(word) for word in words])


def model_with_an_outlier():
    """A few inputs of the culprit are so large that the others underflow. Their own weights are zero."""
    model = make_model("llama", num_key_value_heads=2)
    mlp = model.model.layers[1].mlp
    gate, up, down = (layer.weight.data for layer in (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
    gate[1::128] = -gate[::128]  # so that one of the two passes the activation
    outliers = torch.arange(len(gate)) % 128 < 2
    gate[outliers] *= 2e3
    up[outliers] *= 2e3
    down[:, outliers] = 0
    return model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    model_with_an_outlier().save_pretrained(folder / "source")
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(96)}))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / "source")
    (folder / "text").write_text(" ".join(f"w{number}" for number in IDS.tolist()), encoding="utf-8-sig")
    (folder / "empty").write_text("\n")
    assert run("quantize", folder / "source", folder / "fp8") == 0
    return folder


@torch.no_grad()
def log_probabilities(model, device):
    return model.to(device)(IDS[None].to(device)).logits[0, :-1].float().log_softmax(-1).cpu()


def test_the_figures_are_right_and_the_advice_can_be_followed(device, folder, tmp_path, capsys):
    outputs = [
        "--json",
        tmp_path / "cost.json",
        "--plot",
        tmp_path / "cost.png",
        "--worst",
        1,
        "--device",
        device,
    ]
    assert run("compare", folder / "source", folder / "fp8", "--text", folder / "text", *outputs) == 0
    assert f"--skip {CULPRIT}\n" in capsys.readouterr().out
    assert (tmp_path / "cost.png").read_bytes().startswith(b"\x89PNG")
    result = json.loads((tmp_path / "cost.json").read_text())

    exact = log_probabilities(type(make_model("llama")).from_pretrained(folder / "source"), device)
    rounded = log_probabilities(fp8blk.from_pretrained(folder / "fp8"), device)
    skipped = log_probabilities(fp8blk.from_pretrained(folder / "source", skip=result["skip"]), device)
    expected = {
        "tokens": 59,
        "source_perplexity": F.nll_loss(exact, IDS[1:]).exp(),
        "fp8_perplexity": F.nll_loss(rounded, IDS[1:]).exp(),
        "kl_divergence": F.kl_div(rounded, exact, reduction="batchmean", log_target=True),
        "kl_divergence_with_skip": F.kl_div(skipped, exact, reduction="batchmean", log_target=True),
        "top1_agreement": (exact.argmax(1) == rounded.argmax(1)).float().mean(),
    }
    assert {key: result[key] for key in expected} == pytest.approx(
        {k: float(v) for k, v in expected.items()}, rel=1e-3
    )
    assert sum(result["layers"].values()) == pytest.approx(result["kl_divergence"], rel=0.3)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("fp8 source --text text", "give the unquantized model first"),
        ("source source --text text", "is not quantized"),
        ("source fp8 --text empty", "empty is empty"),
        ("source fp8 --text text --max-tokens 1", "expected two or more"),
        ("source fp8 --text text --json nowhere/cost.json", "cannot be written"),
        ("source fp8 --text text --json text", "would be overwritten"),
    ],
)
def test_bad_input_is_named(folder, monkeypatch, capsys, words, message):
    monkeypatch.chdir(folder)
    assert run("compare", *words.split()) == 1
    assert message in capsys.readouterr().err
