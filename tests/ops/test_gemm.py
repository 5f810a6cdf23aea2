import itertools
import math

import pytest
import torch

import fp8blk
from support.operands import (
    FLOATS,
    SCALE_DTYPES,
    STRIDINGS,
    ones,
    random_pair,
    restrided,
    spoil_next_result,
    stored_as,
    unit,
    unit_weight,
)
from support.oracle import assert_product, assert_same_bits, bits

# One M for each of the decode, mid-size and large kernels.
BANDS = (5, 100, 700)
BLOCK_SIZES = [
    (1, 128),
    (1, 32),
    (32, 32),
    (64, 128),
    (128, 64),
    (1, -1),
    (-1, -1),
    (256, 256),
    (48, 96),
    (3, 160),
]


def check(
    m,
    n,
    k,
    device,
    block_size=(128, 128),
    scale_dtypes=(torch.float32,) * 2,
    bias=None,
    out_dtype=torch.bfloat16,
):
    a, w = random_pair((m, k), (n, k), device, block_size, scale_dtypes)
    spoil_next_result(m, n, dtype=out_dtype, device=device)
    out = fp8blk.gemm(*a[:2], *w[:2], bias, block_size=block_size, out_dtype=out_dtype)
    assert out.dtype == out_dtype and out.is_contiguous()
    assert_product(
        out, a.values, w.values, bias, f"M {m} N {n} K {k} {block_size} {scale_dtypes} {out_dtype}"
    )


@pytest.fixture(params=["native", "cutlass"])
def backend(request):
    with fp8blk.config(backend=request.param):
        yield


def test_scale_is_not_rounded(device, backend):
    w_scales = torch.tensor([[0.75]], device=device)
    assert (fp8blk.gemm(*unit(4, 128, device=device), ones(128, 128, device=device), w_scales) == 96).all()


def test_each_block_has_its_own_scale(device, backend):
    w_scales = torch.tensor([[1.0, 2, 4], [8, 16, 32]], device=device)
    out = fp8blk.gemm(*unit(16, 384, device=device), ones(256, 384, device=device), w_scales)
    assert out.tolist() == [[896] * 128 + [7168] * 128] * 16


