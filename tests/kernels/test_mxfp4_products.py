"""The sm90 kernel for MXFP4 weights, in the products."""

import math

import pytest
import torch

import fp8blk
from support import oracle
from support.guard_bands import guarded
from support.mxfp4_weights import BLOCK, random_mxfp4
from support.operands import FLOATS, STRIDINGS, random_operand, restrided, spoil, stored_as

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("native_sm90")]

TOKENS = [1, 9, 31, 64, 90, 111, 128, 300]


def tokens(*shape, group=128):
    return random_operand(*shape, device="cuda", block_size=(1, group))


def weight(*shape, **keywords):
    return random_mxfp4(*shape, device="cuda", **keywords)


def checked(function, **arguments):
    return guarded(lambda **given: function(**given, block_size=BLOCK), arguments)


def gemm(a, w, function=fp8blk.gemm, **others):
    return checked(function, a=a.codes, a_scales=a.scales, w=w.codes, w_scales=w.scales, **others)


def quantized(x, **keywords):
    return oracle.values(*oracle.quantize(x, (1, 128), **keywords), (1, 128))


@pytest.mark.parametrize("m", TOKENS)
@pytest.mark.parametrize("group", [128, 32])
@pytest.mark.parametrize(("n", "k"), [(256, 128), (520, 4096), (77, 2880), (1000, 1190), (34000, 384)])
def test_gemm(m, n, k, group):
    a, w, bias = tokens(m, k, group=group), weight(n, k), torch.randn(n, device="cuda")
    oracle.assert_product(gemm(a, w), a.values, w.values)
    out_dtype = torch.float32 if m % 2 else torch.float16
    oracle.assert_product(gemm(a, w, bias=bias, out_dtype=out_dtype), a.values, w.values, bias)


