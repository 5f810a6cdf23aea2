"""bmm, and linear with a stack of weights."""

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
    random_operand,
    random_pair,
    restrided,
    spoil_next_result,
    unit,
    unit_weight,
)
from support.oracle import assert_product, assert_same_bits, bits

BANDS = (5, 100, 700)


def assert_products(out, a, w, bias=None, note=""):
    assert out.shape == (*a.shape[:2], w.shape[1]) and out.is_contiguous()
    for g in range(len(w)):
        matrix_bias = None if bias is None else bias.reshape(w.shape[:2])[g]
        assert_product(out[:, g], a[:, g], w[g], matrix_bias, f"matrix {g}, {note}")


def check(t, g, n, k, device, block_size=(128, 128), bias=None, out_dtype=torch.bfloat16):
    a, w = random_pair((t, g, k), (g, n, k), device, block_size)
    spoil_next_result(t, g, n, dtype=out_dtype, device=device)
    out = fp8blk.bmm(*a[:2], *w[:2], bias, block_size=block_size, out_dtype=out_dtype)
    assert out.dtype == out_dtype
    assert_products(out, a.values, w.values, bias, f"T {t} G {g} N {n} K {k} {block_size} {out_dtype}")


@pytest.mark.parametrize("bias_shape", [(2, 3), (6,)], ids=str)
def test_by_hand(device, bias_shape):
    (a, a_scales), (w, w_scales) = unit(2, 2, 128, device=device), unit_weight(2, 3, 128, device=device)
    a_scales[1, 0], w_scales[1] = 4, 0.5
    bias = torch.arange(6.0, device=device).view(bias_shape)
    out = fp8blk.bmm(a, a_scales, w, w_scales, bias, out_dtype=torch.float32)
    assert out.tolist() == [[[128, 129, 130], [67, 68, 69]], [[512, 513, 514], [67, 68, 69]]]


@pytest.mark.parametrize("block_size", [(128, 128), (1, 32)], ids=str)
@pytest.mark.parametrize(("g", "n", "k"), [(1, 192, 576), (3, 131, 203), (5, 128, 512)])
def test_shapes_and_dtypes(device, g, n, k, block_size):
    for i, t in enumerate([1, 17, 65, 129, 515]):
        bias = (torch.randn(g, n, device=device) * 20).to(FLOATS[i // 2])
        check(t, g, n, k, device, block_size, bias.flatten() if i % 2 else bias, FLOATS[i % 3])


@pytest.mark.gpu
@pytest.mark.parametrize(("g", "n", "k"), [(8, 1024, 4096), (128, 128, 512)])
def test_model_shapes(g, n, k):
    for t in (4, 300):
        check(t, g, n, k, "cuda")


@pytest.mark.parametrize("striding", [*STRIDINGS, "matrix by matrix"])
def test_strides(device, striding):
    def strided(tensor):
        if striding != "matrix by matrix":
            return restrided(tensor, striding)
        return tensor.transpose(0, 1).contiguous().transpose(0, 1) if tensor.dim() > 1 else tensor

    for t, bias_shape in [(5, (3, 136)), (300, (3 * 136,))]:
        a, w = random_pair((t, 3, 384), (3, 136, 384), device)
        bias = torch.randn(bias_shape, device=device)
        assert_products(fp8blk.bmm(*map(strided, (*a[:2], *w[:2], bias))), a.values, w.values, bias)


def test_broadcast_operands(device):
    a, w = random_pair((70, 1, 256), (3, 136, 256), device)
    shared = [tensor.expand(-1, 3, -1) for tensor in a]
    bias = torch.randn(136, device=device).expand(3, 136)
    assert_products(fp8blk.bmm(*shared[:2], *w[:2], bias), shared[2], w.values, bias)


@pytest.mark.parametrize("sizes", [(0, 2, 8, 128), (4, 0, 8, 128), (4, 2, 0, 128), (4, 2, 130, 0)], ids=str)
def test_empty(device, sizes):
    t, g, n, k = sizes
    bias = torch.randn(g * n, device=device)
    check(*sizes, device, bias=bias)
    for input_scale in (None, torch.ones((), device=device)):
        x = torch.ones(t, g, k, device=device)
        out = fp8blk.linear(x, *unit_weight(g, n, k, device=device), bias, input_scale=input_scale)
        assert_same_bits(out, bias.view(g, n).expand(t, g, n))


@pytest.mark.parametrize("t", BANDS)
def test_non_finite_row_touches_no_other(device, t):
    a, w = random_pair((t, 3, 208), (3, 136, 208), device)
    expected = fp8blk.bmm(*a[:2], *w[:2])
    bits(a.codes)[2, 1, 0] = 0x7F  # in memory it follows another matrix's short last block
    a.scales[3, 0, -1] = math.nan
    out = fp8blk.bmm(*a[:2], *w[:2])
    expected[2, 1] = expected[3, 0] = math.nan
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("block_size", "scale_format"), [((128, 128), "fp32"), ((1, 32), "ue8m0"), ((1, -1), "pow2")], ids=str
)
def test_linear_equals_quantize_then_bmm(device, block_size, scale_format):
    for (n, k), (t, dtype) in itertools.product(
        [(192, 576), (131, 203)], zip((1, 16, 100, 300), FLOATS * 2, strict=False)
    ):
        w = random_operand(3, n, k, device=device, block_size=block_size)
        x, bias = torch.randn(t, 3, k, device=device).to(dtype), torch.randn(3, n, device=device)
        a = fp8blk.quantize(x, block_size[1], scale_format=scale_format)
        expected = fp8blk.bmm(*a, *w[:2], bias, block_size=block_size, out_dtype=dtype)
        for view, its_bias in [(x, bias), (x.transpose(0, 1).contiguous().transpose(0, 1), bias.flatten())]:
            out = fp8blk.linear(view, *w[:2], its_bias, block_size=block_size, scale_format=scale_format)
            assert out.is_contiguous()
            assert_same_bits(out, expected, f"T {t} N {n} K {k} {dtype} strides {view.stride()}")


@pytest.mark.parametrize("block_size", [(-1, -1), (128, 128)], ids=str)
def test_linear_with_a_static_scale(device, block_size):
    w = random_operand(3, 136, 328, device=device, block_size=block_size)
    scale = torch.tensor(0.005, device=device)
    for t in BANDS:
        x = torch.randn(t, 3, 328, device=device).bfloat16()
        a = oracle.nearest_codes((x.double() / scale.double()).float()).view(FP8).double() * scale.double()
        assert_products(fp8blk.linear(x, *w[:2], block_size=block_size, input_scale=scale), a, w.values)


@pytest.mark.usefixtures("fresh_compiler")
def test_linear_keeps_t_symbolic():
    w, bias = random_operand(3, 136, 256, device="cpu", block_size=(128, 128)), torch.randn(3 * 136)
    compiled = torch.compile(fp8blk.linear, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for t in (8, 5, 33):
            x = torch.randn(t, 3, 256)
            assert_same_bits(compiled(x, *w[:2], bias), fp8blk.linear(x, *w[:2], bias))
