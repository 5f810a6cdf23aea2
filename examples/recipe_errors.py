"""Measures each FP8 recipe's error on a language model's linear layers, and prints a Markdown table."""

from collections import defaultdict
from statistics import mean

import torch
from torch import Tensor, nn

import fp8blk
from sample import choose_device, load_model_and_tokens, model_argument

RECIPES = [
    ((128, 128), "fp32"),
    ((128, 128), "ue8m0"),
    ((1, 128), "fp32"),
    ((1, 32), "ue8m0"),
    ((32, 32), "fp32"),
    ((64, 128), "fp32"),
    ((128, 64), "fp32"),
    ((1, -1), "fp32"),
    ((-1, -1), "fp32"),
]


def linear_inputs(model: nn.Module, tokens: Tensor) -> dict[nn.Linear, Tensor]:
    inputs: dict[nn.Linear, Tensor] = {}
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_pre_hook(lambda layer, args: inputs.update({layer: args[0]}))
    model(tokens, use_cache=False)
    if not inputs:
        raise SystemExit(f"{type(model).__name__} has no nn.Linear layers to quantize")
    return inputs


def layer_errors(w: Tensor, x: Tensor) -> dict[str, tuple[float, float]]:
    """For each row of the table, the relative error of the weight and the mean of each token's output's."""
    expected = x @ w.T

    def errors(
        q: Tensor, scales: Tensor, block_size: tuple[int, int], scale_format: str
    ) -> tuple[float, float]:
        values = fp8blk.dequantize_weight(q, scales, block_size, dtype=torch.float32)
        out = fp8blk.linear(x, q, scales, block_size=block_size, scale_format=scale_format)
        per_token = (out - expected).norm(dim=-1) / expected.norm(dim=-1)
        return ((values - w).norm() / w.norm()).item(), per_token.mean().item()

    rows = {}
    for block_size, scale_format in RECIPES:
        quantized = fp8blk.quantize_weight(w, block_size, scale_format=scale_format)
        rows[f"`{block_size}`, {scale_format}"] = errors(*quantized, block_size, scale_format)
    blocks = fp8blk.quantize_weight(w)
    for to, scale_format in [((128, 128), "ue8m0"), ((-1, -1), "fp32")]:
        requantized = fp8blk.requantize_weight(*blocks, (128, 128), to=to, scale_format=scale_format)
        rows[f"`(128, 128)`, fp32, requantized to `{to}`, {scale_format}"] = errors(
            *requantized, to, scale_format
        )
    return rows


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    name_or_folder = model_argument(__doc__, arguments)
    device = choose_device()
    model, tokens = load_model_and_tokens(name_or_folder)
    tokens = tokens[:, :64].to(device)
    inputs = linear_inputs(model.base_model.to(device), tokens)
    table = defaultdict(list)
    for layer, x in inputs.items():
        for recipe, errors in layer_errors(layer.weight.float(), x.float()).items():
            table[recipe].append(errors)

    print(f"{name_or_folder}: {len(inputs)} linear layers, {tokens.numel()} tokens")
    print("| `block_size`, scales | weights, mean | weights, worst layer | outputs, mean |")
    print("| --- | --- | --- | --- |")
    for recipe, layers in table.items():
        weights, outputs = zip(*layers, strict=True)
        print(f"| {recipe} | {mean(weights):.2%} | {max(weights):.2%} | {mean(outputs):.2%} |")


if __name__ == "__main__":
    main()
