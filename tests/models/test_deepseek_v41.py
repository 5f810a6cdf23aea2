"""What fp8blk's own model of DeepSeek V4.1 computes."""

import copy

import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import DynamicCache

import fp8blk
from fp8blk._models.deepseek_v41 import compression, hashing, rounding
from fp8blk._models.deepseek_v41.config import TextConfig
from fp8blk._models.deepseek_v41.history import Step
from support.deepseek_v41 import FIRST_TEXT_TOKEN, publish_v41
from support.tiny_models import distance, fp8_layers

TOKENS = (torch.arange(3 * 24) ** 2 % 499 + FIRST_TEXT_TOKEN).view(3, 24)
pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return publish_v41(tmp_path_factory.mktemp("v41"), swiglu_limit=1.0)


@pytest.fixture(scope="module")
def exact(folder):
    """With no rounding of activations, which would let a token's last bits change its choice of experts."""
    return fp8blk.from_pretrained(folder, dtype="float32").dequantize()


def assert_same_logits(got, expected):
    """But for a state or two that lie on the edge between two FP8 values."""
    assert got.shape == expected.shape
    assert distance(got, expected) < 2e-3


def in_pieces(model, tokens, sizes, mask=None):
    cache, pieces = DynamicCache(), []
    for piece in tokens.split(sizes, 1):
        seen = None if mask is None else mask[:, : cache.get_seq_length() + piece.shape[1]]
        pieces.append(model(piece, seen, cache=cache).logits)
    return torch.cat(pieces, 1)


def test_the_logits_are_those_of_an_independent_implementation(exact):
    """They are from NVIDIA's NeMo Automodel 0.7.0, in float32, on this checkpoint."""
    expected = [
        [-0.6568, 0.8542, 0.6639, 0.1233],
        [-0.8076, 0.1285, 0.255, 1.1658],
        [1.1597, 0.0498, 0.3454, -0.1716],
    ]
    torch.testing.assert_close(exact(TOKENS).logits[:, 5::6, 7], torch.tensor(expected), atol=2e-3, rtol=0)


def test_each_quantized_layer_computes_what_its_values_do(folder, exact, device):
    model, errors = fp8blk.from_pretrained(folder, device=device), {}

    def compare(name):
        def hook(_, inputs, result):
            widened = (x.cpu().float() if x.is_floating_point() else x.cpu() for x in inputs)
            errors[name] = distance(result, exact.get_submodule(name)(*widened))

        return hook

    for name in (*fp8_layers(model), "layers.1.engram.embed"):
        model.get_submodule(name).register_forward_hook(compare(name))
    logits = model(TOKENS.to(device)).logits
    assert errors.pop("layers.1.engram.embed") == 0
    assert len(errors) == 7 * 9 + 3 + 2
    assert max(errors.values()) < 0.07
    assert isinstance(model.layers[0].ffn.experts, fp8blk.nn.Experts)
    assert model.layers[0].ffn.experts.activation == "silu"  # and not a function, which `moe` cannot run
    assert distance(logits, exact(TOKENS).logits) < 0.3


@pytest.mark.parametrize("sizes", [1, [7, 1, 1, 3, 12]])
def test_a_cache_changes_nothing(exact, device, sizes):
    model, tokens = copy.deepcopy(exact).to(device), TOKENS.to(device)
    assert_same_logits(in_pieces(model, tokens, sizes), exact(TOKENS, use_cache=False).logits)


@pytest.mark.parametrize("sizes", [24, [3, 8, 1, 1, 11]])
def test_padding_changes_nothing_wherever_it_is(exact, sizes):
    mask = torch.ones_like(TOKENS)
    mask[0, :7] = mask[1, -5:] = mask[2, 4:7] = mask[2, 11] = 0
    logits = in_pieces(exact, TOKENS, sizes, mask)
    assert logits.isfinite().all()
    for got, tokens, is_real in zip(logits, TOKENS, mask.bool(), strict=True):
        assert_same_logits(got[is_real], exact(tokens[None, is_real]).logits[0])


def test_a_long_prompt_goes_through_in_pieces(exact, monkeypatch):
    expected = exact(TOKENS).logits
    monkeypatch.setattr(compression, "_VALUES_PER_PIECE", 9000)
    assert_same_logits(exact(TOKENS).logits, expected)


