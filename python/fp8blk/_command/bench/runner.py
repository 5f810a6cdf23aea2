"""Measures suites row by row, printing and saving each row as it comes."""

import os
import platform
import time
import traceback
from collections.abc import Callable, Sequence
from datetime import date
from importlib.metadata import distributions
from pathlib import Path

import torch

from ..._version import __version__
from . import tables
from .contest import Case
from .results import Outcome, Results, Row
from .timing import gpu_is_usable, recording_failure

_PACKAGES = ("triton", "sgl-deep-gemm", "sglang-kernel", "flashinfer-python")


def describe_machine() -> dict[str, str]:
    machine = {"gpu": torch.cuda.get_device_name()} if torch.cuda.is_available() else {}
    machine |= {"date": str(date.today()), "python": platform.python_version(), "torch": torch.__version__}
    machine["fp8blk"] = __version__
    machine |= {package: found.version for package in _PACKAGES for found in distributions(name=package)}
    if "TRTLLM_ENABLE_PDL" in os.environ:  # Turns on PDL in SGLang's quantizer.
        machine["TRTLLM_ENABLE_PDL"] = os.environ["TRTLLM_ENABLE_PDL"]
    return machine


def run(
    suites: Sequence[str],
    cases_of: Callable[[str], Sequence[Case]],
    results: Results,
    path: Path | None,
    header_of: Callable[[Row], list[str]] = tables.header,
    cells_of: Callable[[Row], list[str]] = tables.cells,
) -> bool:
    """Adds the rows that `results` lacks. False if a kernel faulted, which ends the run."""
    done = {(row.suite, row.op, row.shape, row.m) for row in results.rows}
    torch.manual_seed(0)
    for suite in suites:
        start = time.perf_counter()
        cases = [c for c in cases_of(suite) if (suite, c.op, c.shape, c.m) not in done]
        widths = [
            max((len(c.op) for c in cases), default=0),
            max((len(c.shape) for c in cases), default=0),
            5,
        ]
        header: list[str] = []
        for case in cases:
            row = _measure(suite, case)
            results.rows.append(row)
            if path:
                results.save(path)
            if header_of(row) != header:
                header = header_of(row)
                print(tables.text_line(header, widths))
            print(tables.text_line(cells_of(row), widths), flush=True)
            if not gpu_is_usable():
                return False
        print(f"{suite} took {time.perf_counter() - start:.1f} s\n", flush=True)
    return True


def _measure(suite: str, case: Case) -> Row:
    setup = Outcome("setup", "ours")
    row = Row(suite, case.op, case.shape, case.m, case.band, [setup])
    with recording_failure(setup):
        try:
            contest = case.build()
            row.outcomes, row.note = case.measure(contest), contest.note
        except Exception:
            traceback.print_exc(limit=-3)
            raise
    return row
