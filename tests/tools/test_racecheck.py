"""Which of racecheck's reports `racecheck.py` lets pass."""

import pytest

from racecheck import races_in

FP8 = "fp8blk::sm90::fp8"
GEMM = f"void {FP8}::gemm_kernel<{FP8}::Traits<(int)0>>({FP8}::Arguments)"


@pytest.mark.parametrize(
    ("kernel", "writer", "reader", "races"),
    [
        (GEMM, 193, 32, 0),
        (GEMM, 192, 33, 1),
        (GEMM, 193, 194, 1),
        ("fp8blk::rms_norm_quantize()", 193, 32, 1),
    ],
    ids=["relayed by lane 0", "lane 0 itself", "within a warp", "another kernel"],
)
def test_only_what_lane_0_relays_is_passed_over(kernel, writer, reader, races):
    report = f"""\
========= Error: Potential RAW hazard detected at __shared__ 0x19804 in block (1,0,0) :
=========     Write Thread ({writer},0,0) at {kernel}+0x7380
=========     Read Thread ({reader},0,0) at {kernel}+0xa70
=========     Current Value : 112
=========
"""
    assert races_in(report.splitlines(keepends=True)).total() == races
