"""MXFP8, which an sm90 GPU multiplies as bf16: every path of that kernel, and the values that bf16 lacks."""

import itertools
import math

import pytest
import torch

import fp8blk
from fp8blk._library import describe_plan
from support import oracle
from support.guard_bands import guarded
from support.operands import (
    FLOATS,
    FP8,
    STRIDINGS,
    hard_values,
    random_codes,
    random_operand,
    restrided,
    stored_as,
)
from support.oracle import assert_product, assert_same_bits, bits
from support.planned_cases import H100, cases_by_path

MX = (1, 32)
EXPONENT_DTYPES = (torch.uint8, torch.float8_e8m0fnu, torch.int32)
ROWS = (1, 19, 70, 300)


def operand(*shape, device, scale_dtype=torch.uint8, block_size=MX):
    return random_operand(*shape, device=device, block_size=block_size, scale_dtype=scale_dtype)


def gemm(a, w, bias=None, out_dtype=torch.float32):
    return fp8blk.gemm(*a[:2], *w[:2], bias, block_size=MX, out_dtype=out_dtype)


def linear(x, w, bias=None, scale_format="ue8m0"):
    return fp8blk.linear(x, *w[:2], bias, block_size=MX, scale_format=scale_format)


def quantized_values(x):
    return oracle.values(*oracle.quantize(x, MX, power_of_two=True), MX)


def with_exponents(codes, exponents):
    return codes, exponents.to(torch.uint8), oracle.values(codes, torch.exp2(exponents.double() - 127), MX)


def assert_same_values(got, expected, note=""):
    torch.testing.assert_close(
        got, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{note}: {text}"
    )


@pytest.mark.gpu
@pytest.mark.parametrize("part", range(3))
def test_every_path(part):
    """The smallest problems that take each path, between guard bands."""
    paths = cases_by_path(torch.cuda.current_device())
    cases = [(path, case) for path, cases in paths.items() for case in cases if case.block_size == MX]
    assert cases
    for (path, case), scale_dtype in zip(cases[part::3], itertools.cycle(EXPONENT_DTYPES)):
        w = operand(case.n, case.k, device="cuda", scale_dtype=scale_dtype)
        x, bias = torch.randn(case.m, case.k, device="cuda").bfloat16(), torch.randn(case.n, device="cuda")
        a, a_scales = fp8blk.quantize(x, 32, scale_format="ue8m0")
        weight = {"w": w.codes, "w_scales": w.scales, "bias": bias, "block_size": MX}
        with fp8blk.config(num_sms=case.num_sms):
            out = guarded(fp8blk.linear, {"x": x, "scale_format": "ue8m0"} | weight)
            assert_same_bits(guarded(fp8blk.gemm, {"a": a, "a_scales": a_scales} | weight), out, path)
        assert_product(out, quantized_values(x), w.values, bias, f"{path}, {case}")


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k"), [(576, 7168), (2112, 7168), (7168, 2048), (32768, 512), (2880, 2880)])
def test_model_shapes(n, k):
    w = operand(n, k, device="cuda")
    for m in (1, 16, 32, 100, 513, 4096 if n < 8192 else 1025):
        x = torch.randn(m, k, device="cuda").bfloat16()
        out = linear(x, w)
        assert_product(out, quantized_values(x), w.values, note=f"M {m}")
        assert_same_bits(linear(x, w, scale_format="pow2"), out)


@pytest.mark.parametrize(("n", "k"), [(1, 1), (131, 203), (200, 576), (72, 1096)])
def test_ragged_shapes(device, n, k):
    for m, dtype, scale_dtype in zip(
        ROWS * 2, itertools.cycle(FLOATS), itertools.cycle(EXPONENT_DTYPES[::-1])
    ):
        a, w = (operand(rows, k, device=device, scale_dtype=scale_dtype) for rows in (m, n))
        bias, x = torch.randn(n, device=device).to(dtype), torch.randn(m, k, device=device).to(dtype)
        assert_product(gemm(a, w, bias, dtype), a.values, w.values, bias, f"gemm, M {m} {dtype}")
        assert_product(linear(x, w, bias), quantized_values(x), w.values, bias, f"linear, M {m} {dtype}")


@pytest.mark.parametrize("striding", STRIDINGS)
def test_strides(device, striding):
    for m, scale_dtype in itertools.product((5, 150), (torch.uint8, torch.int32)):
        a, w = (operand(rows, 600, device=device, scale_dtype=scale_dtype) for rows in (m, 136))
        x = torch.randn(m, 600, device=device).bfloat16()
        other_a, other_w = ([restrided(tensor, striding) for tensor in side[:2]] for side in (a, w))
        assert_same_bits(gemm(other_a, other_w), gemm(a, w))
        assert_same_bits(linear(restrided(x, striding), other_w), linear(x, w))


