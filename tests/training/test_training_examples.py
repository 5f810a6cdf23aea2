"""The two examples that train, at tiny sizes."""

import re

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import lora
import sample
import train
from support.tiny_models import make_model


def test_lora_lowers_the_loss_and_leaves_the_base_alone(tmp_path, capsys):
    words = sorted(set(sample.TEXT.read_text(encoding="utf-8").split()))
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    make_model("ragged", vocab_size=len(words), num_hidden_layers=1).save_pretrained(tmp_path)
    lora.main([str(tmp_path), "--steps", "6", "--tokens", "32", "--save", str(tmp_path / "adapters")])
    first, *_, adapted, base = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert adapted < first - 0.3
    assert base == pytest.approx(first, abs=2e-3)
    assert (tmp_path / "adapters" / "adapter_model.safetensors").exists()


@pytest.mark.parametrize("experts", [0, 4])
def test_both_runs_learn_alike(tmp_path, capsys, experts):
    sizes = f"--steps 12 --batch 2 --length 48 --width 128 --layers 1 --experts {experts}"
    train.main([*sizes.split(), "--plot", str(tmp_path / "losses.png")])
    runs = re.findall(r"loss (\S+) at first, .* and (\S+) on held-out", capsys.readouterr().out)
    (first, bf16), (_, fp8) = (map(float, run) for run in runs)
    assert bf16 < 0.85 * first and fp8 == pytest.approx(bf16, rel=0.01)
    assert (tmp_path / "losses.png").stat().st_size > 0
