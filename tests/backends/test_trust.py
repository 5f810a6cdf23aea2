"""Drivers that are too old, and kernels that their authors have never run."""

import dataclasses
import shutil
from pathlib import Path

import pytest
import torch

import fp8blk
from fp8blk import _conformance, _library
from fp8blk._backends import native, reference
from fp8blk._command import main
from support.processes import output_of

GPU = torch.device("cuda", 0)


@pytest.fixture
def machine(monkeypatch):
    def pretend(gpu, archs=("90a", "100f"), driver=(13, 0)):
        monkeypatch.setattr(native, "architecture", lambda device: gpu)
        monkeypatch.setattr(_library, "IS_BUILT", True)
        monkeypatch.setattr(_library, "build_info", lambda: {"cuda_archs": archs, "cuda_version": "13.0"})
        monkeypatch.setattr(_library, "driver_version", lambda: driver)

    return pretend


@pytest.mark.parametrize(
    ("gpu", "archs", "runs"),
    [
        ("sm90", ["90a"], True),
        ("sm100", ["100f"], True),
        ("sm103", ["100f"], True),
        ("sm103", ["90a", "100a"], False),
        ("sm110", ["100f"], False),
        ("sm120", ["90a", "100f"], False),
    ],
)
def test_which_gpus_a_build_serves(machine, gpu, archs, runs):
    machine(gpu, archs)
    assert (native.why_unavailable(GPU) == "") == runs


def test_an_old_driver_is_a_reason(machine):
    machine("sm90", driver=(12, 8))
    assert "the NVIDIA driver supports only CUDA 12.8" in native.why_unavailable(GPU)
    assert native.why_unavailable(GPU) in native.why_not_unasked(GPU)


@pytest.mark.parametrize("gpu", ["sm90", "sm100", "sm103"])
def test_hosts_keep_their_kernels_on_blackwell(machine, gpu):
    machine(gpu)
    assert ("FP8BLK_BACKEND=native" in native.why_not_unasked(GPU)) == (gpu != "sm90")


@pytest.mark.parametrize("fault", [0.0, torch.nan])
def test_the_suite_finds_one_wrong_value(monkeypatch, fault):
    calls, right = [], reference.KERNELS["bmm"]

    def wrong_the_second_time(**arguments):
        calls.append(right(**arguments))
        if len(calls) == 2:
            calls[-1].view(-1)[calls[-1].argmax()] = fault
        return calls[-1]

    monkeypatch.setitem(reference.KERNELS, "bmm", wrong_the_second_time)
    state = torch.get_rng_state()
    (found,) = _conformance.mismatches("reference", torch.device("cpu"))
    assert found.startswith("bmm is off by") and torch.equal(state, torch.get_rng_state())


def test_blackwell_is_not_checked_for_kernels_that_it_lacks(monkeypatch):
    monkeypatch.setattr(_conformance, "architecture", lambda device: "sm100")
    native, auto = ({case.name for case in _conformance.cases_for(name, GPU)} for name in ("native", "auto"))
    assert auto - native == {"linear MXFP4, 5 rows", "linear MXFP4, 300 rows", "weight_gradient"}


def test_check_prints_a_report(capsys, monkeypatch):
    assert main(["check", "--backend", "Reference"]) == 0
    report = capsys.readouterr().out
    assert fp8blk.__version__ in report and " passed, 0 failed" in report and "gemm MXFP8" in report
    monkeypatch.setattr(_conformance, "CASES", [dataclasses.replace(_conformance.CASES[0], tolerance=-1)])
    assert main(["check", "--backend", "reference"]) == 1
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_check_without_a_gpu_is_no_pass(capsys):
    assert main(["check"]) == 1
    assert capsys.readouterr().out.endswith("Nothing was checked.\n")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "cutlass", "weight_only"])
def test_check_passes_on_this_gpu(backend, capsys):
    assert main(["check", "--backend", backend]) == 0, capsys.readouterr().out


SELF_CHECK = """
import dataclasses, torch, fp8blk
from fp8blk import _conformance

runs, mismatches = [], _conformance.mismatches
_conformance.mismatches = lambda *arguments: runs.append(1) or mismatches(*arguments)
if {fails}:
    _conformance.CASES = [dataclasses.replace(_conformance.CASES[0], tolerance=-1)]
x = torch.ones(4, 128, device="cuda")
with torch.cuda.graph(torch.cuda.CUDAGraph()):
    fp8blk.quantize(x)
print(len(runs))
for _ in range(2):
    try:
        with torch.inference_mode(), torch.autocast("cuda"), torch.device("cuda"):
            print(fp8blk.linear(x.bfloat16(), *fp8blk.quantize_weight(x))[0, 0].item())
    except RuntimeError as error:
        print(error)
print(len(runs))
"""


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("fails", [False, True])
def test_the_ops_check_themselves_once_outside_capture(fails):
    in_capture, first, second, runs = output_of(
        SELF_CHECK.format(fails=fails), FP8BLK_SELF_CHECK="1"
    ).splitlines()
    assert (in_capture, runs) == ("0", "1") and first == second
    assert (
        "failed their check against the reference on cuda:0 (quantize is off" in first
        if fails
        else first == "128.0"
    )


OLD_DRIVER = """
import sys
sys.path.insert(0, {site!r})
import torch, fp8blk

fp8blk._library.driver_version = lambda: (11, 8)
x = torch.ones(4, 128, dtype=torch.bfloat16, device="cuda")
weight = fp8blk.quantize_weight(x)
print(fp8blk.linear(x, *weight)[0, 0].item())
try:
    with fp8blk.config("native"):
        fp8blk.linear(x, *weight)
except RuntimeError as error:
    print(error)
"""


@pytest.mark.gpu
@pytest.mark.slow
def test_auto_moves_on_when_the_librarys_runtime_refuses_the_driver(tmp_path):
    """A copy of the library looks for the driver under another name, and fails as it does with an old one."""
    library = shutil.copytree(Path(fp8blk.__file__).parent, tmp_path / "fp8blk") / "libfp8blk.so"
    library.write_bytes(library.read_bytes().replace(b"libcuda.so.1", b"libnone.so.1"))
    result, refusal = output_of(OLD_DRIVER.format(site=str(tmp_path))).splitlines()
    assert result == "128.0" and "supports only CUDA 11.8; update the driver" in refusal
