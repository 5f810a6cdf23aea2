import itertools
import math

import pytest
import torch

import fp8blk
from support.example_calls import raw
from support.fused_quantizers import assert_quantization_of, rms_norm, silu_mul
from support.operands import FLOATS, STRIDINGS, restrided
from support.oracle import assert_same_bits, bits

STORAGES = list(itertools.product(["fp32", "pow2", "ue8m0"], ["tma", "column", "row"]))


def test_silu_mul_by_hand(device):
    x = torch.tensor([[64.0, 0, 32, -200, 14, 5, -1, 3]], device=device)  # silu(g) is g or 0 this far out
    q, scales = fp8blk.silu_mul_quantize(x)
    assert q.float().tolist() == [[448, 0, -16, 0]]
    assert scales.item() == pytest.approx(2, rel=1e-6)


def test_rms_norm_by_hand(device):
    x, residual, weight = torch.tensor([[1.0, -3, 2, 0], [1, 1, 0, 2], [448, 2, -8, 0]], device=device)
    q, scales, h = fp8blk.rms_norm_quantize(x[None], weight, residual[None], norm_eps=12)
    assert h.tolist() == [[2, -2, 2, 2]]
    assert q.float().tolist() == [[448, -2, -8, 0]]
    assert scales.item() == pytest.approx(0.5, rel=1e-6)


@pytest.mark.parametrize("group_size", [32, 64, 128])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_silu_mul(device, dtype, group_size):
    shapes = [
        (1, 128),
        (5, 768),
        (33, 2048),
        (7, 200),
        (3, 131),
        (2, 3, 576),
        (384,),
        (130, 640),
        (2, 18432),
        (4, 1),
    ]
    for (*rows, k), (scale_format, layout) in zip(shapes, itertools.cycle(STORAGES)):
        x = (torch.randn(*rows, 2 * k, device=device) * 2).to(dtype)
        keywords = {"scale_format": scale_format, "scale_layout": layout}
        q, scales = fp8blk.silu_mul_quantize(x, group_size, **keywords)
        assert scales.stride() == fp8blk.quantize(x[..., :k], group_size, **keywords)[1].stride()
        assert_quantization_of(silu_mul(x), q, scales, group_size, scale_format, f"{x.shape} {keywords}")


@pytest.mark.parametrize("group_size", [32, 64, 128])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_rms_norm(device, dtype, group_size):
    shapes = [
        (1, 128),
        (5, 5120),
        (33, 2048),
        (7, 200),
        (3, 131),
        (2, 3, 576),
        (384,),
        (300, 640),
        (2, 70000),
        (4, 1),
        (3, 16384),
    ]
    for index, shape in enumerate(shapes):
        scale_format, layout = STORAGES[index % len(STORAGES)]
        keywords = {"group_size": group_size, "scale_format": scale_format, "scale_layout": layout}
        x, residual = torch.randn(2, *shape, device=device).to(dtype)
        weight = torch.randn(shape[-1], device=device).to(FLOATS[index % 3])
        for given, expected in [(residual, x + residual), (None, x)]:
            q, scales, h = fp8blk.rms_norm_quantize(x, weight, given, norm_eps=0.01, **keywords)
            note = f"{shape} {keywords} weight {weight.dtype}, residual {given is not None}"
            assert h.data_ptr() != x.data_ptr()
            assert_same_bits(h, expected, note)
            assert scales.stride() == fp8blk.quantize(x, **keywords)[1].stride()
            assert_quantization_of(rms_norm(h, weight, 0.01), q, scales, group_size, scale_format, note)


