"""The sm90 kernels for MXFP4 weights, in the products."""

import math

import pytest
import torch

import fp8blk
from support import oracle
from support.example_calls import raw
from support.guard_bands import guarded
from support.mxfp4_weights import BLOCK, mxfp4_values, random_mxfp4
from support.operands import FLOATS, STRIDINGS, random_operand, restrided, spoil, stored_as

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("native_sm90")]

TOKENS = [1, 9, 31, 64, 90, 111, 128, 300]

# Rows and settings that take a dense product of some hundred weights to each kernel.
KERNELS = {
    "decode, few rows": (6, {}),
    "decode": (200, {"num_sms": 12}),
    "prefill": (1000, {"num_sms": 2}),
    "general": (200, {"batch_invariant": True}),
}


@pytest.fixture(params=KERNELS)
def rows(request):
    count, settings = KERNELS[request.param]
    with fp8blk.config(**settings):
        yield count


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


@pytest.mark.parametrize("m", [2, 16, 32, 60, 128, 250, 1100])
@pytest.mark.parametrize(("n", "k"), [(4096, 7168), (24576, 1536), (2050, 14336)])
def test_layers_of_real_size(m, n, k):
    """Their rings of stages go round, and their sums wait where the stages were."""
    x, w, bias = torch.randn(m, k, device="cuda").bfloat16(), weight(n, k), torch.randn(n, device="cuda")
    out = checked(fp8blk.linear, x=x, w=w.codes, w_scales=w.scales, bias=bias)
    oracle.assert_product(out, quantized(x), w.values, bias)
    oracle.assert_same_bits(out, fp8blk.gemm(*fp8blk.quantize(x), *w[:2], bias, block_size=BLOCK))


@pytest.mark.parametrize("m", [1, 40, 128, 130])
@pytest.mark.parametrize(("n", "k"), [(36860, 4096), (32768, 512), (150_000, 256)])
def test_more_tiles_than_the_gpu_holds(m, n, k):
    x, w, bias = torch.randn(m, k, device="cuda").bfloat16(), weight(n, k), torch.randn(n, device="cuda")
    out = checked(fp8blk.linear, x=x, w=w.codes, w_scales=w.scales, bias=bias)
    oracle.assert_product(out, quantized(x), w.values, bias)


@pytest.mark.parametrize("m", [1, 7, 15, 29, 63, 97])
@pytest.mark.parametrize(("n", "k"), [(64, 3972), (190, 1664), (388, 9216)])
def test_every_cut_of_k_adds_the_bias_once(m, n, k):
    """The number of SMs decides how K is cut, within CTAs and among them."""
    x, w, bias = torch.randn(m, k, device="cuda").half(), weight(n, k), torch.randn(n, device="cuda")
    for num_sms in (3, 4, 6, 8, 14, 21, 35, None):
        with fp8blk.config(num_sms=num_sms):
            out = checked(fp8blk.linear, x=x, w=w.codes, w_scales=w.scales, bias=bias)
        oracle.assert_product(out, quantized(x), w.values, bias, note=f"{num_sms} SMs")


