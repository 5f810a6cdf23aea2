"""The timing method, used by every suite.

- Each entrant's calls are captured in one CUDA graph, long enough that the graph's launch does not count.
- An ordinary kernel runs before each call, and its own time is taken off. Calls that follow themselves would
  overlap through programmatic dependent launch, as they cannot behind a server's attention.
- The calls rotate among copies of the weights, so that memory is measured and not L2.
- The graph's last result is poisoned, computed again by a replay, and checked before anything is timed.
- All replays are queued without waiting, so the host never holds the GPU up.
- Each round replays every entrant once, in a new order: a power-limited GPU runs slower after a hungry
  kernel. An entrant's time is its median over the rounds.
- Large products make the GPU lower its clock in steps, for about a tenth of a second. They are timed after
  that, and for more rounds: one entrant's median could otherwise lie before a step and another's after it.
"""

import gc
import math
import random
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from .contest import Contest, Entrant
from .peers import NotInstalled
from .results import Outcome

ROUNDS = 9
LARGE_FLOPS, LARGE_ROUNDS, SETTLING_MICROSECONDS = 5e10, 21, 150_000
GRAPH_MICROSECONDS = 500


@contextmanager
def recording_failure(outcome: Outcome) -> Iterator[None]:
    """Keeps one entrant's exception in its outcome, so that the others still run."""
    try:
        yield
    except Exception as exception:
        refused = outcome.role == "peer" and gpu_is_usable()
        outcome.status = (
            "absent" if isinstance(exception, NotInstalled) else "refused" if refused else "failed"
        )
        outcome.message = " ".join(f"{type(exception).__name__}: {exception}".split())[:400]


def gpu_is_usable() -> bool:
    """False after a kernel has faulted: CUDA then fails every call until the process ends."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def checked_outcomes(contest: Contest, measure: Callable[[Entrant, Outcome], Any]) -> list[Outcome]:
    """Runs `measure` on each entrant, and checks the result that it returns."""
    outcomes = []
    for entrant in contest.entrants:
        outcome = Outcome(entrant.name, entrant.role)
        outcomes.append(outcome)
        with recording_failure(outcome):
            error = entrant.error(measure(entrant, outcome))
            outcome.error = error if math.isfinite(error) else None
            if not error <= entrant.tolerance:
                outcome.status = "wrong"
                outcome.message = f"relative error {error:.2e}, allowed {entrant.tolerance:.0e}"
        if outcome.status == "failed" and not gpu_is_usable():
            break
    return outcomes


def race(contest: Contest, graph_microseconds: float = GRAPH_MICROSECONDS) -> list[Outcome]:
    """GPU time of one call of each entrant."""
    # A rough H100 estimate is enough: it only sets the graphs' length.
    estimate = 3 + max(contest.bytes_moved / 3e6, contest.flops / 1.4e9)
    calls = contest.copies * math.ceil(graph_microseconds / (estimate * contest.copies))
    graphs: list[tuple[Outcome, torch.cuda.CUDAGraph]] = []
    warm_ups, rounds = 1, ROUNDS
    if contest.flops >= LARGE_FLOPS:
        warm_ups = math.ceil(SETTLING_MICROSECONDS / (estimate * calls * len(contest.entrants)))
        rounds = LARGE_ROUNDS

    def prepare(entrant: Entrant, outcome: Outcome) -> Any:
        first = entrant.call(-1)  # Compiles, loads and refuses outside the capture.
        graph, last = _capture(entrant.call, calls, contest.copies)
        for tensor in last if isinstance(last, tuple) else (last,):
            tensor.fill_(math.nan if tensor.is_floating_point() else -1)
        graph.replay()
        graphs.append((outcome, graph))
        return first if entrant.in_place else last

    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        outcomes = checked_outcomes(contest, prepare)
        if gpu_is_usable():
            without_calls, _ = _capture(lambda index: None, calls, 1)
            *medians, idle = _median_replays(
                [graph for _, graph in graphs] + [without_calls], warm_ups, rounds
            )
            for (outcome, _), microseconds in zip(graphs, medians, strict=True):
                outcome.value = (microseconds - idle) / calls
    return outcomes


def interleaved(entrants: int, rounds: int) -> Iterator[int]:
    shuffler = random.Random(0)
    for _ in range(rounds):
        yield from shuffler.sample(range(entrants), entrants)


def _median_replays(graphs: list[torch.cuda.CUDAGraph], warm_ups: int, rounds: int) -> list[float]:
    spans: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in graphs]
    start = torch.cuda.Event(enable_timing=True)
    start.record()
    for index in interleaved(len(graphs), warm_ups + rounds):
        graphs[index].replay()
        end = torch.cuda.Event(enable_timing=True)
        end.record()
        spans[index].append((start, end))
        start = end
    torch.cuda.synchronize()
    return [
        statistics.median(1e3 * start.elapsed_time(end) for start, end in own[warm_ups:]) for own in spans
    ]


def _capture(call: Callable[[int], Any], calls: int, copies: int) -> tuple[torch.cuda.CUDAGraph, Any]:
    # Not `torch.cuda.graph`, which empties the allocator's cache for each of our thousands of graphs.
    graph, spare = torch.cuda.CUDAGraph(), _spare_values()
    gc.disable()  # Destroying an old graph would break the capture.
    try:
        graph.capture_begin(pool=_pool_owner().pool())
        try:
            for step in range(calls - 1):
                spare.neg_()
                call(step % copies)
            spare.neg_()
            return graph, call(-1)
        finally:
            graph.capture_end()
    except Exception:
        _pool_owner.cache_clear()  # A broken capture leaves its pool unusable.
        raise
    finally:
        gc.enable()


@cache
def _spare_values() -> torch.Tensor:
    """For the ordinary kernel to work on."""
    return torch.zeros(4096, device="cuda").neg_()


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@cache
def _pool_owner() -> torch.cuda.CUDAGraph:
    """Keeps one memory pool alive for all graphs. They never run at once, so they can share it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=_capture_stream()):
        torch.zeros(1, device="cuda")
    return graph
