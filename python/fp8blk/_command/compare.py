import argparse
import dataclasses
import json
import shlex
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._models.comparison import Comparison, compare
from .._models.convert import require_extra
from ..nn._layer import QuantizedLayer
from . import arguments

SUMMARY = "measure what quantizing has cost a language model on a text"
DESCRIPTION = """\
Run an unquantized checkpoint and its FP8 version on a text. Prints both perplexities,
the KL divergence, how often they predict the same token, and the layers that hurt
most, as --skip patterns for `fp8blk quantize`. Both models must fit in memory.

examples:
  fp8blk compare HuggingFaceTB/SmolLM2-135M-Instruct smollm2-fp8 --text sample.txt
  fp8blk compare ./model ./model-fp8 --text notes.txt --json cost.json --plot cost.png"""

_LAYERS_PLOTTED = 20

_count = arguments.sizes("a positive number", 1)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def count(text: str) -> int:
        return _count(text)[0]

    parser.add_argument(
        "source", metavar="SOURCE", help="the unquantized model: a folder, or a name on the Hub"
    )
    parser.add_argument("destination", metavar="DEST", help="the same model in FP8")
    parser.add_argument("--text", required=True, metavar="FILE", help="a text file, or - for standard input")
    for flag, default, meaning in (
        ("--max-tokens", 4096, "how much of the text to use"),
        ("--context", 512, "the tokens that run at a time"),
        ("--worst", 5, "how many layers to name"),
    ):
        parser.add_argument(
            flag, type=count, default=default, metavar="N", help=f"{meaning} (default: {default})"
        )
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")
    parser.add_argument("--revision", help="a branch, tag or commit of SOURCE on the Hub")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures, and every layer's")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw the worst layers; needs fp8blk[plots]"
    )


def _read_text(name: str) -> str:
    content = sys.stdin.buffer.read() if name == "-" else Path(name).expanduser().read_bytes()
    try:
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 text: {error}") from None
    if not text.strip():
        raise ValueError(f"{name} is empty, expected a text")
    return text.replace("\r\n", "\n")


def _check_outputs(options: argparse.Namespace) -> None:
    for path in filter(None, (options.json, options.plot)):
        if path.is_dir() or not path.parent.is_dir():
            raise FileNotFoundError(f"{path} cannot be written, expected a file in a folder that exists")
        if path.resolve() == Path(options.text).resolve():
            raise ValueError(f"{path} is the text, and would be overwritten")
    if options.plot:
        require_extra("--plot", "matplotlib", "plots")
        from matplotlib.backend_bases import FigureCanvasBase

        if options.plot.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
            raise ValueError(f"--plot is {options.plot}, expected a name such as cost.png or cost.svg")


def _load(options: argparse.Namespace, folder: Path, device: str) -> tuple[Any, Any]:
    from .. import from_pretrained
    from .._models.checkpoints.architecture import model_keywords
    from .._models.checkpoints.files import Tensors, find_folder

    destination = find_folder(options.destination)
    for name, own, is_fp8 in (("SOURCE", folder, False), ("DEST", destination, True)):
        tensors = Tensors(own)
        if any(map(tensors.is_codes, tensors.paths)) != is_fp8:
            raise ValueError(
                f"{name}, {own}, is {'not ' * is_fp8}quantized; "
                "give the unquantized model first, and the FP8 one second"
            )
    quantized = from_pretrained(destination, device=device)
    if quantized.config.is_encoder_decoder or not quantized.can_generate():
        raise ValueError(f"{type(quantized).__name__} is not a causal language model")
    source, report = type(quantized).from_pretrained(
        folder,
        dtype=quantized.config.dtype,
        use_safetensors=True,
        output_loading_info=True,
        **model_keywords(quantized, folder),
    )
    shapes = [
        {name: getattr(module, "num_embeddings", None) for name, module in model.named_modules()}
        for model in (source, quantized)
    ]
    sizes = [model.config.get_text_config().to_dict().get("hidden_size") for model in (source, quantized)]
    layers = {name for name, module in quantized.named_modules() if isinstance(module, QuantizedLayer)}
    if (
        report["missing_keys"]
        or sizes[0] != sizes[1]
        or not shapes[1].items() <= shapes[0].items()
        or not layers
    ):
        raise ValueError(f"{options.destination} is not a quantized {options.source}: their layers differ")
    return source.to(device), quantized


def _token_ids(options: argparse.Namespace, folder: Path, text: str) -> Tensor:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each kind of tokenizer fails in its own way
        raise ValueError(
            f"{folder} has no tokenizer that can be read: {' '.join(str(error).split())}"
        ) from error
    ids = tokenizer(text, verbose=False)["input_ids"][: options.max_tokens]
    if min(len(ids), options.context) < 2:
        raise ValueError(
            f"the tokenizer in {folder} makes {len(ids)} tokens of the text, in runs of {options.context}; "
            "expected two or more of each"
        )
    return torch.tensor(ids)


def _draw(result: Comparison, path: Path) -> None:
    from matplotlib.figure import Figure

    names = list(result.layers)[:_LAYERS_PLOTTED]
    figure = Figure(figsize=(9, 1.6 + 0.25 * len(names)), layout="constrained")
    figure.suptitle(
        f"Perplexity {result.source_perplexity:.2f} → {result.fp8_perplexity:.2f}, KL divergence "
        f"{result.kl_divergence:.2g}, top-1 agreement {result.top1_agreement:.1%}"
    )
    axes = figure.add_subplot()
    colours = ["tab:red" if name in result.skip else "tab:gray" for name in names]
    axes.barh(names, [result.layers[name] for name in names], color=colours)
    axes.invert_yaxis()
    axes.set_xlabel("estimated KL divergence from the layer alone, in nats a token")
    figure.savefig(path, dpi=110)


def _print(result: Comparison) -> None:
    change = result.fp8_perplexity / result.source_perplexity - 1
    print(f"On {result.tokens:,} predicted tokens:")
    print(f"  perplexity       {result.source_perplexity:.2f} -> {result.fp8_perplexity:.2f} ({change:+.2%})")
    print(f"  KL divergence    {result.kl_divergence:.3g} nats a token")
    print(f"  top-1 agreement  {result.top1_agreement:.1%}")
    if result.skip:
        print("The layers that hurt most, with their estimated share of the divergence:")
        for name in result.skip:
            print(f"  {result.layers[name] / sum(result.layers.values()):6.1%}  {name}")
        print(f"Leaving them gives a KL divergence of {result.kl_divergence_with_skip:.3g}:")
        print(f"  --skip {shlex.join(result.skip)}")


def run(options: argparse.Namespace) -> int:
    require_extra("it")
    from .._models.checkpoints.files import find_folder

    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is cuda, but PyTorch sees no CUDA GPU")
    _check_outputs(options)
    text = _read_text(options.text)
    folder = find_folder(options.source, revision=options.revision)
    ids = _token_ids(options, folder, text)
    source, quantized = _load(options, folder, device)
    longest = getattr(source.config.get_text_config(), "max_position_embeddings", None) or options.context
    windows = [window for window in ids.to(device).split(min(options.context, longest)) if len(window) > 1]
    result = compare(source, quantized, windows, options.worst)
    if options.json:
        options.json.write_text(json.dumps(dataclasses.asdict(result), indent=2) + "\n", encoding="utf-8")
    if options.plot:
        _draw(result, options.plot)
    _print(result)
    return 0
