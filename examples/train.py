"""Trains a small language model twice, in bf16 and in FP8, and plots both losses. Needs matplotlib.

Both runs start from the same fp32 master weights and see the same batches. The text is the language
reference that comes with Python, and a token is a byte.
"""

import argparse
import copy
import math
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

import fp8blk
from sample import choose_device


def make_model(width: int, layers: int, experts: int) -> nn.Module:
    mixture = {"num_experts": experts, "num_experts_per_tok": 2, "moe_intermediate_size": width}
    config = AutoConfig.for_model(
        "qwen3_moe" if experts else "qwen3",
        vocab_size=256,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 64,
        head_dim=64,
        use_cache=False,
        **(mixture if experts else {}),
    )
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def loss_of(model: nn.Module, batch: Tensor) -> Tensor:
    with torch.autocast(batch.device.type, torch.bfloat16):
        return model(batch, labels=batch).loss


def train(model: nn.Module, batches: Tensor) -> list[float]:
    steps, losses = len(batches), []
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=1e-3, betas=(0.9, 0.95), weight_decay=0.1, fused=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / steps, 1) * (1 + math.cos(math.pi * step / steps)) / 2
    )
    for batch in batches:
        loss = loss_of(model, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def plot(curves: dict[str, list[float]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="training loss")
    for name, losses in curves.items():
        axes.plot(losses, label=name, linewidth=1)
    axes.legend()
    figure.savefig(path)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=300, help="for each run")
    parser.add_argument("--batch", type=int, default=32, help="sequences in a step")
    parser.add_argument("--length", type=int, default=256, help="tokens in a sequence")
    parser.add_argument("--width", type=int, default=384, help="the hidden size, a multiple of 64")
    parser.add_argument("--layers", type=int, default=4, help="the model's depth")
    parser.add_argument("--experts", type=int, default=0, help="0 for a dense model")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the batches")
    parser.add_argument("--plot", default="losses.png", help="the file to draw")
    args = parser.parse_args(arguments)

    device = choose_device()
    torch.manual_seed(args.seed)
    text = torch.tensor(list("\n".join(dict.fromkeys(topics.values())).encode()), device=device)
    seen, unseen = (part.unfold(0, args.length, 1) for part in text.tensor_split([len(text) * 19 // 20]))
    batches = seen[torch.randint(len(seen), (args.steps, args.batch))]
    held_out = unseen[:: args.length][: 2 * args.batch].contiguous()

    bf16 = make_model(args.width, args.layers, args.experts).to(device)
    models = {"bf16": bf16, "FP8": fp8blk.training.convert(copy.deepcopy(bf16))}
    curves, last_tenth = {}, math.ceil(args.steps / 10)
    for name, model in models.items():
        losses = curves[name] = train(model.train(), batches)
        with torch.no_grad():
            final = loss_of(model.eval(), held_out)
        late = sum(losses[-last_tenth:]) / last_tenth
        print(
            f"{name}: loss {losses[0]:.4f} at first, {late:.4f} over the last {last_tenth} steps, "
            f"and {final:.4f} on held-out text"
        )
    plot(curves, args.plot)
    print(f"Drew {args.plot}")


if __name__ == "__main__":
    main()
