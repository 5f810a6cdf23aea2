"""Runs a language model's linear layers in FP8, through compiled ops, and compares perplexity with bf16's."""

import torch
from torch import Tensor, nn

from fp8_linear import quantize_linears
from sample import choose_device, load_model_and_tokens, model_argument

TOLERANCE = 0.03


def perplexity(model: nn.Module, tokens: Tensor) -> float:
    logits = model(tokens, use_cache=False).logits
    return nn.functional.cross_entropy(logits[0, :-1].float(), tokens[0, 1:]).exp().item()


def megabytes(*modules: nn.Module) -> float:
    return (
        sum(tensor.nbytes for module in modules for tensor in (*module.parameters(), *module.buffers())) / 1e6
    )


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    name_or_folder = model_argument(__doc__, arguments)
    device = choose_device()
    model, tokens = load_model_and_tokens(name_or_folder)
    model, tokens = model.to(device), tokens.to(device)
    # As in published FP8 checkpoints, the embeddings and the output head stay in bf16.
    body = model.base_model

    bf16_linears = megabytes(*(module for module in body.modules() if isinstance(module, nn.Linear)))
    bf16_whole = megabytes(model)
    bf16_perplexity = perplexity(model, tokens)

    names = quantize_linears(body)
    fp8_linears = megabytes(*map(body.get_submodule, names))
    fp8_perplexity = perplexity(model, tokens)

    print(f"{name_or_folder}: {len(names)} linear layers quantized, {tokens.numel()} tokens")
    print(f"{'':20}{'bf16':>10}{'FP8':>10}{'change':>10}")
    for label, before, after in (
        ("linear layers, MB", bf16_linears, fp8_linears),
        ("whole model, MB", bf16_whole, megabytes(model)),
        ("perplexity", bf16_perplexity, fp8_perplexity),
    ):
        print(f"{label:20}{before:10.2f}{after:10.2f}{after / before - 1:+10.2%}")

    if not abs(fp8_perplexity / bf16_perplexity - 1) <= TOLERANCE:  # NaN fails too
        raise SystemExit(f"FP8 perplexity is not within {TOLERANCE:.0%} of bf16's")


if __name__ == "__main__":
    main()
