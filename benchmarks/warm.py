"""Fills the peers' compilation caches in parallel, by calling each of them once in every case.

The caches are DeepGEMM's (DG_JIT_CACHE_DIR), FlashInfer's modules (FLASHINFER_WORKSPACE_BASE), its kernels
for each shape (TRTLLM_DG_CACHE_DIR) and Triton's (TRITON_CACHE_DIR). Nothing of fp8blk's is run.
"""

import os
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

from fp8blk._command.bench import operands, peers, tables
from fp8blk._command.bench.contest import Contest
from fp8blk._command.bench.operands import Weight
from fp8blk._command.bench.results import Outcome, Row
from fp8blk._command.bench.timing import checked_outcomes, recording_failure

from .mixture import random_mixture, rotating_experts
from .suites import Selection, cases_of

_WITH_FLASHINFER = ("linear", "layer")
_WITHOUT_PEERS = ("cliffs", "host", "memory")
_MOST_WORKERS = 16  # Each holds a CUDA context and one case's weights on the GPU.


def warm(suites: Sequence[str], selection: Selection) -> None:
    start = time.perf_counter()
    # FlashInfer's modules take longest: they start first, and the cases that wait for them come last.
    ordered = sorted((s for s in suites if s not in _WITHOUT_PEERS), key=lambda s: s in _WITH_FLASHINFER)
    backends = ("deepgemm", "specialized") if set(suites) & set(_WITH_FLASHINFER) else ()
    workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
        jobs = [pool.submit(_build_flashinfer, backend) for backend in backends]
        for suite in ordered:
            jobs += [
                pool.submit(_call_peers, suite, selection, i) for i in range(len(cases_of(suite, selection)))
            ]
        rows = [job.result() for job in jobs]
    print(*tables.remarks(rows), f"warmed {len(rows)} cases in {time.perf_counter() - start:.0f} s", sep="\n")


def _build_flashinfer(backend: str) -> Row:
    outcome = Outcome(backend, "peer")
    with recording_failure(outcome):
        codes = operands.random_codes(128, 128)
        peers.flashinfer_linear(
            operands.random_activations(1, 128), Weight(codes, operands.random_scales(codes)), backend=backend
        )
    return Row("warm", "FlashInfer", "128x128", 1, "all", [outcome])


def _call_peers(suite: str, selection: Selection, index: int) -> Row:
    case = cases_of(suite, selection)[index]
    setup = Outcome("setup", "peer")
    row = Row(suite, case.op, case.shape, case.m, case.band, [setup])
    with recording_failure(setup):
        others = Contest([e for e in case.build().entrants if e.role in ("peer", "floor")])
        row.outcomes = checked_outcomes(others, lambda entrant, _: entrant.call(-1))
        del others
        # The workers share the GPU's memory.
        operands.rotating_weights.cache_clear()
        rotating_experts.cache_clear()
        random_mixture.cache_clear()
        torch.cuda.empty_cache()
    return row