@pytest.mark.parametrize("search", [{}, {"num_beams": 2}])
def test_a_padded_batch_generates_what_each_prompt_does_without_a_cache(exact, search):
    mask = (torch.arange(24) >= torch.tensor([[0], [9]])).long()
    got = exact.generate(TOKENS[:2], attention_mask=mask, max_new_tokens=5, **search)
    for row, start in enumerate((0, 9)):
        alone = exact.generate(TOKENS[row, None, start:], max_new_tokens=5, use_cache=False, **search)
        assert torch.equal(got[row, start:], alone[0])


def test_guessed_tokens_are_taken_back_out_of_the_cache(exact):
    prompt = torch.arange(FIRST_TEXT_TOKEN, 512)[None]  # every token, so that there is always a guess
    guessing = exact.generate(prompt, max_new_tokens=6, prompt_lookup_num_tokens=3)
    assert torch.equal(guessing, exact.generate(prompt, max_new_tokens=6))
    with pytest.raises(ValueError, match="cannot crop"):
        exact(TOKENS)[1].crop(-1)


def test_gradients_pass_the_rounding_and_survive_checkpointing(folder):
    model, gradients = fp8blk.from_pretrained(folder).train(), []
    with torch.enable_grad():
        for _ in range(2):
            model.zero_grad()
            model(TOKENS[:1], labels=TOKENS[:1]).loss.backward()
            gradients.append(model.layers[2].attn.compressor.wgate.weight.grad)
            model.gradient_checkpointing_enable()
    assert gradients[0].any()
    assert torch.equal(*gradients)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"pixel_values": torch.zeros(1, 3, 14, 14)}, "text alone"),
        ({"inputs_embeds": torch.zeros(3, 24, 64)}, "not inputs_embeds"),
        ({"position_ids": torch.arange(24)[None] % 10}, "instead of packing"),
        ({"attention_mask": torch.ones(3, 1, 24, 24)}, "no other kind"),
        ({"attention_mask": torch.ones(3, 20)}, "that covers input_ids"),
    ],
)
def test_inputs_that_it_would_get_wrong_are_refused(exact, keywords, message):
    with pytest.raises(ValueError, match=message):
        exact(TOKENS, **keywords)


def test_a_static_cache_is_refused(exact):
    with pytest.raises(ValueError, match="leave out cache_implementation"):
        exact.generate(TOKENS, max_new_tokens=2, cache_implementation="static")


def test_tokens_that_differ_in_case_accents_or_spaces_are_hashed_alike():
    tokens = ["the", "ĠThe", "THEĊ", "thÃ©", "Ġ", "ĊĊ", "Ã", "Ä", "ï¼¡", "a", "Ìģ"]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    assert hashing.compressed_ids(tokenizer) == [0, 0, 0, 0, 1, 1, 2, 3, 4, 4, 5]


def test_the_buckets_fill_the_published_tables():
    config = TextConfig(engram_layer_ids=[1, 14], engram_num_embeddings=[384006168, 384016682])
    assert hashing.bucket_sizes(config).sum((1, 2)).tolist() == config.engram_num_embeddings


def test_the_rows_are_those_of_an_independent_implementation(exact):
    """They are from NeMo Automodel too. The first token's n-grams are filled with padding."""
    rows = exact.folder.hasher(TOKENS, Step(None, None, 0, None))
    assert [rows[layer][1, token].tolist() for layer in (1, 3) for token in (0, 9)] == [
        [47, 127, 302, 367, 513, 612],
        [60, 174, 212, 330, 481, 637],
        [97, 132, 364, 509, 603, 801],
        [130, 155, 365, 444, 674, 830],
    ]


def test_states_are_rounded_to_the_nearest_value_and_ties_to_the_even_one():
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6] * 4)
    even = torch.tensor([0, 1, 1, 2, 2, 4, 4, 6] * 4)
    assert torch.equal(rounding.to_mxfp4(-8 * ties), -8 * even)
    assert torch.equal(rounding.to_nvfp4(1.25 * ties), 1.25 * even)
    assert rounding.to_mxfp8(torch.tensor([17.0, 19.0] * 16))[:2].tolist() == [16, 20]
    for rounded in (rounding.to_mxfp4, rounding.to_nvfp4, rounding.to_mxfp8):
        assert torch.equal(rounded(0 * ties), 0 * ties)
