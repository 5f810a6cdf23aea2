"""Starts the engines side by side, and measures them in turns."""

import multiprocessing
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from . import engine
from .engine import BATCHES, Engine, Kernel

_ROUNDS = 5
_PROFILED_STEPS = 3
_LOADS = {f"decode {batch}": batch for batch in BATCHES} | {"prefill": None}


class Entrant:
    """An `Engine` in another process."""

    def __init__(self, folder: Path, config: dict[str, Any], plugin: bool, options: dict[str, Any]) -> None:
        self.process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.started = self.process.submit(engine.start, folder, config, plugin, options)

    def __call__(self, method: Callable[..., Any], *arguments: Any) -> Any:
        self.started.result()
        return self.process.submit(engine.call, method, *arguments).result()


def rates(entrants: list[Entrant]) -> Iterator[tuple[str, list[float]]]:
    """Each load's median tokens a second."""
    for load, batch in _LOADS.items():
        for entrant in entrants:
            entrant(Engine.begin, batch)
        rounds = [[entrant(Engine.rate) for entrant in entrants] for _ in range(_ROUNDS)]
        yield load, [statistics.median(column) for column in zip(*rounds, strict=True)]


def profiles(entrants: list[Entrant]) -> Iterator[tuple[str, list[list[Kernel]]]]:
    """Take these last: launches stay slower in a process that has been profiled."""
    for load, batch in _LOADS.items():
        for entrant in entrants:
            entrant(Engine.begin, batch)
        yield load, [entrant(Engine.kernels, _PROFILED_STEPS) for entrant in entrants]


def step_time(kernels: list[Kernel]) -> float:
    return engine.busy_time(kernels) / _PROFILED_STEPS


def logprobs(entrant: Entrant) -> tuple[list[float], list[list[tuple[int, float]]]]:
    return entrant(Engine.prompt_logprobs), entrant(Engine.decoded_logprobs)


def logprob_differences(first: Any, second: Any) -> tuple[float, float]:
    """Mean distances of two results of `logprobs`: over the prompts, and over what both decoded alike."""
    in_prompts = [abs(a - b) for a, b in zip(first[0], second[0], strict=True)]
    decoded = []
    for sequences in zip(first[1], second[1], strict=True):
        for step, ((token, a), (other_token, b)) in enumerate(zip(*sequences, strict=True)):
            if token != other_token:
                break
            decoded += [abs(a - b)] * (step > 0)  # the first token comes from the prefill
    return statistics.mean(in_prompts), statistics.mean(decoded or [float("inf")])
