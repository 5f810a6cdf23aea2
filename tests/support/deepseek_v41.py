"""A tiny random checkpoint of DeepSeek V4.1, with the config, names and forms of the published one."""

import itertools
import json

import torch
from sympy import nextprime
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import fp8blk
from support.tiny_models import write_checkpoint

# Layers 0 and 1 have only the window. 2 compresses pairs, and 3 shares its entries and its choice. 4 has an
# entry for each token and names candidates, 5 chooses among those, and 6 shares that choice.
_TEXT = {
    "model_type": "deepseek_v41_text",
    "vocab_size": 512,
    "num_hidden_layers": 7,
    "num_key_value_heads": 1,
    "hidden_act": "silu",
    "swiglu_limit": 10.0,
    "rms_norm_eps": 1e-20,
    "attention_bias": False,
    "max_position_embeddings": 4096,
    "rope_theta": 10000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 16,
        "beta_fast": 32,
        "beta_slow": 1,
        "original_max_position_embeddings": 256,
    },
    "n_shared_experts": 1,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "compress_ratios": [0, 0, 2, 2, 1, 1, 1, 0],
    "compress_rope_theta": 160000,
    "kv_source_layer_ids": [2, 4],
    "index_source_layer_ids": [2, 4, 5],
    "candidate_source_layer_id": 4,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "engram_layer_ids": [1, 3],
    "engram_max_ngram_size": 4,
    "engram_vocab_size": 100,
    "engram_pad_token_id": 2,
    "num_nextn_predict_layers": 1,
    "dspark_block_size": 5,
    "dspark_noise_token_id": 4,
    "dspark_target_layer_ids": [6],
    "dspark_markov_rank": 32,
    "dspark_n_routed_experts": 2,
    "dspark_num_experts_per_tok": 1,
}
# The hosts' kernels take only the published sizes of heads, window and indexer.
SERVED = {
    "hidden_size": 1024,
    "moe_intermediate_size": 256,
    "n_routed_experts": 16,
    "num_experts_per_tok": 6,
    "num_attention_heads": 16,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 256,
    "o_lora_rank": 256,
    "o_groups": 2,
    "sliding_window": 128,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 512,
    "candidate_topk_blocks": 2048,
    "candidate_block_size": 8,
    "engram_n_heads": 8,
    "engram_head_dim": 256,
}
# Twenty tokens are past the window, the indexer's choice and the candidates.
SMALL = {
    "hidden_size": 64,
    "moe_intermediate_size": 32,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "num_attention_heads": 4,
    "head_dim": 64,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 32,
    "o_lora_rank": 32,
    "o_groups": 2,
    "sliding_window": 5,
    "index_n_heads": 32,
    "index_head_dim": 32,
    "index_topk": 4,
    "candidate_topk_blocks": 3,
    "candidate_block_size": 3,
    "engram_n_heads": 2,
    "engram_head_dim": 64,
}
_VISION = {
    "model_type": "deepseek_v41_vision",
    "num_hidden_layers": 1,
    "hidden_size": 128,
    "num_attention_heads": 2,
    "intermediate_size": 128,
    "patch_size": 14,
    "rope_theta": 10000,
    "downsample_ratio": 3,
    "max_image_tokens": 1024,
    "min_pixels": 295936,
    "max_wh_ratio": None,
}
_QUANTIZATION = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [32, 32],
    "scale_fmt": "ue8m0",
    "expert_dtype": "fp4",
}
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_SPECIAL = [
    f"<{_BAR}{name}{_BAR}>"
    for name in ("begin▁of▁sentence", "end▁of▁sentence", "▁pad▁", "deepseek_image", "noise")
]
IMAGE_TOKEN = 3
FIRST_TEXT_TOKEN = len(_SPECIAL)


def _write_tokenizer(folder, size):
    """Special tokens, bytes, and words in two spellings. Gives the number that differ once normalized."""
    tokens = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words = [f"ĠW{i // 2}" if i % 2 else f"w{i // 2}" for i in range(size - len(tokens))]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens + words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = dict(zip(("bos_token", "eos_token", "pad_token"), _SPECIAL, strict=False))
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return size - 26 - len("\t\r\n") - len(words) // 2


