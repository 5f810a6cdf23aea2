"""Small checkpoints for the hosts' whole engines, and the check of what an engine makes of them."""

import torch

import fp8blk
from support.deepseek_v41 import FIRST_TEXT_TOKEN, IMAGE_TOKEN, SERVED, publish_v41
from support.families import make_family
from support.mxfp4_checkpoints import publish, publish_served_v4
from support.tiny_models import read_config, read_tensors, write_checkpoint

NEW_TOKENS = 8

_BLOCKS = {"block_size": (128, 128)}
# The hosts' kernels for latent attention have only these sizes.
_LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128}
_HEADS = {"num_attention_heads": 16, "num_key_value_heads": 16}
_WIDE = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16}  # enough for the chain
# Each has a family, its sizes, a recipe, and a word in the name of one of our kernels that must run.
MODELS = {
    "qwen3": ("qwen3", _WIDE, _BLOCKS, "chain"),
    "llama": ("llama", _WIDE, _BLOCKS, "chain"),
    "cut_blocks": ("smollm2", {}, _BLOCKS, "gemm"),
    "mxfp8": ("qwen3", {}, {"block_size": (1, 32), "scale_format": "ue8m0"}, "gemm"),
    "per_channel": ("qwen3_moe", {}, {"block_size": (1, -1)}, "moe"),
    "qwen3_moe": ("qwen3_moe", {}, _BLOCKS, "moe"),
    "prepared": ("qwen3_moe", {}, {"block_size": (32, 32), "scale_format": "ue8m0"}, "moe"),
    "deepseek_v3": ("deepseek_v3", _LATENT | _HEADS, _BLOCKS, "moe"),
    "gpt_oss": ("gpt_oss", {"hidden_size": 320}, None, "mxfp4"),  # as in the real one, not a multiple of 128
    "deepseek_v4": ("deepseek_v4", {}, None, "mxfp4"),
    "deepseek_v4_saved": ("deepseek_v4", {}, None, "mxfp4"),
    "deepseek_v41": ("deepseek_v41", SERVED | {"num_attention_heads": 64, "o_groups": 8}, None, "mxfp4"),
}
# These models' code reads some weights by itself, so their quantized linear layers are counted.
_LINEAR_LAYERS = {"deepseek_v4": 19, "deepseek_v41": 47}


def write_model(name, folder):
    """Gives the checkpoint's folder."""
    family, sizes, recipe, _ = MODELS[name]
    if family == "deepseek_v4":
        publish_served_v4(folder, **sizes)
    elif family == "deepseek_v41":
        publish_v41(folder / "published", sizes)
    elif recipe is None:
        publish(folder, family, **sizes)
    else:
        fp8blk.convert(make_family(family, **sizes), **recipe).save_pretrained(folder / "published")
    if family.startswith("deepseek_v4"):
        _settle_routing(folder / "published")
    if name.endswith("_saved"):
        fp8blk.from_pretrained(folder / "published").save_pretrained(folder / "saved")
        return folder / "saved"
    return folder / "published"


def _settle_routing(folder):
    """The biases alone choose the experts, so that rounding cannot change them."""
    tensors = read_tensors(folder)
    tensors["head.weight"][IMAGE_TOKEN] = 0  # never generated, as SGLang would route it by other biases
    for name, tensor in tensors.items():
        if name.endswith(".gate.bias"):
            tensors[name] = 4.0 * torch.randperm(len(tensor))
    write_checkpoint(folder, read_config(folder), tensors)


def write_two_prepared_models(folder):
    """The second has other codes and other scales."""
    family, sizes, recipe, _ = MODELS["prepared"]
    other = make_family(family, **sizes)
    for parameter in other.parameters():
        if parameter.dim() > 1:
            parameter.data = 1.5 * parameter.data.roll(1, -1)
    fp8blk.convert(other, **recipe).save_pretrained(folder / "other")
    return write_model("prepared", folder), folder / "other"


def batches_of_prompts(name):
    """On both sides of the sizes at which the kernels change, and past DeepSeek V4's sliding window."""
    shapes = [(1, 12), (3, 12), (20, 12), *[(1, 200)] * name.startswith("deepseek_v4")]
    return [torch.randint(FIRST_TEXT_TOKEN, 96, shape).tolist() for shape in shapes]


@torch.no_grad()
def assert_logprobs(folder, tokens, logprobs):
    """`logprobs` are an engine's, for each token of each sequence but its first."""
    model = fp8blk.from_pretrained(folder, device="cuda")
    tokens = torch.tensor(tokens, device=model.device)
    logits = model(tokens[:, :-1], use_cache=False).logits.float()
    expected = logits.log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]
    # Another model's would be off by more than the logits' spread.
    errors = (torch.tensor(logprobs, device=model.device) - expected).abs() / logits.std()
    prefilled, decoded = (float(part.mean()) for part in errors.tensor_split([1 - NEW_TOKENS], 1))
    print(f"batch {len(tokens)}: off by {prefilled:.3f} prefilled and {decoded:.3f} decoded")
    assert max(prefilled, decoded) < 0.15


def assert_our_kernels(name, kernels):
    """`kernels` are the names of those that an engine launched for one short prompt."""
    family, *_, word = MODELS[name]
    ours = [kernel for kernel in kernels if "fp8blk::" in kernel]
    assert any(word in kernel for kernel in ours), set(ours)
    if family in _LINEAR_LAYERS:
        assert sum("gemm_kernel" in kernel for kernel in ours) == NEW_TOKENS * _LINEAR_LAYERS[family]
