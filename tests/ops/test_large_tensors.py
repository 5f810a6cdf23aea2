"""Tensors past 2**31 elements, and rows past the limits of a launch grid."""

import subprocess
import sys

import pytest
import torch

import fp8blk
from support import oracle
from support.operands import random_operand
from support.oracle import assert_product, assert_same_bits, bits

ROWS, K = 131073, 16384  # the last row starts at element 2**31


@pytest.fixture(autouse=True)
def return_gpu_memory():
    yield
    torch.cuda.empty_cache()


def zeros_ending_in(tail, rows):
    """`rows` rows, or matrices, of which the last ones are `tail`."""
    tensor = torch.zeros(rows, *tail.shape[1:], dtype=bits(tail).dtype, device=tail.device)
    tensor[-len(tail) :] = bits(tail)
    return tensor.view(tail.dtype)


@pytest.mark.parametrize(
    ("device", "shape"),
    [
        pytest.param("cpu", (ROWS, K), marks=pytest.mark.slow),
        ("cpu", (1048577, 128)),
        pytest.param("cuda", (ROWS, K), marks=pytest.mark.gpu),
        pytest.param("cuda", (1048577, 128), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_quantize(device, shape):
    if device == "cpu":  # overlapping rows keep the input small
        x = torch.randn(sum(shape)).bfloat16().as_strided(shape, (1, 1))
    else:
        x = zeros_ending_in(torch.randn(3, shape[1], device=device).bfloat16(), shape[0])
    q, scales = fp8blk.quantize(x)
    for got, expected in zip((q, scales), oracle.quantize(x[-3:].cpu(), (1, 128)), strict=True):
        assert_same_bits(got[-3:], expected)


@pytest.mark.gpu
def test_other_quantizers():
    tail = torch.randn(1, K, device="cuda").bfloat16()
    x = zeros_ending_in(tail, ROWS)
    for function in (
        fp8blk.silu_mul_quantize,
        fp8blk.quantize_weight,
        lambda t: fp8blk.rms_norm_quantize(t, tail[0]),
    ):
        for got, expected in zip([t[-1:].clone() for t in function(x)], function(tail), strict=True):
            assert_same_bits(got, expected)
        torch.cuda.empty_cache()


@pytest.mark.gpu
def test_dequantizers():
    tail = random_operand(1, K, device="cuda", block_size=(1, 128))
    q, scales = zeros_ending_in(tail.codes, ROWS), zeros_ending_in(tail.scales, ROWS)
    assert_same_bits(fp8blk.dequantize(q, scales)[-1:], tail.values.float().bfloat16())
    assert_same_bits(fp8blk.dequantize_weight(q, scales[::128])[-1:], tail.values.float().bfloat16())


@pytest.mark.gpu
def test_gemm_with_a_large_operand():
    tail = random_operand(3, K, device="cuda", block_size=(1, 128))
    large = zeros_ending_in(tail.codes, ROWS + 7), zeros_ending_in(tail.scales, ROWS + 7)
    for rows in (8, 304):
        small = random_operand(rows, K, device="cuda", block_size=(1, 128))
        out = fp8blk.gemm(*large, *small[:2], block_size=(1, 128))
        assert_product(out[-3:], tail.values, small.values, note="large a")
        assert not out[:-3].any()
        out = fp8blk.gemm(*small[:2], *large, block_size=(1, 128))
        assert_product(out[:, -3:], small.values, tail.values, note="large w")
        assert not out[:, :-3].any()


@pytest.mark.gpu
def test_gemm_with_a_large_result():
    a = random_operand(65539, 128, device="cuda", block_size=(1, 128))
    w = random_operand(32768, 128, device="cuda", block_size=(128, 128))
    out = fp8blk.gemm(*a[:2], *w[:2])
    for rows in (slice(5), slice(-5, None)):
        assert_product(out[rows], a.values[rows], w.values)


@pytest.mark.gpu
def test_experts_with_large_weights():
    experts = 1025  # the last starts at element 2**31
    w = random_operand(1, 1024, 2048, device="cuda", block_size=(128, 128))
    a = random_operand(5, 2048, device="cuda", block_size=(1, 128))
    large = zeros_ending_in(w.codes, experts), zeros_ending_in(w.scales, experts)
    counts = zeros_ending_in(torch.tensor([5], dtype=torch.int32, device="cuda"), experts)
    assert_product(fp8blk.grouped_gemm(*a[:2], *large, counts), a.values, w.values[0])
    stacked = zeros_ending_in(a.codes[None], experts), zeros_ending_in(a.scales[None], experts)
    assert_product(fp8blk.masked_gemm(*stacked, *large, counts)[-1], a.values, w.values[0])


PEAK_MEMORY = r"""
import re, torch, fp8blk

def peak_megabytes():
    # Not ru_maxrss, which starts at the parent's peak.
    return int(re.search(r"VmHWM:\s+(\d+)", open("/proc/self/status").read())[1]) / 1024

w = torch.full((7168, 16384), 0x38, dtype=torch.uint8).view(torch.float8_e4m3fn)
before = peak_megabytes()
out = fp8blk.gemm(w[:16], torch.ones(16, 128), w, torch.ones(56, 128))
assert (out == 16384).all()
assert peak_megabytes() - before < 256, "gemm"
values = fp8blk.dequantize_weight(w, torch.ones(56, 128))
assert peak_megabytes() - before < 224 + 128, "dequantize_weight"
fp8blk.quantize_weight(values, (-1, -1))
fp8blk.quantize(values)
assert peak_megabytes() - before < 224 + 112 + 128, "quantize"
fp8blk.silu_mul_quantize(values)
fp8blk.rms_norm_quantize(values[:2048], values[0])
assert peak_megabytes() - before < 224 + 112 + 128, "the fused quantizers"
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_cpu_works_in_pieces():
    result = subprocess.run([sys.executable, "-c", PEAK_MEMORY], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
