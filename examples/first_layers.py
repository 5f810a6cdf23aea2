"""Checks a model's first decoder layers on a GPU to which the whole model cannot be brought.

`save` writes the layers and their real input to one small file. `check`, which needs no network, runs that
file through the compiled ops and compares with the CPU ops and with bf16.
"""

import argparse
import copy
import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel

from fp8_linear import quantize_and_multiply, quantize_linears
from sample import DEFAULT_MODEL, choose_device, load_model_and_tokens

# Each device is within 2e-3 of the exact product of the same codes.
PRODUCT_TOLERANCE = 4e-3
# Small differences flip codes in later layers, so whole layers are judged against the CPU ops' own error.
LAYERS_TOLERANCE = 1.5


def save(path: Path, name_or_folder: str, layer_count: int, token_count: int) -> None:
    model, tokens = load_model_and_tokens(name_or_folder)
    layers = model.base_model.layers[:layer_count]
    tensors = layers.state_dict() | {"input": model.get_input_embeddings()(tokens[:, :token_count])}
    config = model.config.to_diff_dict() | {"num_hidden_layers": len(layers)}
    if "layer_types" in config:
        config["layer_types"] = config["layer_types"][: len(layers)]
    save_file(tensors, path, metadata={"config": json.dumps(config)})
    print(f"Saved {len(layers)} layers and their input to {path} ({path.stat().st_size / 1e6:.1f} MB)")


def load(path: Path) -> tuple[nn.Module, Tensor]:
    with safe_open(path, "pt") as file:
        config = json.loads(file.metadata()["config"])
    # The file starts after the embeddings and ends before the last norm.
    no_vocabulary = {"vocab_size": 1, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    model = AutoModel.from_config(
        AutoConfig.for_model(**config | no_vocabulary), dtype=torch.bfloat16, trust_remote_code=False
    )
    model.norm = nn.Identity()
    tensors = load_file(path)
    x = tensors.pop("input")
    model.layers.load_state_dict(tensors)
    return model.eval(), x


def run(model: nn.Module, x: Tensor) -> Tensor:
    return model(inputs_embeds=x, use_cache=False).last_hidden_state


def error(result: Tensor, expected: Tensor) -> float:
    """Each token's relative error, averaged: one token with huge activations must not hide the others."""
    result, expected = result.cpu().double(), expected.cpu().double()
    return ((result - expected).norm(dim=-1) / expected.norm(dim=-1)).mean().item()


def check(path: Path) -> None:
    device = choose_device()
    model, x = load(path)

    eager = copy.deepcopy(model)
    names = quantize_linears(eager, quantize_and_multiply)
    calls: dict[nn.Module, tuple[Tensor, Tensor]] = {}
    for name in names:
        eager.get_submodule(name).register_forward_hook(
            lambda module, inputs, output: calls.update({module: (inputs[0], output)})
        )
    cpu_output = run(eager, x)

    model, x = model.to(device), x.to(device)
    bf16_output = run(model, x)
    quantize_linears(model)
    compiled_output = run(model, x)

    failures = []
    print(f"Compiled ops on {device} against the CPU ops, on the same {x.shape[1]} tokens' activations:")
    for name in names:
        linear = model.get_submodule(name)
        activations, expected = calls[eager.get_submodule(name)]
        product_error = error(linear(activations.to(device)), expected)
        print(f"  {name:32}{tuple(linear.w.shape)!s:14}{product_error:.2e}")
        if not product_error <= PRODUCT_TOLERANCE:
            failures.append(name)

    cpu_error, compiled_error = error(cpu_output, bf16_output), error(compiled_output, bf16_output)
    print("Output of the last layer:")
    print(f"  {'CPU ops against bf16':46}{cpu_error:.2e}")
    print(f"  {'compiled ops against bf16':46}{compiled_error:.2e}")
    print(f"  {'compiled ops against CPU ops':46}{error(compiled_output, cpu_output):.2e}")
    if not compiled_error <= LAYERS_TOLERANCE * cpu_error:
        failures.append("the last layer's output")
    if failures:
        raise SystemExit(f"Too far from the CPU ops: {', '.join(failures)}")


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    saving = commands.add_parser("save")
    saving.add_argument("file", type=Path)
    saving.add_argument("--model", default=DEFAULT_MODEL, help="a Llama-like model's name, or its folder")
    saving.add_argument("--layers", type=int, default=2)
    saving.add_argument("--tokens", type=int, default=333)
    commands.add_parser("check").add_argument("file", type=Path)
    options = parser.parse_args(arguments)

    if options.command == "save":
        if min(options.layers, options.tokens) < 1:
            parser.error("--layers and --tokens must be at least 1")
        save(options.file, options.model, options.layers, options.tokens)
    elif options.file.is_file():
        check(options.file)
    else:
        parser.error(f"{options.file} is not a file; write it with the save command")


if __name__ == "__main__":
    main()
