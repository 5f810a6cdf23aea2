"""Checkpoints from the programs that publishers quantize with. `make test-hosts` installs those."""

import copy
import functools

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, TorchAoConfig

import fp8blk
from support.families import make_family
from support.oracle import assert_same_bits
from support.tiny_models import TOKENS, distance, fp8_layers, logits, read_tensors

ROUTERS = r"re:.*\.(gate|router)$"


load = AutoModelForCausalLM.from_pretrained


def llm_compressor(source, folder, *, cache=False, **schemes):
    """`schemes` are the names of presets, each with its targets."""
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    cache_scheme = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False} if cache else None
    recipe = QuantizationModifier(scheme=schemes, ignore=["lm_head", ROUTERS], kv_cache_scheme=cache_scheme)
    samples = torch.utils.data.DataLoader([{"input_ids": row} for row in TOKENS])
    oneshot(model=str(source), recipe=recipe, dataset=samples, pipeline="basic", output_dir=str(folder))


def llm_compressor_without_a_model(source, folder, scheme):
    from llmcompressor import model_free_ptq

    ignore = ["lm_head", "model.embed_tokens", ROUTERS]
    model_free_ptq(source, folder, scheme, ignore=ignore, max_workers=1, device="cpu")


def modelopt(source, folder, name, cache=False):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    config = copy.deepcopy(getattr(mtq, name))
    if cache:
        config["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    export_hf_checkpoint(mtq.quantize(load(source), config, lambda model: model(TOKENS)), export_dir=folder)


def quark(source, folder, custom_mode="quark", **settings):
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors
    from quark.torch.utils.llm import preprocess_for_quantization

    model = load(source)
    preprocess_for_quantization(model)
    quantizer = ModelQuantizer(LLMTemplate.get(model.config.model_type).get_config(**settings))
    model = quantizer.freeze(quantizer.quantize_model(model, torch.utils.data.DataLoader(TOKENS)))
    export_safetensors(model, folder, custom_mode)


def torchao(source, folder):
    """It writes its other FP8 recipes only on a GPU."""
    from torchao.quantization import Float8WeightOnlyConfig

    load(source, quantization_config=TorchAoConfig(Float8WeightOnlyConfig())).save_pretrained(folder)


def auto_round(source, folder, scheme, form):
    from auto_round import AutoRound

    tuner = AutoRound(str(source), scheme=scheme, iters=0, disable_opt_rtn=True, device_map="cpu")
    tuner.quantize_and_save(str(rounded := folder.with_name("rounded")), format=form)
    next(rounded.rglob("config.json")).parent.rename(folder)


def case(write, *arguments, families=("llama", "qwen3_moe"), **keywords):
    name = "-".join(map(str, (write.__name__, *arguments, *keywords)))

    def own(source, folder):
        write(source, folder, *arguments, **keywords)

    return [pytest.param(own, family, id=f"{name}-{family}") for family in families]


dense = functools.partial(case, families=["llama"])
LINEAR = ["Linear"]
CASES = [
    *case(llm_compressor, FP8=LINEAR, cache=True),
    *case(llm_compressor, FP8_DYNAMIC=LINEAR, families=["llama", "qwen3_moe", "llama4_text", "gpt_oss"]),
    *case(
        llm_compressor,
        FP8_BLOCK=LINEAR,
        families=["llama", "mixtral", "deepseek_v3", "gemma4_text", "granitemoe"],
    ),
    *case(llm_compressor, MXFP8=LINEAR),
    *case(llm_compressor, FP8_BLOCK=[r"re:.*\.mlp\..*_proj$"], FP8_DYNAMIC=[r"re:.*self_attn\..*_proj$"]),
    *case(llm_compressor_without_a_model, "FP8_BLOCK"),
    *case(
        modelopt,
        "FP8_DEFAULT_CFG",
        cache=True,
        families=["llama", "qwen3_moe", "llama4_text", "gpt_oss", "mixtral"],
    ),
    *case(modelopt, "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    *case(modelopt, "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    *case(modelopt, "MXFP8_DEFAULT_CFG"),
    *case(quark, scheme="fp8", kv_cache_scheme="fp8", attention_scheme="fp8"),
    *case(quark, scheme="ptpc_fp8", families=["llama", "qwen3_moe", "gpt_oss"]),
    *dense(quark, scheme="fp8", layer_config={"*self_attn*": "ptpc_fp8"}),
    *dense(quark, "fp8", scheme="fp8", kv_cache_scheme="fp8"),
    *dense(torchao),
    *dense(auto_round, "FP8_BLOCK", "fp8"),
    *dense(auto_round, "FP8_BLOCK", "auto_round"),
    *case(auto_round, "MXFP8", "auto_round"),
    *dense(auto_round, "MXFP8", "llm_compressor"),
    *dense(auto_round, "FPW8A16", "auto_round"),
]


def fp8_values(tensors):
    return sum(tensor.numel() for tensor in tensors if tensor.dtype == torch.float8_e4m3fn)


@pytest.mark.parametrize(("write", "family"), CASES)
def test_it_is_read_rightly_stays_fp8_and_is_saved_again(tmp_path, write, family):
    original = make_family(family)
    for index, (name, weight) in enumerate(original.named_parameters()):
        if "_proj" in name and weight.dim() > 1:  # so that a scale from another weight or block shows
            rows, columns = (torch.logspace(-0.3, 0.1, size) for size in weight.shape[-2:])
            weight.data *= torch.outer(rows, columns) * (1 + index % 3 / 4)
    original.save_pretrained(tmp_path / "bf16")
    words = models.WordLevel({str(token): token for token in range(original.config.vocab_size)}, "0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(tmp_path / "bf16")
    write(tmp_path / "bf16", tmp_path / "fp8")

    model = fp8blk.from_pretrained(tmp_path / "fp8")
    assert fp8_values(model.parameters()) == fp8_values(read_tensors(tmp_path / "fp8").values()) > 0
    assert distance(logits(model), logits(original)) < 0.15
    model.save_pretrained(tmp_path / "again")
    again = fp8blk.from_pretrained(tmp_path / "again")
    assert fp8_layers(again).keys() == fp8_layers(model).keys()
    assert_same_bits(logits(again), logits(model))
    values = model.dequantize().state_dict()
    for name, weight in original.state_dict().items():
        assert not weight.any() or distance(values[name], weight) < 0.04, name