@pytest.mark.parametrize("block_size", [MX, (32, 32), (48, 32), (-1, 32)], ids=str)
def test_stacks_and_taller_blocks(device, block_size):
    for t, scale_dtype in zip(ROWS, itertools.cycle(EXPONENT_DTYPES)):
        w = operand(3, 136, 328, device=device, scale_dtype=scale_dtype, block_size=block_size)
        x, bias = torch.randn(t, 3, 328, device=device).bfloat16(), torch.randn(3, 136, device=device)
        out = fp8blk.linear(x, *w[:2], bias, block_size=block_size, scale_format="ue8m0")
        a = fp8blk.quantize(x, 32, scale_format="ue8m0")
        assert_same_bits(fp8blk.bmm(*a, *w[:2], bias, block_size=block_size), out)
        for g in range(3):
            assert_product(out[:, g], quantized_values(x[:, g]), w.values[g], bias[g], f"T {t}, matrix {g}")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_linear_equals_quantize_then_gemm(device, dtype):
    for m, (n, k) in itertools.product((16, 30, 100, 300), [(192, 1152), (131, 203)]):
        x, w = hard_values(m, k, dtype).to(device), operand(n, k, device=device)
        a = fp8blk.quantize(x, 32, scale_format="ue8m0")
        assert_same_values(linear(x, w), gemm(a, w, out_dtype=dtype), f"M {m} N {n}")


@pytest.mark.parametrize("m", [16, 2048])
def test_linear_quantizes_every_bf16_value_as_quantize_does(device, m):
    """An identity weight gives the tokens back. Values meet an amax near their own, and a random one."""
    values = torch.arange(-(2**15), 2**15, dtype=torch.int32).short().view(torch.bfloat16)
    values = values[values.abs() < 2.0**127]
    near = values[(torch.arange(len(values)) + torch.randn(len(values)) * 700).argsort()]
    rows = torch.cat([values, near, values[torch.randperm(len(values))]]).view(-1, 256).to(device)
    identity = with_exponents(torch.eye(256, device=device).to(FP8), torch.full((256, 8), 127, device=device))
    out = torch.cat([linear(x, identity) for x in rows.split(m)])
    assert_same_values(out.double(), quantized_values(rows))


@pytest.mark.parametrize("m", [4, 150])
def test_every_code_times_every_scale(device, m):
    """A scale meets one that cancels it, so every result is a code."""
    codes = torch.arange(256, dtype=torch.uint8, device=device).view(FP8)
    codes = codes[~codes.float().isnan()]
    every, picks = codes[:, None].expand(-1, 32).contiguous(), torch.eye(32, device=device)[[0] * m].to(FP8)
    expected = codes.float().expand(m, -1)
    for byte in (0, 1, 2, 3, 10, 22, 23, 127, 231, 232, 243, 244, 247, 251, 252, 254):
        own = with_exponents(every, torch.full((len(every), 1), byte, device=device))
        other = with_exponents(picks, torch.full((m, 1), 254 - byte, device=device))
        assert_same_values(gemm(other, own), expected, f"weight scale {byte}")
        assert_same_values(gemm(own, other), expected.T, f"token scale {byte}")


