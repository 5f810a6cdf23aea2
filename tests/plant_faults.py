"""Checks the tests: plants one fault at a time in a copy of the checkout, and expects a test to fail.

    python tests/plant_faults.py [python] [host] [cuda]

`host` needs CMake and pybind11; `cuda` needs nvcc and an sm90 GPU too. Without a word, all three run.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from hypothesis import Phase, settings

# pytest loads this file as a plugin. Shrinking an example that fails would take most of the time.
settings.register_profile("unshrunk", phases=[Phase.generate])

ROOT = Path(__file__).resolve().parents[1]
COPY = ROOT / "build" / "faults"


class Fault(NamedTuple):
    name: str
    file: str
    right: str
    wrong: str
    tests: str  # pytest's arguments


def _reference(name, file, right, wrong, tests="ops/test_properties.py"):
    return Fault(name, f"python/fp8blk/{file}", right, wrong, f"{tests} -m not(gpu)")


def _host(name, file, right, wrong):
    return Fault(name, f"csrc/{file}", right, wrong, "planner")


def _cuda(name, file, right, wrong, tests):
    return Fault(name, f"csrc/{file}", right, wrong, f"{tests} -m gpu")


PRODUCTS, QUANTIZERS = "_backends/reference/products.py", "_backends/reference/quantizers.py"
PATHS = "kernels/test_variants.py::test_every_path_against_the_oracle"
RUNTIME = "kernels/test_cuda_runtime.py::test_"

FAULTS = {
    "python": [
        _reference("swapped scale index", PRODUCTS, "w_scales[:, group]", "w_scales[:, -1 - group]"),
        _reference(
            "dropped tail of K", PRODUCTS, "spans(span.stop, _PRO", "spans(span.stop // 16 * 16, _PRO"
        ),
        _reference("sum rounded before the bias", PRODUCTS, "total + bias", "total.to(out_dtype) + bias"),
        _reference("reciprocal for a quotient", QUANTIZERS, "x.float() / scales", "x.float() * (1 / scales)"),
        _reference("no least scale", QUANTIZERS, "min=_scales.SMALLEST_SCALE", "min=0"),
        _reference("a power of two rounded up", "_scales.py", "_MANTISSA_BITS) - 1)", "_MANTISSA_BITS))"),
        _reference("packed scales' wrong row", "_scales.py", "blocks * height if", "blocks if"),
        _reference(
            "id -1 is the last expert", "_backends/reference/experts.py", "topk_ids >= 0", "topk_ids >= -1"
        ),
        _reference(
            "shard's scales from column 0",
            "_backends/reference/weight_tools.py",
            "starts[-1] + torch.arange",
            "torch.arange",
            "ops/test_weight_tools.py",
        ),
    ],
    "host": [
        _host(
            "dropped last row of tiles",
            "gemm/tile_scheduler.h",
            "rows.end - rows.begin +",
            "rows.end - rows.begin - 1 +",
        ),
        _host(
            "counts not clamped",
            "gemm/tile_scheduler.h",
            "rows_stride_), 0, most)",
            "rows_stride_), 0, most + 1)",
        ),
        _host(
            "an M tail too long for its tiles",
            "sm90/fp8_gemm/plan/m_tail.h",
            "return end - begin <=",
            "return end - begin - 1 <=",
        ),
        _host(
            "split though batch invariant", "sm90/fp8_gemm/plan/plan.cpp", " && !request.batch_invariant", ""
        ),
        _host("num_sms counts clusters", "gemm/planner.h", "num_sms / cluster_size", "num_sms"),
    ],
    "cuda": [
        _cuda(
            "swapped scale index",
            "sm90/fp8_gemm/load_scales.cuh",
            "args.block_n.divide(row)",
            "args.block_n.divide(params.shape.n - 1 - row)",
            PATHS,
        ),
        _cuda(
            "a row past the result",
            "sm90/fp8_gemm/epilogue.cuh",
            "down < rows_ &&",
            "down <= rows_ &&",
            PATHS,
        ),
        _cuda(
            "no wait for the previous kernel",
            "sm90/fp8_gemm/first_loads.cuh",
            "wait_for_previous_kernel();",
            "",
            f"{RUNTIME}every_kernel_waits_for_each_operand",
        ),
        _cuda(
            "no barrier before a split's sum",
            "sm90/fp8_gemm/split_k.cuh",
            "wait(control.inbox_full, 0);",
            "",
            f"{RUNTIME}soak",
        ),
        _cuda(
            "no wait for an expert's activations",
            "sm90/fused_moe/feed.cuh",
            ".activated, rows * phase.blocks)",
            ".activated, 0)",
            "ops/test_moe.py::test_fused_experts_sizes",
        ),
        _cuda(
            "no barrier in the norm",
            "quantize/rms_norm_quantize.cu",
            "__syncthreads();",
            "",
            "ops/test_fused_quantizers.py",
        ),
        _cuda(
            "dropped tail of a row",
            "quantize/strip_grid.cuh",
            "i < min(count_, kStrip)",
            "i < min(count_ & ~1, kStrip)",
            "ops/test_properties.py::test_quantize",
        ),
        _cuda(
            "reciprocal for a quotient",
            "quantize/encode.cuh",
            "__fmaf_rn(-__fmaf_rn(estimate, scale, -value), reciprocal, estimate)",
            "estimate",
            "ops/test_properties.py::test_quantize",
        ),
    ],
}


def build(kind):
    if kind == "python":
        return
    folder, is_host = COPY / "build" / kind, kind == "host"
    options = [f"-DFP8BLK_HOST_MODULE={is_host}", f"-DFP8BLK_CUDA_LIBRARY={not is_host}"]
    for arguments in (
        ["-G", "Ninja", "-S", COPY, "-B", folder, f"-DPython_EXECUTABLE={sys.executable}", *options],
        ["--build", folder],
        ["--install", folder, "--prefix", COPY / "python/fp8blk"],
    ):
        subprocess.run(["cmake", *arguments], check=True, stdout=subprocess.DEVNULL)


def first_failure(tests):
    """The test that failed, or None if all passed."""
    # Without bytecode, which could outlive an edit that keeps a file's size.
    paths = {"PYTHONPATH": f"{COPY}/python:{COPY}/build/host", "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-m", "pytest", "-qx", "--tb=no", *tests.split()]
    command += ["-p", "plant_faults", "--hypothesis-profile=unshrunk"]
    result = subprocess.run(
        command, cwd=COPY / "tests", env=os.environ | paths, capture_output=True, text=True
    )
    if failed := re.search(r"^(?:FAILED|ERROR) (\S+::\S+)", result.stdout, re.MULTILINE):
        return failed[1]
    if result.returncode != 0 or " passed" not in result.stdout:
        sys.exit(f"pytest {tests} ran no test:\n{result.stdout}{result.stderr}")
    return None


def verdict(kind, fault):
    path = COPY / fault.file
    source = path.read_text()
    if source.count(fault.right) != 1:
        return f"STALE: {fault.file} has {fault.right!r} {source.count(fault.right)} times"
    path.write_text(source.replace(fault.right, fault.wrong))
    try:
        build(kind)
        failure = first_failure(fault.tests)
    finally:
        path.write_text(source)
    return f"caught by {failure}" if failure else "MISSED"


def main(kinds):
    if not set(kinds) <= FAULTS.keys():
        sys.exit(__doc__)
    shutil.rmtree(COPY, ignore_errors=True)
    shutil.copytree(ROOT, COPY, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.so", "__pycache__"))
    verdicts = []
    for kind in kinds:
        build(kind)
        for tests in dict.fromkeys(fault.tests for fault in FAULTS[kind]):
            if failure := first_failure(tests):
                sys.exit(f"{failure} fails with no fault planted")
        for fault in FAULTS[kind]:
            verdicts.append(verdict(kind, fault))
            print(f"{kind}, {fault.name}: {verdicts[-1]}", flush=True)
    return not all(text.startswith("caught") for text in verdicts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(FAULTS)))
