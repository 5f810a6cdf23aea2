import argparse
import dataclasses
from collections.abc import Iterator

import torch

from .. import _config, _conformance
from .._backends import choice
from . import info

SUMMARY = "hold the kernels on this machine's GPUs to the reference, and print a report"
DESCRIPTION = """\
Run a short conformance suite on one GPU of each kind, and print a report to paste
into a bug report. Each result is compared with the plain PyTorch reference on the
CPU. The exit status is 1 if any is wrong, or if nothing could be checked.

example:
  fp8blk check --backend triton"""

_ROUNDING_OF_ACTIVATIONS = 0.2  # which the reference has, and "weight_only" has not


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        default=_config.BACKENDS[_config.DEFAULT],
        metavar="NAME",
        help=f"as in config: {', '.join(_config.BACKENDS)}; default: %(default)s",
    )


def _verdicts(backend: str, device: torch.device) -> Iterator[tuple[_conformance.Case, str]]:
    is_weight_only = choice.leaves_activations_unquantized(_config.AMBIENT, device)
    for case in _conformance.cases_for(backend, device):
        if is_weight_only and case.op in ("linear", "moe"):
            case = dataclasses.replace(case, tolerance=_ROUNDING_OF_ACTIVATIONS)
        try:
            error = _conformance.error_of(case, backend, device)
        except RuntimeError as failure:
            words = " ".join(str(failure).split())
            is_refusal = backend not in ("auto", "native") and "use backend='auto'" in words
            yield case, "not offered" if is_refusal else f"FAILED: {words}"
        else:
            verdict = "ok" if error <= case.tolerance else "FAILED"
            yield case, f"{verdict}: error {error:.1e}, allowed {case.tolerance:.0e}"


def run(options: argparse.Namespace) -> int:
    with _config.config(options.backend):
        backend = _config.options_of(_config.AMBIENT).backend
        for name, description in info.environment():
            print(f"{name:14}{description}")
        passed = failed = 0
        for device in info.devices():
            name = "native" if backend == "auto" else backend
            if reason := choice.why_unavailable(name, device):
                print(f"\n{name!r} is not available on {device}: {reason}")
                if backend != "auto" or device.type == "cpu":
                    continue
            print(f"\nThe backend {backend!r} on {device}, against the reference:")
            for case, verdict in _verdicts(backend, device):
                print(f"  {case.name:26}{verdict}", flush=True)
                passed, failed = passed + verdict.startswith("ok"), failed + verdict.startswith("FAILED")
    print(f"\n{passed} passed, {failed} failed" if passed + failed else "\nNothing was checked.")
    return 0 if passed and not failed else 1
