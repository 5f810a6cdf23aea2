"""Runs each kernel variant in each way of clustering that dispatch chooses on a grid of ragged problems.

Run as a script, with `fp8blk_host` and no GPU, it prints the cases for an H100 and the variants left out.
"""

import collections
import functools
import itertools
import re
from typing import NamedTuple

import pytest
import torch

import fp8blk
from fp8blk._library import describe_plan
from operands import random_operand, random_pair, spoil_next_result
from oracle import assert_product, quantize, values

H100 = -1
CLUSTERINGS = ("alone", "split", "multicast")

# Each leaves a short last tile or block. With N a multiple of 8, 16-bit results leave through TMA.
ROWS = (3, 13, 29, 61, 93, 125, 189, 253, 381, 509, 765, 1021)
CALLS = [("gemm", m) for m in ROWS] + [("linear", m) for m in ROWS[:3]]  # only few rows are quantized inside
COLUMNS = (104, 216, 312, 440, 568, 856, 1144, 2104, 4088)
DEPTHS = (400, 2192, 7056, 16400)
BLOCK_SIZES = ((128, 128), (1, 128), (1, 32))
NUM_SMS = (None, 2, 4, 8, 24)
LONGEST_RING = 16 * 128  # values of K that the most stages hold


class Case(NamedTuple):
    op: str
    m: int
    n: int
    k: int
    block_size: tuple[int, int]
    num_sms: int | None


def kernel_of(description):
    """(variant, clustering)"""
    clustering = next((word for word in CLUSTERINGS[1:] if word in description), "alone")
    return int(re.search(r"variant (\d+)", description)[1]), clustering


@functools.cache
def reached_kernels(device):
    """For each (variant, clustering) that the grid reaches, a small case, with a long K if it can."""
    reached = collections.defaultdict(list)
    for num_sms in NUM_SMS:
        with fp8blk.config(num_sms=num_sms):
            for (op, m), n, k, block_size in itertools.product(CALLS, COLUMNS, DEPTHS, BLOCK_SIZES):
                description = describe_plan(m, n, k, block_size, op == "linear", device)
                if op == "gemm" or "quantizing" in description:
                    reached[kernel_of(description)].append(Case(op, m, n, k, block_size, num_sms))
    return {
        kernel: min(cases, key=lambda case: (case.k <= LONGEST_RING, (case.m + case.n) * case.k))
        for kernel, cases in sorted(reached.items())
    }


def check_gemm(case, bias, note):
    a, w = random_pair((case.m, case.k), (case.n, case.k), bias.device, case.block_size)
    for dtype in (torch.bfloat16, torch.float32):
        spoil_next_result(case.m, case.n, dtype=dtype, device=bias.device)
        out = fp8blk.gemm(*a[:2], *w[:2], bias, block_size=case.block_size, out_dtype=dtype)
        assert_product(out, a.values, w.values, bias, f"{note} {dtype}")


def check_linear(case, bias, note):
    """The kernels that quantize read 16-bit tokens, and so never give fp32."""
    w = random_operand(case.n, case.k, device=bias.device, block_size=case.block_size)
    groups = (1, case.block_size[1])
    for dtype in (torch.bfloat16, torch.float16):
        x = torch.randn(case.m, case.k, dtype=dtype, device=bias.device)
        spoil_next_result(case.m, case.n, dtype=dtype, device=bias.device)
        out = fp8blk.linear(x, *w[:2], bias, block_size=case.block_size)
        assert_product(out, values(*quantize(x, groups), groups), w.values, bias, f"{note} {dtype}")


def failures(cases, device):
    """Goes on after a wrong result, because which kernels fail together points to the cause."""
    for (variant, clustering), case in cases.items():
        check = check_linear if case.op == "linear" else check_gemm
        try:
            with fp8blk.config(num_sms=case.num_sms):
                check(case, torch.randn(case.n, device=device), f"variant {variant} {clustering}, {case}")
        except AssertionError as error:
            yield str(error)


@pytest.mark.skipif(not fp8blk.build_info()["cuda"], reason="fp8blk was built without its CUDA kernels")
def test_grid_reaches_both_ops_and_every_block_size_and_clustering():
    cases = reached_kernels(H100)
    assert {clustering for _, clustering in cases} == set(CLUSTERINGS)
    assert {case.op for case in cases.values()} == {"gemm", "linear"}
    assert {case.block_size for case in cases.values()} == set(BLOCK_SIZES)


@pytest.mark.gpu
@pytest.mark.parametrize("clustering", CLUSTERINGS)
def test_every_chosen_variant(clustering):
    reached = reached_kernels(torch.cuda.current_device())
    cases = {kernel: case for kernel, case in reached.items() if kernel[1] == clustering}
    assert cases
    wrong = list(failures(cases, "cuda"))
    assert not wrong, "\n".join(wrong)


if __name__ == "__main__":
    import fp8blk_host

    found = reached_kernels(H100)
    for kernel, case in found.items():
        print(*kernel, case)
    for clustering in CLUSTERINGS:
        missed = [index for index in range(len(fp8blk_host.variants)) if (index, clustering) not in found]
        print(f"not reached {clustering}: {missed}")
    print("not reached at all:", sorted({*range(len(fp8blk_host.variants))} - {index for index, _ in found}))