@pytest.mark.parametrize("m", [5, 60, 96, 112, 1000])
@pytest.mark.parametrize("spread", [6, 12, 13, 120])
def test_each_weight_comes_out_exactly(m, spread):
    """Up to 6 exponents are all near the first, and 12 share a scale. Few SMs take wide tiles."""
    k, columns = 1024, torch.randint(1024, (m,), device="cuda")
    w = weight(600, k, exponents=(127 - spread // 2, 127 - spread // 2 + spread))
    x = torch.eye(k, device="cuda")[columns]
    for num_sms in (None, 2):
        with fp8blk.config(num_sms=num_sms):
            out = fp8blk.linear(x, *w[:2], block_size=BLOCK, scale_format="pow2")
        assert torch.equal(out.double(), w.values.T[columns])


@pytest.mark.parametrize("group", [128, 32])
def test_the_ends_of_the_exponents_range(group):
    w = weight(256, 256, exponents=(0, 253))
    codes = torch.eye(256, device="cuda").to(torch.float8_e4m3fn)
    scales = torch.ones(256, 256 // group, device="cuda")
    out = fp8blk.gemm(codes, scales, *w[:2], block_size=BLOCK, out_dtype=torch.float32)
    assert torch.equal(out.double(), w.values.T)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("m", "k"), [(1, 7168), (20, 2880), (700, 1190)])
def test_linear_gives_the_bits_of_quantize_and_gemm(dtype, m, k):
    x, w = torch.randn(m, k, device="cuda").to(dtype), weight(384, k)
    for scale_format in ("fp32", "pow2"):
        out = checked(fp8blk.linear, x=x, w=w.codes, w_scales=w.scales, scale_format=scale_format)
        oracle.assert_product(out, quantized(x, power_of_two=scale_format == "pow2"), w.values)
        a = fp8blk.quantize(x, scale_format=scale_format)
        oracle.assert_same_bits(out, fp8blk.gemm(*a, *w[:2], block_size=BLOCK, out_dtype=dtype))


def test_a_static_input_scale():
    x, w, scale = torch.randn(9, 320, device="cuda").bfloat16(), weight(64, 320), 2.0**-8
    out = fp8blk.linear(x, *w[:2], block_size=BLOCK, input_scale=torch.tensor(scale, device="cuda"))
    codes = oracle.nearest_codes(x.double() / scale).view(torch.float8_e4m3fn)
    oracle.assert_product(out, codes.double() * scale, w.values)


@pytest.mark.parametrize("striding", STRIDINGS)
@pytest.mark.parametrize("scale_dtype", [torch.float8_e8m0fnu, torch.int32])
def test_any_strides(striding, scale_dtype):
    x, w = torch.randn(40, 960, device="cuda").half(), weight(200, 960)
    scales = stored_as(torch.exp2(w.scales.float() - 127), scale_dtype)
    codes = restrided(w.codes, striding).view(torch.float4_e2m1fn_x2)
    out = fp8blk.linear(restrided(x, striding), codes, restrided(scales, striding), block_size=BLOCK)
    oracle.assert_product(out, quantized(x), w.values)


@pytest.mark.parametrize("group", [128, 32])
@pytest.mark.parametrize("most", [7, 50, 290])
def test_experts_products(group, most):
    experts, n, k = 37, 328, 640
    w, a = weight(experts, n, k), tokens(experts, most, k, group=group)
    batched = gemm(a._replace(codes=a.codes.transpose(0, 1), scales=a.scales.transpose(0, 1)), w, fp8blk.bmm)
    counts = torch.randint(most + 1, (experts,), dtype=torch.int32, device="cuda")
    counts[::5] = 0
    live = torch.arange(most, device="cuda") < counts[:, None]
    rows = a._replace(codes=oracle.bits(a.codes)[live].view(a.codes.dtype), scales=a.scales[live])
    grouped = gemm(rows, w, fp8blk.grouped_gemm, offsets=counts.cumsum(0).int()).split(counts.tolist())
    spoil(a, ~live)
    masked = gemm(a, w, fp8blk.masked_gemm, masked_m=counts, expected_m=most // 2)
    for e, count in enumerate(counts.tolist()):
        oracle.assert_product(batched[:, e], a.values[e], w.values[e], note="bmm")
        oracle.assert_product(grouped[e], a.values[e, :count], w.values[e], note="grouped")
        oracle.assert_product(masked[e, :count], a.values[e, :count], w.values[e], note="masked")


def test_counts_out_of_range_are_clamped():
    w, a = weight(3, 64, 256), tokens(3, 20, 256)
    counts = torch.tensor([-5, 1 << 30, 20], dtype=torch.int32, device="cuda")
    oracle.assert_product(gemm(a, w, fp8blk.masked_gemm, masked_m=counts)[1], a.values[1], w.values[1])
    gemm(tokens(20, 256), w, fp8blk.grouped_gemm, offsets=counts)


@pytest.mark.parametrize("group", [128, 32])
def test_batch_invariance(group):
    a, w = tokens(2100, 2048, group=group), weight(2100, 2048)
    w.scales[::150, ::23] -= 30  # so that some slabs stray, beside others that do not
    w.scales[70::300, 40] += 9
    with fp8blk.config(batch_invariant=True):
        whole = fp8blk.gemm(*a[:2], *w[:2], block_size=BLOCK, out_dtype=torch.float32)
        for m in TOKENS:
            part = fp8blk.gemm(a.codes[-m:], a.scales[-m:], *w[:2], block_size=BLOCK, out_dtype=torch.float32)
            oracle.assert_same_bits(part, whole[-m:], f"M {m}")


@pytest.mark.parametrize("m", [3, 40, 1000])
def test_replays_give_the_same_bits(m):
    x, w = torch.randn(m, 7168, device="cuda").bfloat16(), weight(1024, 7168)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = [fp8blk.linear(x, *w[:2], block_size=BLOCK) for _ in range(20)]
    for _ in range(5):
        x.normal_()
        graph.replay()
        oracle.assert_product(outs[0], quantized(x), w.values)
        assert all(torch.equal(out, outs[0]) for out in outs)


@pytest.mark.parametrize("m", [6, 200])
def test_nan_stays_in_its_row_and_column(m):
    x, w = torch.randn(m, 4096, device="cuda").bfloat16(), weight(130, 4096)
    clean = fp8blk.linear(x, *w[:2], block_size=BLOCK)
    x[1, 5], x[4, 4000], w.scales[129, 77] = math.nan, math.inf, 255
    out = fp8blk.linear(x, *w[:2], block_size=BLOCK)
    spoiled = torch.zeros_like(out, dtype=torch.bool)
    spoiled[[1, 4]], spoiled[:, 129] = True, True
    assert torch.equal(out.isfinite(), ~spoiled)
    assert torch.equal(out[:, :128][~spoiled[:, :128]], clean[:, :128][~spoiled[:, :128]])