def _table_rows(text):
    """Each table has a prime number of rows for each length of n-gram and each head."""
    primes = itertools.accumulate(
        itertools.repeat(None), lambda prime, _: nextprime(prime), initial=text["engram_vocab_size"] - 1
    )
    next(primes)
    count = (text["engram_max_ngram_size"] - 1) * text["engram_n_heads"]
    return [int(sum(itertools.islice(primes, count))) for _ in text["engram_layer_ids"]]


class _Tensors(dict):
    """Makes each kind of tensor, at a size that keeps activations near 1."""

    def plain(self, name, *shape, mean=0.0, std=None, dtype=torch.bfloat16):
        self[name] = (mean + torch.randn(shape) * (std or shape[-1] ** -0.5)).to(dtype)

    def norm(self, name, size):
        self.plain(f"{name}.weight", size, mean=1.0, std=0.1)

    def fp8(self, name, rows, columns, block=(32, 32), std=None):
        values = torch.randn(rows, columns) * (std or columns**-0.5)
        values *= torch.exp2(torch.rand(columns // 32) * 2 - 1.5).repeat_interleave(32)  # so scales differ
        codes, scales = fp8blk.quantize_weight(values, block, scale_format="pow2")
        self.update({f"{name}.weight": codes, f"{name}.scale": scales.to(torch.float8_e8m0fnu)})

    def mxfp4(self, name, rows, columns):
        top = 126 - columns.bit_length() // 2
        exponents = torch.randint(top - 2, top + 1, (rows, columns // 32), dtype=torch.uint8)
        self[f"{name}.weight"] = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
        self[f"{name}.scale"] = exponents.view(torch.float8_e8m0fnu)


def _add_layer(tensors, name, text, experts, has_vision):
    width, heads, head, rank = (
        text[key] for key in ("hidden_size", "num_attention_heads", "head_dim", "q_lora_rank")
    )
    groups, inner, streams = text["o_groups"], text["moe_intermediate_size"], text["hc_mult"]
    for part in ("attn", "ffn"):
        tensors.norm(f"{name}.{part}_norm", width)
        mixes = (2 + streams) * streams
        tensors.plain(f"{name}.hc_{part}_fn", mixes, streams * width, dtype=torch.float32)
        tensors.plain(f"{name}.hc_{part}_base", mixes, std=0.5, dtype=torch.float32)
        tensors.plain(f"{name}.hc_{part}_scale", 3, mean=0.5, std=0.1, dtype=torch.float32)
    tensors.plain(f"{name}.attn.attn_sink", heads, std=1.0, dtype=torch.float32)
    tensors.norm(f"{name}.attn.q_norm", rank)
    tensors.norm(f"{name}.attn.kv_norm", head)
    tensors.fp8(f"{name}.attn.wq_a", rank, width)
    tensors.fp8(f"{name}.attn.wq_b", heads * head, rank)
    tensors.fp8(f"{name}.attn.wkv", head, width)
    tensors.fp8(f"{name}.attn.wo_a", groups * text["o_lora_rank"], heads * head // groups)
    tensors.fp8(f"{name}.attn.wo_b", width, groups * text["o_lora_rank"])
    tensors.plain(f"{name}.ffn.gate.weight", experts, width)
    for bias in ("bias", "bias_vl") if has_vision else ("bias",):
        tensors.plain(f"{name}.ffn.gate.{bias}", experts, std=0.1, dtype=torch.float32)
    for matrix, shape in {"w1": (inner, width), "w2": (width, inner), "w3": (inner, width)}.items():
        tensors.fp8(f"{name}.ffn.shared_experts.{matrix}", *shape)
        for expert in range(experts):
            tensors.mxfp4(f"{name}.ffn.experts.{expert}.{matrix}", *shape)


def _add_sources(tensors, text):
    width, head, heads, key = (
        text[key] for key in ("hidden_size", "head_dim", "index_n_heads", "index_head_dim")
    )
    for layer in text["kv_source_layer_ids"]:
        name = f"layers.{layer}.attn"
        for matrix in ("wkv", "wgate") if text["compress_ratios"][layer] > 1 else ("wkv",):
            tensors.plain(f"{name}.compressor.{matrix}.weight", head, width)
        tensors.norm(f"{name}.compressor.norm", head)
        tensors.plain(f"{name}.indexer.wk.weight", key, head)
        tensors.norm(f"{name}.indexer.k_norm", key)
    for layer in text["index_source_layer_ids"]:
        tensors.fp8(f"layers.{layer}.attn.indexer.wq_b", heads * key, text["q_lora_rank"])
        tensors.plain(f"layers.{layer}.attn.indexer.weights_proj.weight", heads, width)


def _add_engrams(tensors, text):
    width, streams, head = text["hidden_size"], text["hc_mult"], text["engram_head_dim"]
    looked_up = (text["engram_max_ngram_size"] - 1) * text["engram_n_heads"] * head
    for layer, rows in zip(text["engram_layer_ids"], text["engram_num_embeddings"], strict=True):
        tensors.fp8(f"layers.{layer}.engram.embed", rows, head, block=(1, 32), std=1.0)
        tensors.fp8(f"layers.{layer}.engram.wkv", (streams + 1) * width, looked_up)
        for side in "qk":
            tensors.plain(f"layers.{layer}.engram.{side}_weight", streams, width, mean=1.0, std=0.1)


def _add_draft(tensors, text, has_vision):
    width, rank = text["hidden_size"], text["dspark_markov_rank"]
    _add_layer(tensors, "mtp.0", text, text["dspark_n_routed_experts"], has_vision)
    tensors.fp8("mtp.0.main_proj", width, width * len(text["dspark_target_layer_ids"]))
    tensors.norm("mtp.0.main_norm", width)
    tensors.norm("mtp.0.norm", width)
    for part in ("embed", "head"):
        tensors.plain(f"mtp.0.markov_head.{part}.weight", text["vocab_size"], rank)
    tensors.plain("mtp.0.confidence_head.proj.weight", 1, width + rank)


def _add_vision(tensors, width):
    own, inner = _VISION["hidden_size"], _VISION["intermediate_size"]
    for name, shape in {
        "vision.patch_embed.proj": (own, 3 * _VISION["patch_size"] ** 2),
        "vision.blocks.0.attn.wqkv": (3 * own, own),
        "vision.blocks.0.attn.wo": (own, own),
        "aligner.w1": (width, own * _VISION["downsample_ratio"] ** 2),
        "aligner.w2": (width, width),
    }.items():
        tensors.plain(f"{name}.weight", *shape)
        tensors.plain(f"{name}.bias", shape[0])
    tensors.plain("vision.blocks.0.mlp.w1.weight", 2 * inner, own)
    tensors.plain("vision.blocks.0.mlp.w2.weight", own, inner)
    for name in ("vision.blocks.0.norm1", "vision.blocks.0.norm2", "vision.norm"):
        tensors.norm(name, own)
    for name in ("image_start", "image_end", "image_newline"):
        tensors.plain(name, width)


def publish_v41(folder, sizes=SMALL, *, vision=True, seed=0, **changes):
    """Writes it into `folder`, and gives that. `changes` are to the keys of `text_config`."""
    torch.manual_seed(seed)
    folder.mkdir(exist_ok=True)
    text = _TEXT | sizes | changes
    text["engram_compressed_vocab_size"] = _write_tokenizer(folder, text["vocab_size"])
    text["engram_num_embeddings"] = _table_rows(text)
    config = {
        "architectures": ["DeepseekV41ForCausalLM"],
        "model_type": "deepseek_v41",
        "dtype": "bfloat16",
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": 2,
        "image_token_id": IMAGE_TOKEN,
        "quantization_config": _QUANTIZATION,
        "text_config": text,
    }

    tensors = _Tensors()
    tensors.plain("embed.weight", text["vocab_size"], text["hidden_size"], std=1.0)
    tensors.plain("head.weight", text["vocab_size"], text["hidden_size"])
    tensors.norm("norm", text["hidden_size"])
    for layer in range(text["num_hidden_layers"]):
        _add_layer(tensors, f"layers.{layer}", text, text["n_routed_experts"], vision)
    _add_sources(tensors, text)
    _add_engrams(tensors, text)
    if text["num_nextn_predict_layers"]:
        _add_draft(tensors, text, vision)
    if vision:
        config["vision_config"] = _VISION
        _add_vision(tensors, text["hidden_size"])
    return write_checkpoint(folder, config, tensors)