@pytest.mark.parametrize("group", [128, 32])
def test_the_ends_of_the_exponents_range(rows, group):
    w, columns = weight(256, 1024, exponents=(0, 253)), torch.randint(1024, (rows,), device="cuda")
    codes = torch.eye(1024, device="cuda")[columns].to(torch.float8_e4m3fn)
    scales = torch.ones(rows, 1024 // group, device="cuda")
    out = fp8blk.gemm(codes, scales, *w[:2], block_size=BLOCK, out_dtype=torch.float32)
    assert torch.equal(out.double(), w.values.T[columns])


@pytest.mark.parametrize(("size", "exponent"), [(1e37, 2), (1e37, 100), (1e-9, 240)])
def test_tokens_and_weights_whose_sizes_cancel(rows, size, exponent):
    x = torch.randn(rows, 2048, device="cuda").bfloat16()
    x[:: 2 if size > 1 else 1] *= size
    w = weight(300, 2048, exponents=(exponent, exponent + 3))
    out, large = fp8blk.linear(x, *w[:2], block_size=BLOCK), slice(None, None, 2)
    oracle.assert_product(out[large], quantized(x)[large], w.values)
    given = fp8blk.gemm(*fp8blk.quantize(x), *w[:2], block_size=BLOCK)
    oracle.assert_product(given[large], quantized(x)[large], w.values)


@pytest.mark.parametrize("n", [600, 1027])
def test_thousands_of_rows(n):
    """The FP8 kernel takes them, but for the weights whose exponents its blocks cannot hold."""
    x, (codes, scales, _) = torch.randn(6100, 2080, device="cuda").bfloat16(), weight(n, 2080)
    codes[::7, :16], scales[::7, 0], scales[20, 9] = 0x88, 0, 255
    bias, sizes = torch.randn(n, device="cuda"), torch.ones(n, device="cuda")
    for small in ([], [300, n - 1]):
        scales[small, 1:] -= 30
        sizes[small], bias[small] = 2.0**30, 0
        out = checked(fp8blk.linear, x=x, w=codes, w_scales=scales, bias=bias)
        assert out[:, 20].isnan().all()
        values = mxfp4_values(codes, scales) * sizes[:, None]
        oracle.assert_product((out * sizes.bfloat16())[:, 21:], quantized(x), values[21:], bias[21:])
        oracle.assert_product(out[:, :20], quantized(x), values[:20], bias[:20])


def test_tiny_given_scales(rows):
    a, w = tokens(rows, 2048), weight(300, 2048, exponents=(235, 238))
    out = fp8blk.gemm(a.codes, a.scales * 2.0**-108, *w[:2], block_size=BLOCK)
    oracle.assert_product(out, a.values * 2.0**-108, w.values)


def test_groups_of_zeros_and_rows_of_other_sizes(rows):
    """Quantizers give a group of zeros the least exponent, and a dead neuron is far smaller than the rest."""
    x, (codes, scales, _) = torch.randn(rows, 2880, device="cuda").bfloat16(), weight(300, 2880)
    codes[::7, :16], scales[::7, 0], codes[130:, 640:704], scales[130:, 40:44] = 0x88, 0, 0, 0
    scales[5::64, 1:40] -= 30
    scales[5::64, 44:] -= 30
    out = fp8blk.linear(x, codes, scales, block_size=BLOCK)
    sizes = torch.where(torch.arange(300, device="cuda") % 64 == 5, 2.0**30, 1)
    oracle.assert_product(out * sizes.bfloat16(), quantized(x), mxfp4_values(codes, scales) * sizes[:, None])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("m", "k"), [(1, 7168), (20, 2880), (700, 1190)])
def test_linear_gives_the_bits_of_quantize_and_gemm(dtype, m, k):
    x, w = torch.randn(m, k, device="cuda").to(dtype), weight(384, k)
    for scale_format in ("fp32", "pow2"):
        out = checked(fp8blk.linear, x=x, w=w.codes, w_scales=w.scales, scale_format=scale_format)
        oracle.assert_product(out, quantized(x, power_of_two=scale_format == "pow2"), w.values)
        a = fp8blk.quantize(x, scale_format=scale_format)
        oracle.assert_same_bits(out, fp8blk.gemm(*a, *w[:2], block_size=BLOCK, out_dtype=dtype))


def test_a_static_input_scale(rows):
    x, w, scale = torch.randn(rows, 1088, device="cuda").bfloat16(), weight(300, 1088), 2.0**-8
    out = fp8blk.linear(x, *w[:2], block_size=BLOCK, input_scale=torch.tensor(scale, device="cuda"))
    codes = oracle.nearest_codes(x.double() / scale).view(torch.float8_e4m3fn)
    oracle.assert_product(out, codes.double() * scale, w.values)


