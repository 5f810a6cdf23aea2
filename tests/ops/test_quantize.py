import itertools
import math

import pytest
import torch

import fp8blk
from support import oracle
from support.operands import (
    FLOATS,
    FP8,
    SCALE_DTYPES,
    STRIDINGS,
    hard_values,
    random_operand,
    restrided,
    unit_weight,
)
from support.oracle import assert_same_bits, bits

FORMATS = ("fp32", "pow2", "ue8m0")
LAYOUTS = ("tma", "column", "row")


def assert_quantizes(x, group_size=128, scale_format="fp32", layouts=("tma",), eps=1e-10):
    """The oracle runs on the CPU, so both devices are held to the same bytes."""
    rows = x.cpu().reshape(math.prod(x.shape[:-1]), x.shape[-1])
    codes, scales = oracle.quantize(rows, (1, group_size), scale_format != "fp32", eps)
    scales = oracle.packed(scales) if scale_format == "ue8m0" else scales
    for layout in layouts:
        note = f"{tuple(x.shape)} {x.dtype} group {group_size} {scale_format} {layout} eps {eps}"
        q, s = fp8blk.quantize(x, group_size, scale_format=scale_format, scale_layout=layout, eps=eps)
        assert q.is_contiguous()
        assert_same_bits(s, scales.view(*x.shape[:-1], scales.shape[1]), f"scales of {note}")
        assert_same_bits(q, codes.view(x.shape), f"codes of {note}")


def test_hand_worked_codes(device):
    x = torch.tensor([[896, -896, 2, 34, 38, 2**-8, 2**-9, 3 * 2**-9, -0.0, -1e-9]], device=device)
    q, scales = fp8blk.quantize(x)
    assert scales.tolist() == [[2.0]]
    # 17 and 19 are ties, as are a half and one and a half of the least code.
    assert q.float().tolist() == [[448, -448, 1, 16, 20, 2**-9, 0, 2**-8, 0, 0]]
    assert bits(q)[0, -2:].tolist() == [0x80, 0x80]


def test_hand_worked_powers_of_two(device):
    just_over = torch.tensor(448.0).nextafter(torch.tensor(449.0)).item()
    x = torch.tensor([[448, just_over, 224, 300, 1792]], device=device)
    assert fp8blk.quantize(x, 1, scale_format="pow2")[1].tolist() == [[1, 2, 0.5, 1, 4]]
    assert fp8blk.quantize(x, 1, scale_format="ue8m0")[1].tolist() == [[0x7F7E807F, 0x81]]


@pytest.mark.parametrize("eps", [1e-10, 0.0])
@pytest.mark.parametrize("scale_format", FORMATS)
def test_row_of_zeros(device, scale_format, eps):
    q, scales = fp8blk.quantize(torch.zeros(4, 128, device=device), scale_format=scale_format, eps=eps)
    value = fp8blk.unpack_ue8m0(scales, 1) if scale_format == "ue8m0" else scales
    assert not bits(q).any()
    assert ((value > 0) & value.isfinite()).all()
    assert not fp8blk.gemm(q, scales, *unit_weight(128, 128, device=device)).any()


def test_tiny_row_survives_exactly(device):
    x = torch.full((4, 128), 2.0**-120, device=device)
    q, scales = fp8blk.quantize(x, 32, scale_format="ue8m0", eps=0)
    assert_same_bits(fp8blk.dequantize(q, scales, 32, dtype=torch.float32), x)


@pytest.mark.parametrize("value", [math.nan, -math.nan, math.inf, -math.inf])
def test_non_finite_value_marks_its_group_only(device, value):
    x = torch.full((2, 256), 448.0, device=device)
    x[1, 130] = value
    q, scales = fp8blk.quantize(x)
    assert bits(scales).tolist() == [[0x3F800000, 0x3F800000], [0x3F800000, 0x7FC00000]]
    assert bits(q).flatten().tolist() == [0x7E] * 384 + [0x7F] * 128
    assert fp8blk.quantize(x, scale_format="ue8m0")[1].tolist() == [[0x7F7F], [0xFF7F]]


@pytest.mark.parametrize("scale_format", FORMATS)
@pytest.mark.parametrize("group_size", [32, 64, 128])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_bytes(device, dtype, group_size, scale_format):
    for m, k in [(1, 128), (17, 1024), (21, 576), (18, 7296), (19, 200), (18, 131), (259, 640)]:
        assert_quantizes(hard_values(m, k, dtype).to(device), group_size, scale_format, LAYOUTS)