def test_short_last_block_row(device, backend):
    w_scales = torch.tensor([[2.0**i] * 2 for i in range(5)], device=device)
    out = fp8blk.gemm(*unit(4, 256, device=device), ones(576, 256, device=device), w_scales)
    assert out.tolist() == [[256 << n // 128 for n in range(576)]] * 4


def test_nan_in_the_scales_padding(device, backend):
    a, a_scales = unit(5, 640, device=device)
    assert (fp8blk.gemm(a, restrided(a_scales, "tma"), *unit_weight(128, 640, device=device)) == 640).all()


def test_mxfp8_spare_bytes(device):
    (a, a_scales), (w, w_scales) = (unit(rows, 576, device=device, block_size=(1, 32)) for rows in (4, 128))
    a_scales, w_scales = stored_as(a_scales, torch.int32), stored_as(w_scales, torch.int32)
    assert (fp8blk.gemm(a, a_scales, w, w_scales, block_size=(1, 32)) == 576).all()


@pytest.mark.parametrize("dtype", SCALE_DTYPES, ids=str)
def test_half_in_every_storage(device, backend, dtype):
    w_scales = stored_as(torch.tensor([[0.5]], device=device), dtype, rows=128, bn=128)
    assert (fp8blk.gemm(*unit(4, 128, device=device), ones(128, 128, device=device), w_scales) == 64).all()


def test_shards_that_cut_a_block(device):
    w, halves = ones(128, 384, device=device), torch.tensor([[1.0, 1, 2, 2, 4, 4]], device=device)
    a, a_scales = unit(4, 192, device=device, block_size=(1, 64))
    for shard, scales, expected in zip(w.chunk(2, 1), halves.chunk(2, 1), (256, 640), strict=True):
        assert (fp8blk.gemm(a, a_scales, shard, scales, block_size=(128, 64)) == expected).all()


def test_least_and_nan_exponent_bytes(device):
    a_scales = torch.tensor([[0], [255]], dtype=torch.uint8, device=device)
    w_scales = torch.tensor([[254]], dtype=torch.uint8, device=device)
    out = fp8blk.gemm(ones(2, 128, device=device), a_scales, ones(128, 128, device=device), w_scales)
    assert (out[0] == 128).all() and out[1].isnan().all()


def test_bias_is_added_before_rounding(device, backend):
    w_scales = torch.tensor([[2 + 2.0**-7]], device=device)  # the product is 257, which bf16 cannot hold
    bias = torch.full((128,), -256.0, device=device)
    assert (
        fp8blk.gemm(*unit(4, 128, device=device), ones(128, 128, device=device), w_scales, bias) == 1
    ).all()


@pytest.mark.parametrize("m", [4, 300])
@pytest.mark.parametrize("block_size", [(128, 128), (1, -1)], ids=str)
def test_long_sums_are_promoted(device, m, block_size):
    """A 14-bit accumulator that holds the first product would lose all of the later ones."""
    a, a_scales = unit(m, 8192, device=device, block_size=(1, block_size[1]))
    w, w_scales = unit(128, 8192, device=device, block_size=block_size)
    bits(a)[:, 1:128] = 0
    bits(a)[:, 0] = bits(w)[:, 0] = 0x7E
    out = fp8blk.gemm(a, a_scales, w, w_scales, block_size=block_size, out_dtype=torch.float32)
    assert (out == 448 * 448 + 8192 - 128).all()


@pytest.mark.parametrize(
    ("n", "k"), [(1, 1), (8, 16), (127, 129), (192, 576), (576, 200), (1001, 1000), (130, 48)]
)
def test_ragged_shapes(device, backend, n, k):
    for m, out_dtype in zip([1, 3, 17, 33, 65, 129, 257, 515], itertools.cycle(FLOATS)):
        check(m, n, k, device, out_dtype=out_dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("n", "k"),
    [
        (576, 7168),
        (2112, 7168),
        (7168, 2048),
        (24576, 1536),
        (32768, 512),
        (4096, 192),
        (128, 16384),
        (5121, 3208),
    ],
)
@pytest.mark.parametrize(
    "rows",
    [
        (1, 2, 7, 8, 9, 16, 17, 24, 31, 32),
        (33, 48, 63, 64, 65, 96, 128, 129, 200, 256, 257, 512),
        (777, 1025, 4099),
    ],
    ids=["decode", "mid", "large"],
)
def test_model_shapes(n, k, rows):
    a, w = random_pair((max(rows), k), (n, k), "cuda")
    for m in rows:
        if m * n <= 2**25:  # the oracle takes several float64 copies of the result
            a_scales = restrided(a.scales[:m], "tma")
            spoil_next_result(m, n, dtype=torch.bfloat16, device="cuda")
            assert_product(fp8blk.gemm(a.codes[:m], a_scales, *w[:2]), a.values[:m], w.values, note=f"M {m}")


@pytest.mark.gpu
def test_every_small_m():
    a, w = random_pair((300, 1152), (704, 1152), "cuda")
    for m in range(1, 301):
        spoil_next_result(m, 704, dtype=torch.bfloat16, device="cuda")
        assert_product(fp8blk.gemm(a.codes[:m], a.scales[:m], *w[:2]), a.values[:m], w.values, note=f"M {m}")


def test_accuracy_on_a_long_k(device, backend):
    for out_dtype in FLOATS:
        check(64, 256, 7168, device, out_dtype=out_dtype)


@pytest.mark.parametrize("m", BANDS)
@pytest.mark.parametrize("block_size", BLOCK_SIZES, ids=str)
def test_block_sizes(device, block_size, m):
    check(m, 320, 1088, device, block_size)
    check(m, 131, 203, device, block_size, (torch.int32,) * 2, out_dtype=torch.float32)


@pytest.mark.parametrize("block_size", [(1, 1), (5, 7), (128, 200)], ids=str)
def test_cpu_takes_any_block_size(block_size):
    check(9, 130, 450, "cpu", block_size, out_dtype=torch.float32)


@pytest.mark.parametrize("m", BANDS)
@pytest.mark.parametrize("block_size", [(128, 128), (1, 128)], ids=str)
def test_scale_dtypes(device, backend, block_size, m):
    for scale_dtypes in zip(SCALE_DTYPES, SCALE_DTYPES[1:] + SCALE_DTYPES[:1], strict=True):
        check(m, 200, 640, device, block_size, scale_dtypes)


@pytest.mark.parametrize("m", BANDS)
@pytest.mark.parametrize("n", [256, 131])
def test_bias_and_output_dtypes(device, backend, m, n):
    for bias_dtype, out_dtype in itertools.product(FLOATS, FLOATS):
        check(
            m, n, 256, device, bias=(torch.randn(n, device=device) * 20).to(bias_dtype), out_dtype=out_dtype
        )


@pytest.mark.parametrize("m", BANDS)
@pytest.mark.parametrize("striding", STRIDINGS)
def test_strides(device, backend, striding, m):
    for k in (384, 200):
        a, w = random_pair((m, k), (200, k), device)
        arguments = [*a[:2], *w[:2], torch.randn(200, device=device)]
        for index, name in enumerate(["a", "a_scales", "w", "w_scales", "bias"]):
            strided = [restrided(t, striding) if i == index else t for i, t in enumerate(arguments)]
            spoil_next_result(m, 200, dtype=torch.bfloat16, device=device)
            assert_product(fp8blk.gemm(*strided), a.values, w.values, arguments[4], f"K {k}, {name}")


@pytest.mark.parametrize("m", BANDS)
def test_broadcast_operands(device, backend, m):
    half = torch.tensor(0.5, device=device)
    a, w = ones(1, 256, device=device).expand(m, 256), ones(1, 1, device=device).expand(200, 256)
    assert (fp8blk.gemm(a, half.expand(m, 2), w, half.expand(2, 2), half.expand(200)) == 64.5).all()


@pytest.mark.parametrize(("m", "n", "k"), [(0, 128, 128), (4, 0, 128), (4, 130, 0), (0, 0, 0)])
def test_empty(device, backend, m, n, k):
    for block_size in [(128, 128), (1, 128)]:
        check(m, n, k, device, block_size)
        check(m, n, k, device, block_size, bias=torch.randn(n, device=device))


def test_k_of_zero_ignores_its_scales(device):
    nan = torch.full((1, 1), math.nan, device=device)
    out = fp8blk.gemm(
        ones(4, 0, device=device), nan.expand(4, 1), ones(8, 0, device=device), nan, block_size=(-1, -1)
    )
    assert out.tolist() == [[0] * 8] * 4


@pytest.mark.parametrize("m", BANDS)
@pytest.mark.parametrize("fault", ["NaN code", "NaN scale", "Inf scale"])
def test_non_finite_row_touches_no_other(device, backend, fault, m):
    a, w = random_pair((m, 1100), (200, 1100), device)
    clean = fp8blk.gemm(*a[:2], *w[:2])
    if fault == "NaN code":
        bits(a.codes)[2, 0] = 0x7F  # in memory it follows row 1's short last block
    else:
        a.scales[2, -1] = math.nan if fault == "NaN scale" else math.inf
    out = fp8blk.gemm(*a[:2], *w[:2])
    others = torch.arange(m, device=device) != 2
    assert not out[2].isfinite().any()
    assert_same_bits(out[others], clean[others])


@pytest.mark.gpu
@pytest.mark.parametrize("num_sms", [1, 2, 7, 100, 1000])
def test_num_sms(backend, num_sms):
    with fp8blk.config(num_sms=num_sms):
        for m in (1, 16, 100, 1030):
            check(m, 1100, 2048, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("block_size", [(1, 16), (128, 48), (1, 200)], ids=str)
def test_cuda_says_which_block_sizes_it_takes(block_size):
    with fp8blk.config(backend="native"), pytest.raises(RuntimeError, match=r"fp8blk\.gemm: block_size.*32"):
        check(4, 128, 256, "cuda", block_size)
