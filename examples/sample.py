"""What the examples run, and where: a language model, a text written for them, and the best device."""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).with_name("sample.txt")


def model_argument(description: str | None, arguments: list[str] | None) -> str:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="a Hugging Face name, or a folder")
    return str(parser.parse_args(arguments).model)


def load_model_and_tokens(name_or_folder: str) -> tuple[nn.Module, Tensor]:
    try:
        model = AutoModelForCausalLM.from_pretrained(
            name_or_folder, dtype=torch.bfloat16, use_safetensors=True, trust_remote_code=False
        )
        tokenizer = AutoTokenizer.from_pretrained(name_or_folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot load {name_or_folder}: {error}") from error
    tokens = tokenizer(TEXT.read_text(encoding="utf-8"), return_tensors="pt").input_ids
    return model, tokens[:, : getattr(model.config, "max_position_embeddings", None)]


def choose_device() -> str:
    if torch.cuda.is_available():
        print(f"Device: {torch.cuda.get_device_name()}")
        return "cuda"
    print("Device: CPU (torch sees no GPU)")
    return "cpu"
