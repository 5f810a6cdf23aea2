import functools

import pytest
import torch

import fp8blk
from support.example_calls import OPS, as_tuple, example_call
from support.operands import random_operand, random_pair
from support.oracle import assert_product, assert_same_bits, bits


def assert_batch_invariant(rows_function, counts):
    """`rows_function(rows)` computes some rows alone. They must equal their part of the largest batch."""
    total = max(counts)
    with fp8blk.config(batch_invariant=True):
        whole = rows_function(slice(0, total))
        for m in counts:
            for start in {0, (total - m) // 3, total - m}:
                rows = slice(start, start + m)
                assert_same_bits(rows_function(rows), whole[rows], f"M {m} from row {start}")
    return whole


def batch_sizes(device):
    return (1, 8, 31, 32, 100, 257, *((513, 2050) if device == "cuda" else ()))


def test_repeated_launches_give_the_same_bits(device):
    a, w = random_pair((17, 512), (128, 512), device)
    first = fp8blk.gemm(*a[:2], *w[:2])
    assert_product(first, a.values, w.values)
    for _ in range(10):
        results = torch.stack([fp8blk.gemm(*a[:2], *w[:2]) for _ in range(1000)])
        assert_same_bits(results, first.expand_as(results))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16, 64, 300, 2048])
def test_split_and_persistent_kernels_repeat(m):
    x, w = (
        torch.randn(m, 7168, device="cuda").bfloat16(),
        random_operand(576, 7168, device="cuda", block_size=(128, 128)),
    )
    results = torch.stack([fp8blk.linear(x, *w[:2]) for _ in range(50)])
    assert_same_bits(results, results[:1].expand_as(results))


@pytest.mark.parametrize("m", [5, 300])
@pytest.mark.parametrize("op", OPS)
def test_every_op_repeats_and_leaves_its_inputs(device, op, m):
    call = example_call(op, device, m)
    before = {name: bits(value).clone() for name, value in call.items() if torch.is_tensor(value)}
    first, *later = (as_tuple(getattr(fp8blk, op)(**call)) for _ in range(3))
    for results in later:
        for got, expected in zip(results, first, strict=True):
            assert_same_bits(got, expected)
    for name, value in before.items():
        assert_same_bits(bits(call[name]), value, name)


@pytest.mark.parametrize("op", OPS)
def test_cpu_ignores_global_settings(op):
    call = example_call(op, "cpu", 70)
    expected = as_tuple(getattr(fp8blk, op)(**call))
    threads, precision = torch.get_num_threads(), torch.get_float32_matmul_precision()
    try:
        torch.set_num_threads(1)
        torch.set_default_dtype(torch.float64)
        torch.set_float32_matmul_precision("medium")
        with torch.autocast("cpu"), torch.device("meta"):
            results = as_tuple(getattr(fp8blk, op)(**call))
    finally:
        torch.set_num_threads(threads)
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision(precision)
    for got, want in zip(results, expected, strict=True):
        assert_same_bits(got, want)


@pytest.mark.parametrize(
    ("n", "k", "block_size"),
    [
        (128, 128, (128, 128)),
        (576, 4096, (128, 128)),
        (131, 1000, (1, 128)),
        (256, 512, (1, 32)),
        (200, 2048, (1, -1)),
    ],
    ids=str,
)
def test_gemm_and_linear_are_batch_invariant(device, n, k, block_size):
    counts = batch_sizes(device)
    a, w = random_pair((max(counts), k), (n, k), device, block_size)
    x, bias = torch.randn(max(counts), k, device=device), torch.randn(n, device=device)

    def gemm(rows):
        return fp8blk.gemm(
            a.codes[rows], a.scales[rows], *w[:2], bias, block_size=block_size, out_dtype=torch.float32
        )

    assert_product(assert_batch_invariant(gemm, counts), a.values, w.values, bias)

    def linear(dtype, rows):
        return fp8blk.linear(x[rows].to(dtype), *w[:2], bias, block_size=block_size)

    for dtype in (torch.float16, torch.float32):  # only 16-bit rows are quantized inside the GEMM
        assert_batch_invariant(functools.partial(linear, dtype), counts)


def test_expert_products_are_batch_invariant(device):
    counts = batch_sizes(device)
    a, w = random_pair((max(counts), 2048), (2, 192, 2048), device)

    def grouped(rows):
        offsets = torch.tensor([0, rows.stop - rows.start], dtype=torch.int32, device=device)
        return fp8blk.grouped_gemm(a.codes[rows], a.scales[rows], *w[:2], offsets, out_dtype=torch.float32)

    def masked(rows):
        m = rows.stop - rows.start
        operands = a.codes[rows].expand(2, m, -1), a.scales[rows].expand(2, m, -1), *w[:2]
        masked_m = torch.tensor([1, m], dtype=torch.int32, device=device)
        return fp8blk.masked_gemm(*operands, masked_m, expected_m=m, out_dtype=torch.float32)[1]

    for function in (grouped, masked):
        assert_product(assert_batch_invariant(function, counts), a.values, w.values[1])


def test_bmm_is_batch_invariant(device):
    counts = batch_sizes(device)
    a, w = random_pair((max(counts), 2, 2048), (2, 192, 2048), device)
    whole = assert_batch_invariant(
        lambda rows: fp8blk.bmm(a.codes[rows], a.scales[rows], *w[:2], out_dtype=torch.float32), counts
    )
    assert_product(whole[:, 1], a.values[:, 1], w.values[1])


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_moe_is_batch_invariant(device, activation):
    counts = batch_sizes(device)
    call = example_call("moe", device, max(counts))
    call["x"] = call["x"].float() / 16

    def moe(rows):
        per_token = {name: call[name][rows] for name in ("x", "topk_ids", "topk_weights")}
        return fp8blk.moe(**call | per_token, activation=activation)

    assert_batch_invariant(moe, counts)


@pytest.mark.parametrize("k", [202, 5120])
def test_fused_quantizers_are_batch_invariant(device, k):
    counts = batch_sizes(device)
    x = torch.randn(max(counts), k, device=device)
    assert_batch_invariant(lambda rows: fp8blk.silu_mul_quantize(x[rows])[1], counts)
    assert_batch_invariant(lambda rows: fp8blk.rms_norm_quantize(x[rows], x[0])[1], counts)
