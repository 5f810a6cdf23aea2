"""Races vLLM with the plugin against stock vLLM, on one GPU: `python -m benchmarks.server qwen3-8b`."""

import argparse
import json
import tempfile
from pathlib import Path

from . import models, race
from .engine import Engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=models.MODELS)
    parser.add_argument("--layers", type=int, help="fewer than the model has, so that all the engines fit")
    parser.add_argument("--options", type=json.loads, default={}, help="arguments for vllm.LLM, as JSON")
    parser.add_argument(
        "--rival",
        type=json.loads,
        help="arguments for a second stock engine, to see how closely vLLM's own backends agree, such as "
        '\'{"linear_backend": "cutlass"}\'',
    )
    arguments = parser.parse_args()
    settings = {"stock": (False, {}), "fp8blk": (True, {})}
    settings |= {"rival": (False, arguments.rival)} if arguments.rival else {}
    config = models.config_of(arguments.model, arguments.layers)
    # vLLM keys its compiled graphs on the folder, so it keeps its name from run to run.
    folder = Path(tempfile.gettempdir(), "fp8blk-server", f"{arguments.model}-{config['num_hidden_layers']}")
    entrants = {
        name: race.Entrant(folder / name, config, plugin, arguments.options | options)
        for name, (plugin, options) in settings.items()
    }
    for name, entrant in entrants.items():
        print(f"{name}: {', '.join(entrant(Engine.backends))}")

    stock, *others = map(race.logprobs, entrants.values())
    for name, logprobs in zip(list(entrants)[1:], others, strict=True):
        in_prompts, decoded = race.logprob_differences(stock, logprobs)
        print(
            f"{name}'s logprobs differ from stock's by {in_prompts:.4f} in prompts and {decoded:.4f} decoded"
        )

    pair = [entrants["stock"], entrants["fp8blk"]]
    rates = dict(race.rates(pair))
    print(
        "| | stock, tokens/s | fp8blk | ratio | stock, GPU µs a step | fp8blk | ratio |\n"
        + "| --- " * 7
        + "|"
    )
    for load, kernels in race.profiles(pair):
        (theirs, ours), (their_time, our_time) = rates[load], map(race.step_time, kernels)
        speeds = f"{theirs:.0f} | {ours:.0f} | {ours / theirs:.2f}"
        print(f"| {load} | {speeds} | {their_time:.0f} | {our_time:.0f} | {their_time / our_time:.2f} |")


if __name__ == "__main__":
    main()