@pytest.mark.parametrize("group_size", [1, 7, 16, 96, 256, 1000, 2**40, -1])
def test_any_group_size(device, group_size):
    for dtype, scale_format, k in itertools.product(FLOATS, FORMATS, [1, 333, 2048]):
        assert_quantizes(hard_values(18, k, dtype).to(device), group_size, scale_format, ("tma", "row"))


@pytest.mark.parametrize("eps", [0.0, 1e-45, 1e-4, 3.0])
def test_eps(device, eps):
    for dtype, scale_format in itertools.product(FLOATS, FORMATS):
        assert_quantizes(hard_values(16, 256, dtype).to(device), 128, scale_format, eps=eps)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value(device, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int32).short().view(dtype)
    for shift in (0, 13, 77):  # each puts a value beside another amax
        assert_quantizes(values.roll(shift).view(-1, 512).to(device), eps=0.0)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_many_values(device, dtype):
    assert_quantizes(hard_values(515, 2048, dtype).to(device))


@pytest.mark.parametrize("striding", STRIDINGS)
def test_strides(device, striding):
    for dtype, shape in itertools.product(FLOATS, [(18, 384), (17, 131), (2, 9, 256)]):
        x = hard_values(math.prod(shape[:-1]), shape[-1], dtype).view(shape)
        assert_quantizes(restrided(x.to(device), striding))


def test_broadcast_and_permuted_input(device):
    x = torch.randn(3, 5, 256, device=device)
    for view in (x.transpose(0, 1), x[:, -1:], x[0, :1].expand(7, 256), x[0, :, :1].expand(5, 256)):
        assert_quantizes(view)


@pytest.mark.parametrize("shape", [(300,), (2, 5, 300), (2, 3, 5, 640), (4, 1, 256)], ids=str)
def test_batch_dimensions(device, shape):
    for scale_format in FORMATS:
        assert_quantizes(torch.randn(shape, device=device), 128, scale_format, LAYOUTS)


@pytest.mark.parametrize(
    ("shape", "layout", "strides"),
    [
        ((5, 384), "tma", (1, 8)),
        ((8, 384), "tma", (1, 8)),
        ((1, 384), "tma", (1, 4)),
        ((5, 384), "column", (1, 5)),
        ((5, 384), "row", (3, 1)),
        ((7, 2, 5, 384), "tma", (48, 24, 1, 8)),
        ((2, 5, 384), "column", (15, 1, 5)),
        ((384,), "tma", (1,)),
    ],
    ids=str,
)
def test_scale_strides(device, shape, layout, strides):
    assert fp8blk.quantize(torch.ones(shape, device=device), scale_layout=layout)[1].stride() == strides


@pytest.mark.parametrize("shape", [(0, 256), (4, 0), (0, 0), (2, 0, 256), (0, 3, 256), (0,)], ids=str)
def test_empty(device, shape):
    x = torch.empty(shape, device=device)
    for group_size, scale_format in itertools.product([128, -1], FORMATS):
        assert_quantizes(x, group_size, scale_format, LAYOUTS)
        q, scales = fp8blk.quantize(x, group_size, scale_format=scale_format)
        assert fp8blk.dequantize(q, scales, group_size).shape == shape


@pytest.mark.parametrize("scale_dtype", SCALE_DTYPES, ids=str)
def test_dequantize(device, scale_dtype):
    cases = [((5, 640), 128), ((3, 131), 32), ((2, 3, 200), 7), ((4, 300), -1)]
    for (shape, group_size), striding in itertools.product(cases, STRIDINGS):
        q, scales, values = random_operand(
            *shape, device=device, block_size=(1, group_size), scale_dtype=scale_dtype
        )
        for dtype in FLOATS:
            x = fp8blk.dequantize(
                restrided(q, striding), restrided(scales, striding), group_size, dtype=dtype
            )
            assert x.is_contiguous()
            assert_same_bits(x, values.float().to(dtype), f"{shape} {striding} {dtype}")


def test_dequantize_every_code(device):
    q = torch.arange(256, device=device).to(torch.uint8).view(FP8)
    x = fp8blk.dequantize(q, torch.tensor([0.75, 2], device=device), dtype=torch.float32).cpu()
    assert_same_bits(x[:127], (oracle.CODE_VALUES * 0.75).float())
    assert_same_bits(x[128:255], (oracle.CODE_VALUES * -2).float())
    assert x[[127, 255]].isnan().all()