@pytest.mark.parametrize("m", [4, 150, 2048])
def test_the_least_weights_are_exact(device, m):
    """Upconverted, they are subnormal."""
    codes = torch.arange(127, dtype=torch.uint8, device=device).view(FP8)[:126]
    x = torch.zeros(m, 32, device=device).bfloat16().index_fill(1, torch.tensor(5, device=device), 2.0**100)
    for byte in range(4):
        w = with_exponents(
            codes[:, None].expand(-1, 32).contiguous(), torch.full((126, 1), byte, device=device)
        )
        assert_same_values(linear(x, w).double(), (codes.double() * 2.0 ** (byte - 27)).expand(m, -1))


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("m", [5, 150])
def test_extreme_scales_that_cancel(device, m, out_dtype):
    n, k = 72, 1056
    along_k = torch.tensor([0, 254, 127, 1, 250, 9, 240], device=device).repeat(5)[: k // 32]
    a = with_exponents(random_codes(m, k, device=device), along_k.expand(m, -1))
    w = with_exponents(random_codes(n, k, device=device), (254 - along_k).expand(n, -1))
    bias, plain = torch.randn(n, device=device) * 1e5, [side[0].double() for side in (a, w)]
    assert_product(gemm(a, w, bias, out_dtype), *plain, bias)


def test_tiny_and_huge_tokens(device):
    ones = torch.ones(8, 128, device=device).to(FP8)
    tiny = fp8blk.quantize(torch.full((4, 128), 2.0**-120, device=device), 32, scale_format="ue8m0", eps=0)
    assert (gemm(tiny, with_exponents(ones, torch.full((8, 4), 127, device=device))) == 2.0**-113).all()
    # The largest bf16 rounds up to 2^128.
    huge = torch.full((4, 128), torch.finfo(torch.bfloat16).max, device=device).bfloat16()
    assert (linear(huge, with_exponents(ones, torch.zeros(8, 4, device=device))) == 256).all()


@pytest.mark.parametrize("m", [5, 150])
def test_what_is_not_finite_touches_nothing_else(device, m):
    a, w = operand(m, 1096, device=device), operand(136, 1096, device=device)
    x = torch.randn(m, 1096, device=device).bfloat16()
    clean = torch.stack([gemm(a, w, out_dtype=x.dtype), linear(x, w)])
    bits(a.codes)[1, 1095], a.scales[3, 20], x[1, 1095], x[3, 700] = 0x7F, 255, math.nan, -math.inf
    bits(w.codes)[9, 5], w.scales[130, 34] = 0xFF, 255
    clean[:, [1, 3]] = clean[:, :, [9, 130]] = math.nan
    assert_same_values(torch.stack([gemm(a, w, out_dtype=x.dtype), linear(x, w)]), clean)


def test_spare_bytes_are_ignored(device):
    a, w = (operand(rows, 32 * 5, device=device) for rows in (20, 72))
    dirty = [(side.codes, stored_as(torch.exp2(side.scales.float() - 127), torch.int32)) for side in (a, w)]
    assert_same_bits(gemm(*dirty), gemm(a, w))


def test_batch_invariance(device):
    x, w = torch.randn(1100, 1088, device=device).bfloat16(), operand(200, 1088, device=device)
    a = fp8blk.quantize(x, 32, scale_format="ue8m0")
    with fp8blk.config(batch_invariant=True):
        sums, results = gemm(a, w), linear(x, w)
        for rows in (slice(7, 8), slice(3, 34), slice(40, 104), slice(1, 258)):
            assert_same_bits(gemm([tensor[rows] for tensor in a], w), sums[rows])
            assert_same_bits(linear(x[rows], w), results[rows])


@pytest.mark.gpu
@pytest.mark.parametrize("block_size", [MX, (32, 32)], ids=str)
def test_many_tokens_and_few_weights(block_size):
    """There `linear` upconverts the weights in a pass, and `gemm` the tokens."""
    t, n, k = 2040, 572, 4120
    assert "weights upconverted first" in describe_plan(2 * t, n, k, MX, True, H100)
    x = hard_values(2 * t, k, torch.bfloat16).cuda().view(t, 2, k)
    w = operand(2, n, k, device="cuda", block_size=block_size)
    bits(w.codes)[0, 9, 5], w.scales[1, 3, 7], w.scales[1, 0, :] = 0xFF, 0, 1
    for dtype in FLOATS:
        bias = torch.randn(2, n, device="cuda").to(dtype)
        out = fp8blk.linear(x, *w[:2], bias, block_size=block_size, scale_format="ue8m0")
        a = fp8blk.quantize(x, 32, scale_format="ue8m0")
        assert_same_values(out, fp8blk.bmm(*a, *w[:2], bias, block_size=block_size))
        assert_product(out[8:, 0, 10:], quantized_values(x[8:, 0]), w.values[0, 10:], bias[0, 10:])


@pytest.mark.gpu
@pytest.mark.parametrize("num_sms", [None, 6])
@pytest.mark.parametrize(("m", "n", "k"), [(4090, 2112, 2064), (2041, 4090, 4608), (9001, 4096, 2048)])
def test_tokens_upconverted_beside_the_product(m, n, k, num_sms):
    """Each call's tokens differ, so one that read a piece too early would meet those of the last."""
    w = operand(n, k, device="cuda")
    xs = [
        hard_values(m, k, torch.bfloat16).cuda(),
        *torch.randn(3, m, k + 8, device="cuda").bfloat16()[..., :k],
    ]
    with fp8blk.config(num_sms=num_sms):
        assert "upconverting tokens beside" in describe_plan(m, n, k, MX, True, H100)
        for x, out in zip(xs, [linear(x, w) for x in xs], strict=True):
            a = fp8blk.quantize(x, 32, scale_format="ue8m0")
            assert_same_values(out, gemm(a, w, out_dtype=x.dtype))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "n", "k"), [(17, 576, 7168), (128, 2112, 2048), (2000, 3000, 512), (2048, 4096, 4096)]
)
def test_the_same_bits_each_time(m, n, k):
    x, w = torch.randn(m, k, device="cuda").bfloat16(), operand(n, k, device="cuda")
    first, differences = bits(linear(x, w)), torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(50):
        for out in [linear(x, w) for _ in range(8)]:
            differences += (bits(out) != first).sum()
    assert differences == 0