@pytest.mark.parametrize("striding", STRIDINGS)
@pytest.mark.parametrize("scale_dtype", [torch.float8_e8m0fnu, torch.int32])
def test_any_strides(rows, striding, scale_dtype):
    x, w = torch.randn(rows, 960, device="cuda").half(), weight(200, 960)
    scales = stored_as(torch.exp2(w.scales.float() - 127), scale_dtype)
    codes = restrided(w.codes, striding).view(torch.float4_e2m1fn_x2)
    out = fp8blk.linear(restrided(x, striding), codes, restrided(scales, striding), block_size=BLOCK)
    oracle.assert_product(out, quantized(x), w.values)


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.uint8])
@pytest.mark.parametrize("layout", ["contiguous", "tma"])
def test_any_scales_of_the_tokens(rows, scale_dtype, layout):
    a = random_operand(rows, 1190, device="cuda", block_size=(1, 128), scale_dtype=scale_dtype)
    w = weight(301, 1190)
    oracle.assert_product(gemm(a._replace(scales=restrided(a.scales, layout)), w), a.values, w.values)


def test_a_stack_of_weights(rows):
    x, w = torch.randn(rows, 2, 1024, device="cuda").half(), weight(2, 136, 1024)
    bias = torch.randn(2, 136, device="cuda")
    out = checked(fp8blk.linear, x=x, w=w.codes, w_scales=w.scales, bias=bias)
    for e in range(2):
        oracle.assert_product(out[:, e], quantized(x[:, e]), w.values[e], bias[e])


@pytest.mark.parametrize(("group", "most"), [(128, 7), (128, 50), (128, 290), (128, 900), (32, 7), (32, 290)])
def test_experts_products(group, most):
    experts, n, k = 37, 456, 1152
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


@pytest.mark.parametrize("m", [20, 4000])
def test_counts_out_of_range_are_clamped(m):
    w, a = weight(4, 256, 1024), tokens(4, m, 1024)
    counts = torch.tensor([-5, 1 << 30, 0, m], dtype=torch.int32, device="cuda")
    with fp8blk.config(num_sms=2):
        out = gemm(a, w, fp8blk.masked_gemm, masked_m=counts, expected_m=m)
        gemm(tokens(m, 1024), w, fp8blk.grouped_gemm, offsets=counts)
    oracle.assert_product(out[1], a.values[1], w.values[1])


@pytest.mark.parametrize("ids", ["in runs", "alternating"])
def test_rows_that_name_their_experts(rows, ids):
    a, w = tokens(rows, 1024), weight(2, 256, 1024)
    places = torch.arange(rows, dtype=torch.int32, device="cuda")
    layout = places % 3 - 1 if ids == "alternating" else places * 2 // rows
    out = torch.full((rows, 256), math.nan, dtype=torch.bfloat16, device="cuda")
    raw("_padded_gemm_into")(out, *a[:2], *w[:2], layout, None, True, None, block_size=BLOCK)
    assert not out[layout < 0].any()
    for e in range(2):
        oracle.assert_product(out[layout == e], a.values[layout == e], w.values[e])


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


def test_nan_stays_in_its_row_and_column(rows):
    x, w = torch.randn(rows, 4096, device="cuda").bfloat16(), weight(130, 4096)
    clean = fp8blk.linear(x, *w[:2], block_size=BLOCK)
    x[1, 5], x[4, 4000], w.scales[129, 77] = math.nan, math.inf, 255
    out = fp8blk.linear(x, *w[:2], block_size=BLOCK)
    spoiled = torch.zeros_like(out, dtype=torch.bool)
    spoiled[[1, 4]], spoiled[:, 129] = True, True
    assert torch.equal(out.isfinite(), ~spoiled)
    assert torch.equal(out[:, :128][~spoiled[:, :128]], clean[:, :128][~spoiled[:, :128]])