@pytest.mark.gpu
@pytest.mark.parametrize(("scale_format", "layout"), STORAGES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_usual_norm_has_the_bits_of_the_general_one(dtype, scale_format, layout):
    keywords = {"scale_format": scale_format, "scale_layout": layout}
    for shape in [(1, 16), (3, 144), (70, 640), (2, 5, 5120), (5, 8176), (5, 8192)]:
        x, residual = torch.randn(2, *shape, device="cuda").to(dtype)
        x[..., 1], residual[..., 1] = -0.0, -0.0
        x[..., 2], residual[..., 2] = torch.finfo(dtype).smallest_normal / 4, 0
        weight = torch.randn(shape[-1], device="cuda").to(dtype)
        for given in (residual, None):
            usual = fp8blk.rms_norm_quantize(x, weight, given, **keywords)
            general = fp8blk.rms_norm_quantize(x, restrided(weight, "misaligned"), given, **keywords)
            for result, expected in zip(usual, general, strict=True):
                assert_same_bits(result, expected, f"{shape}, residual {given is not None}")


@pytest.mark.parametrize("striding", STRIDINGS)
def test_strides(device, striding):
    for shape in [(5, 512), (2, 3, 262)]:
        x, residual = torch.randn(2, *shape, device=device).bfloat16()
        weight = torch.randn(shape[-1], device=device).bfloat16()
        q, scales = fp8blk.silu_mul_quantize(restrided(x, striding))
        assert q.is_contiguous()
        assert_quantization_of(silu_mul(x), q, scales)
        for strided in range(3):
            arguments = [x, weight, residual]
            arguments[strided] = restrided(arguments[strided], striding)
            q, scales, h = fp8blk.rms_norm_quantize(*arguments)
            assert q.is_contiguous() and h.is_contiguous()
            assert_same_bits(h, x + residual)
            assert_quantization_of(rms_norm(h, weight), q, scales, note=f"argument {strided}")


@pytest.mark.parametrize("scale_format", ["fp32", "ue8m0"])
@pytest.mark.parametrize("counts", [[3, 0, 8], [0, 130, 1, 67, 129]], ids=str)
def test_masked_silu_mul(device, counts, scale_format):
    x = torch.randn(len(counts), max(counts), 2 * 640, device=device).bfloat16()
    masked_m = restrided(torch.tensor(counts, dtype=torch.int32, device=device), "every other")
    live = torch.arange(x.shape[1], device=device) < masked_m[:, None]
    x[~live] = math.nan
    q, scales = fp8blk.silu_mul_quantize(x, masked_m=masked_m, scale_format=scale_format)
    assert_quantization_of(silu_mul(x[live]), bits(q)[live].view(q.dtype), scales[live], 128, scale_format)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("column", [3, 300])
def test_non_finite_value_stays_in_its_row(device, value, column):
    x, weight = torch.randn(5, 512, device=device), torch.ones(512, device=device)
    spoiled = x.clone()
    spoiled[2, column] = value
    for function in (fp8blk.silu_mul_quantize, lambda rows: fp8blk.rms_norm_quantize(rows, weight)[:2]):
        clean, dirty = (fp8blk.dequantize(*function(rows)) for rows in (x, spoiled))
        assert dirty[2].isnan().any()
        assert_same_bits(dirty[[0, 1, 3, 4]], clean[[0, 1, 3, 4]])


def test_rows_of_zeros(device):
    x = torch.zeros(3, 256, device=device)
    for q, scales, *_ in (fp8blk.silu_mul_quantize(x), fp8blk.rms_norm_quantize(x, x[0] + 1)):
        assert not bits(q).any()
        assert ((scales > 0) & scales.isfinite()).all()


@pytest.mark.parametrize(("m", "k"), [(0, 256), (4, 0)])
def test_empty(device, m, k):
    x = torch.empty(m, k, device=device)
    assert [t.shape for t in fp8blk.silu_mul_quantize(x)] == [(m, k // 2), (m, k // 256)]
    assert [t.shape for t in fp8blk.rms_norm_quantize(x, x.new_ones(k))] == [(m, k), (m, k // 128), (m, k)]


@pytest.mark.parametrize("shape", [(5, 2048), (3, 272), (2, 3, 203), (2, 9000), (0, 128)], ids=str)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("striding", ["padded", "misaligned"])
def test_the_norm_alone_rounds_once(device, shape, dtype, striding):
    x, residual = (restrided(torch.randn(shape, device=device).to(dtype), striding) for _ in range(2))
    weight = torch.randn(shape[-1], device=device).to(dtype)
    normed, total = raw("_rms_norm")(x, weight, residual, 1e-5)
    assert_same_bits(total, x + residual)
    exact = torch.nn.functional.rms_norm(total.double(), shape[-1:], weight.double(), 1e-5)
    assert normed.dtype == dtype
    torch.testing.assert_close(normed.double(), exact, rtol=torch.finfo(dtype).eps / 2 + 1e-6, atol=1e-7)
