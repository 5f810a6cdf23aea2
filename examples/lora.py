"""Fine-tunes a language model with LoRA on a frozen FP8 base. Needs peft."""

import argparse

import torch
from peft import LoraConfig, get_peft_model

import fp8blk
from sample import DEFAULT_MODEL, choose_device, load_model_and_tokens


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="a Hugging Face name, or a folder")
    parser.add_argument("--steps", type=int, default=20, help="default: %(default)s")
    parser.add_argument("--tokens", type=int, help="train on only so many, which is quicker on a CPU")
    parser.add_argument("--save", metavar="FOLDER", help="where to write the adapters")
    args = parser.parse_args(arguments)

    device = choose_device()
    base, tokens = load_model_and_tokens(args.model)
    tokens = tokens[:, : args.tokens].to(device)
    torch.manual_seed(0)
    config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(fp8blk.convert(base.to(device)), config)
    model.print_trainable_parameters()

    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    model.train()
    for step in range(args.steps):
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}", flush=True)

    if args.save:
        model.save_pretrained(args.save)
    with torch.no_grad():
        print(f"with the adapters: loss {model.eval()(tokens, labels=tokens).loss:.3f}")
        with model.disable_adapter():
            print(f"without them: loss {model(tokens, labels=tokens).loss:.3f}")


if __name__ == "__main__":
    main()
