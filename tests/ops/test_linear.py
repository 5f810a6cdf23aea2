import itertools
import math

import pytest
import torch

import fp8blk
from support import oracle
from support.operands import (
    FLOATS,
    FP8,
    STRIDINGS,
    hard_values,
    random_operand,
    restrided,
    spoil_next_result,
    unit,
)
from support.oracle import assert_product, assert_same_bits

BANDS = (1, 16, 100, 700)


def weight(n, k, device, block_size=(128, 128)):
    return random_operand(n, k, device=device, block_size=block_size)


def assert_is_quantize_then_gemm(x, w, bias=None, block_size=(128, 128), scale_format="fp32"):
    spoil_next_result(len(x), len(w.codes), dtype=x.dtype, device=x.device)
    out = fp8blk.linear(x, *w[:2], bias, block_size=block_size, scale_format=scale_format)
    a = fp8blk.quantize(x, block_size[1], scale_format=scale_format)
    expected = fp8blk.gemm(*a, *w[:2], bias, block_size=block_size, out_dtype=x.dtype)
    note = f"x {tuple(x.shape)} {x.dtype}, w {tuple(w.codes.shape)} {block_size} {scale_format}"
    assert torch.equal(out.isnan(), expected.isnan()), note
    assert_same_bits(out.nan_to_num(), expected.nan_to_num(), note)


@pytest.mark.parametrize("backend", ["native", "cutlass"])
@pytest.mark.parametrize(("n", "k"), [(192, 576), (131, 203), (256, 2048)])
def test_against_the_oracle(device, backend, n, k):
    w, bias = weight(n, k, device), torch.randn(n, device=device)
    for m, dtype in zip((1, 7, 16, 17, 33, 130, 515), itertools.cycle(FLOATS)):
        x = torch.randn(m, k).to(dtype)
        a = oracle.values(*oracle.quantize(x, (1, 128)), (1, 128)).to(device)
        with fp8blk.config(backend=backend):
            out = fp8blk.linear(x.to(device), *w[:2], bias)
        assert out.dtype == dtype
        assert_product(out, a, w.values, bias, f"M {m} {dtype}")


@pytest.mark.parametrize("scale_format", ["fp32", "pow2", "ue8m0"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_equals_quantize_then_gemm(device, dtype, scale_format):
    for n, k in [(192, 1152), (131, 203)]:
        w, bias = weight(n, k, device), torch.randn(n, device=device).to(dtype)
        for m in (1, 3, 8, 16, 24, 100, 300):
            assert_is_quantize_then_gemm(
                hard_values(m, k, dtype).to(device), w, bias, scale_format=scale_format
            )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("n", "k"),
    [(576, 7168), (7168, 2048), (24576, 1536), (1024, 16384), (4096, 192), (2048, 192), (512, 256)],
)
def test_equals_quantize_then_gemm_on_model_shapes(n, k):
    w = weight(n, k, "cuda")
    for m in (1, 2, 4, 8, 9, 16, 17, 32, 33, 64, 100, 128, 512, 2051):
        assert_is_quantize_then_gemm(torch.randn(m, k, device="cuda").bfloat16(), w)


@pytest.mark.parametrize(
    "block_size", [(1, 128), (1, 32), (128, 64), (1, -1), (-1, -1), (48, 96), (256, 256)], ids=str
)
def test_block_sizes(device, block_size):
    w = weight(200, 1088, device, block_size)
    for m in BANDS:
        assert_is_quantize_then_gemm(torch.randn(m, 1088, device=device).bfloat16(), w, None, block_size)


@pytest.mark.parametrize("striding", STRIDINGS)
def test_strides(device, striding):
    w = weight(136, 384, device)
    for m in BANDS:
        assert_is_quantize_then_gemm(restrided(torch.randn(m, 384, device=device).bfloat16(), striding), w)


def test_batch_dimensions(device):
    w, x = weight(136, 256, device), torch.randn(2, 3, 5, 256, device=device).bfloat16()
    for view in (x, x[0], x[0, 0, 0], x.transpose(0, 2), x[:, :, -1], x[:, :0]):
        out = fp8blk.linear(view, *w[:2])
        assert out.is_contiguous()
        assert_same_bits(out, fp8blk.linear(view.reshape(-1, 256), *w[:2]).view(*view.shape[:-1], 136))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 128, 128), (4, 0, 128), (4, 130, 0)])
@pytest.mark.parametrize("block_size", [(128, 128), (-1, -1)], ids=str)
def test_empty(device, m, n, k, block_size):
    x, bias = torch.ones(m, k, device=device), torch.randn(n, device=device)
    out = fp8blk.linear(x, *weight(n, k, device, block_size)[:2], bias, block_size=block_size)
    assert_same_bits(out, bias.expand(m, n))


@pytest.mark.parametrize("m", [4, 100])
@pytest.mark.parametrize(("value", "expected"), [(465, 448), (-1000, -448), (3e38, 448)])
def test_static_scale_saturates(device, m, value, expected):
    x = torch.zeros(m, 128, device=device)
    x[1, 5] = value
    w = unit(128, 128, device=device, block_size=(-1, -1))
    out = fp8blk.linear(x, *w, block_size=(-1, -1), input_scale=torch.ones((), device=device))
    assert out.tolist() == [[expected if row == 1 else 0] * 128 for row in range(m)]


@pytest.mark.parametrize("m", BANDS)
@pytest.mark.parametrize("block_size", [(-1, -1), (1, -1), (128, 128), (1, 32)], ids=str)
def test_static_scale(device, block_size, m):
    w, x = weight(200, 328, device, block_size), torch.randn(m, 328, device=device).bfloat16()
    for dtype, shape in zip(FLOATS, [(), (1,), (1, 1)], strict=True):
        scale = torch.full(shape, 0.005, dtype=dtype, device=device)
        a = oracle.nearest_codes((x.double() / scale.double()).float()).view(FP8).double() * scale.double()
        assert_product(fp8blk.linear(x, *w[:2], block_size=block_size, input_scale=scale), a, w.values)


@pytest.mark.parametrize("m", [5, 100])
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_non_finite_row_touches_no_other(device, value, static, m):
    w, x = weight(136, 328, device), torch.randn(m, 328, device=device).bfloat16()
    scale = torch.tensor(0.01, device=device) if static else None
    clean = fp8blk.linear(x, *w[:2], input_scale=scale)
    x[2, 0] = value
    out = fp8blk.linear(x, *w[:2], input_scale=scale)
    others = torch.arange(m, device=device) != 2
    assert not out[2].isfinite().any()
    assert_same_bits(out[others], clean[others])


@pytest.mark.gpu
@pytest.mark.parametrize("k", [100, 640, 2000, 4224])
@pytest.mark.parametrize("block_size", [(-1, -1), (1, -1)], ids=str)
def test_scales_that_do_not_change_along_k_serve_tile_after_tile(block_size, k):
    """The kernel does not load them again, so each SM gets many tiles here."""
    w, scale = weight(1000, k, "cuda", block_size), torch.tensor(2.0**-6, device="cuda")
    for m in (5, 900):
        x = (torch.randn(m, k, device="cuda") / scale).clamp(-448, 448).to(FP8).bfloat16() * scale.bfloat16()
        per_token = oracle.values(*oracle.quantize(x.cpu(), (1, -1)), (1, -1)).cuda()
        with fp8blk.config(num_sms=3):
            assert_product(
                fp8blk.linear(x, *w[:2], block_size=block_size, input_scale=scale), x.double(), w.values
            )
            assert_product(fp8blk.linear(x, *w[:2], block_size=block_size), per_token, w.values)
