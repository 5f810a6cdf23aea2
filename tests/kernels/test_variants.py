"""Every path that the planner takes, and every kernel in the library."""

import re
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

import fp8blk
from support import all_kernels
from support.example_calls import as_tuple
from support.guard_bands import guarded
from support.launches import launched_by
from support.oracle import assert_same_bits
from support.planned_cases import H100, cases_by_path, specialized_cases_by_path
from support.processes import return_spare_memory
from support.product_properties import check_gemm, check_grouped_gemm, check_linear, check_masked_gemm
from support.strategies import SEEDED

pytestmark = pytest.mark.skipif(
    not fp8blk.build_info()["cuda"], reason="fp8blk was built without its CUDA kernels"
)

PARTS = 6  # for xdist to share out; the paths are not known until CUDA has started


def compiled_kernels(architecture):
    """The mangled names of the library's kernels for one architecture."""
    packaged = Path(sysconfig.get_path("platlib"), "nvidia/cu13/bin/cuobjdump")
    library = Path(fp8blk.__file__).with_name("libfp8blk.so")
    command = [packaged if packaged.exists() else "cuobjdump", "-res-usage", "-arch", architecture, library]
    return set(re.findall(r"Function (\S+):", subprocess.check_output(command, text=True)))


def variants_for_moe_alone():
    """No dense product takes these, so only `all_kernels` can show that they are reached."""
    table = (Path(__file__).parents[2] / "csrc/sm90/fp8_gemm/plan/variants.h").read_text()
    return {str(i) for i, kind in enumerate(re.findall(r"\{Kind::(\w+),", table)) if kind == "kSwiglu"}


@pytest.mark.skipif("90a" not in fp8blk.build_info()["cuda_archs"], reason="needs the sm90 kernels")
@pytest.mark.parametrize(
    ("kernel", "words", "paths"),
    [
        ("gemm_kernel", "variant", cases_by_path),
        ("specialized_gemm_kernel", "variant", specialized_cases_by_path),
        ("mxfp8_kernel", "MXFP8 variant", cases_by_path),
    ],
)
def test_the_planner_chooses_every_compiled_variant(kernel, words, paths):
    compiled = set(re.findall(rf"\d{kernel}INS\d_6TraitsILi(\d+)E", " ".join(compiled_kernels("sm_90a"))))
    assert compiled
    if kernel == "gemm_kernel":
        compiled -= variants_for_moe_alone()
    assert set(re.findall(rf"sm90 {words} (\d+)", " ".join(paths(H100)))) == compiled


def faults_of_path(path, cases, device):
    """Kept from hypothesis, which would try again and call a fault that does not repeat a flaky test."""
    exponents, faults = "sm90 MXFP8" in path, []

    @seed(path)
    @settings(SEEDED, max_examples=3, phases=[Phase.generate])
    @given(st.data(), st.sampled_from(cases))
    def check(data, case):
        try:
            with fp8blk.config(num_sms=case.num_sms):
                if case.op == "gemm":
                    check_gemm(data, *case[1:5], device, exponents)
                else:
                    check_linear(data, *case[1:5], device, exponents, as_planned=True)
        except (AssertionError, RuntimeError) as error:
            faults.append(f"{path}, {case}: {error!r}")
        return_spare_memory()

    check()
    return faults


@pytest.mark.gpu
@pytest.mark.parametrize("part", range(PARTS))
def test_every_path_against_the_oracle(part):
    paths = list(cases_by_path(torch.cuda.current_device()).items())[part::PARTS]
    assert paths
    # All of them: which paths fail together points to the cause.
    wrong = [fault for path, cases in paths for fault in faults_of_path(path, cases, "cuda")]
    assert not wrong, "\n".join(wrong)


@pytest.mark.gpu
@pytest.mark.parametrize("check", [check_grouped_gemm, check_masked_gemm], ids=["grouped", "masked"])
def test_experts_at_the_sizes_of_every_path(check):
    """Two such experts on twice the SMs mostly get the dense product's variant."""
    paths = cases_by_path(torch.cuda.current_device())

    @settings(SEEDED, max_examples=1, phases=[Phase.generate])
    @given(data=st.data())
    def check_case(case, data):
        with fp8blk.config(num_sms=case.num_sms and 2 * case.num_sms):
            check(data, [case.m - 1, case.m], *case[2:5], "cuda")

    for path, cases in paths.items():
        if "split" not in path:
            check_case(cases[0])
            return_spare_memory()


@pytest.mark.gpu
def test_all_kernels_are_launched():
    calls = all_kernels.calls("cuda", torch.cuda.current_device())
    launched = set(launched_by(lambda call=call: call.run(**call.arguments()) for call in calls))
    compiled = compiled_kernels(f"sm_{torch.cuda.get_device_capability()[0]}0a")
    assert compiled
    compiled = {name for name in compiled if "fill_sm" not in name}  # it is only asked about its occupancy
    missed = sorted(set(map(torch._C._demangle, compiled)) - launched)
    assert not missed, "\n".join(missed)


@pytest.mark.gpu
def test_every_kernel_stays_between_guard_bands():
    for call in all_kernels.calls("cuda", torch.cuda.current_device()):
        arguments = call.arguments()
        expected = as_tuple(call.run(**arguments))
        for got, want in zip(as_tuple(guarded(call.run, arguments)), expected, strict=True):
            assert_same_bits(got, want, call.name)
