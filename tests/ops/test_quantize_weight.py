import itertools

import pytest
import torch

import fp8blk
from support import oracle
from support.operands import FLOATS, FP8, SCALE_DTYPES, STRIDINGS, hard_values, random_operand, restrided
from support.oracle import assert_same_bits

BLOCK_SIZES = [
    (128, 128),
    (1, 128),
    (1, 32),
    (32, 32),
    (64, 128),
    (128, 64),
    (1, -1),
    (-1, -1),
    (-1, 64),
    (7, 5),
]


def assert_quantizes(w, block_size, scale_format="fp32"):
    q, scales = fp8blk.quantize_weight(w, block_size, scale_format=scale_format)
    assert q.is_contiguous() and scales.is_contiguous()
    stacks = (w, q, scales) if w.dim() == 3 else (w[None], q[None], scales[None])
    for matrix, got_codes, got_scales in zip(*stacks, strict=True):
        codes, expected = oracle.quantize(matrix.cpu(), block_size, scale_format != "fp32")
        if scale_format == "ue8m0":
            expected = oracle.packed(
                oracle.spread(expected, (len(matrix), expected.shape[1]), (block_size[0], 1))
            )
        note = f"{tuple(w.shape)} {w.dtype} {block_size} {scale_format}"
        assert_same_bits(got_scales, expected, f"scales of {note}")
        assert_same_bits(got_codes, codes, f"codes of {note}")


def test_hand_worked_blocks(device):
    w = torch.tensor([[448.0, 1, 7], [2, 4, -14], [-896, 2, 0.875]], device=device)
    q, scales = fp8blk.quantize_weight(w, (2, 2))
    assert scales.tolist() == [[1, 2**-5], [2, 2**-9]]
    assert q.float().tolist() == [[448, 1, 224], [2, 4, -448], [-448, 1, 448]]
    packed = fp8blk.quantize_weight(w, (2, 2), scale_format="ue8m0")[1]
    assert packed.tolist() == [[0x7A7F], [0x7A7F], [0x7680]]


def test_scale_is_not_rounded(device):
    q, scales = torch.full((128, 128), 448.0).to(FP8).to(device), torch.tensor([[0.75]], device=device)
    assert (fp8blk.dequantize_weight(q, scales) == 336).all()


@pytest.mark.parametrize("block_size", BLOCK_SIZES, ids=str)
def test_bytes(device, block_size):
    shapes = [(192, 576), (129, 131), (1, 1), (3, 130, 200)]
    for shape, dtype, scale_format in zip(
        shapes * 3, FLOATS * 4, ["fp32"] * 4 + ["pow2"] * 4 + ["ue8m0"] * 4, strict=True
    ):
        assert_quantizes(torch.randn(shape).to(device, dtype), block_size, scale_format)
        assert_quantizes(hard_values(150, 300, dtype).to(device), block_size, scale_format)


@pytest.mark.parametrize("block_size", [(128, 128), (-1, -1), (1000, 4096)], ids=str)
def test_blocks_of_a_large_weight(device, block_size):
    assert_quantizes(torch.randn(1100, 1030, device=device).bfloat16(), block_size)


@pytest.mark.parametrize("striding", STRIDINGS)
def test_strides(device, striding):
    for shape in [(130, 256), (2, 65, 131)]:
        assert_quantizes(restrided(torch.randn(shape, device=device).bfloat16(), striding), (64, 128))


@pytest.mark.parametrize("shape", [(0, 256), (4, 0), (0, 0), (0, 4, 256), (2, 0, 256)], ids=str)
def test_empty(device, shape):
    w = torch.empty(shape, device=device)
    for block_size, scale_format in itertools.product([(128, 128), (-1, -1)], ["fp32", "ue8m0"]):
        assert_quantizes(w, block_size, scale_format)
        q, scales = fp8blk.quantize_weight(w, block_size, scale_format=scale_format)
        assert fp8blk.dequantize_weight(q, scales, block_size).shape == shape


@pytest.mark.parametrize("scale_dtype", SCALE_DTYPES, ids=str)
def test_dequantize(device, scale_dtype):
    variants = itertools.cycle(itertools.product(STRIDINGS, FLOATS))
    for block_size, shape in itertools.product(BLOCK_SIZES, [(192, 576), (2, 129, 131)]):
        striding, dtype = next(variants)
        q, scales, values = random_operand(
            *shape, device=device, block_size=block_size, scale_dtype=scale_dtype
        )
        w = fp8blk.dequantize_weight(
            restrided(q, striding), restrided(scales, striding), block_size, dtype=dtype
        )
        assert w.is_contiguous()
        assert_same_bits(w, values.float().to(dtype), f"{shape} {block_size} {striding} {dtype}")


@pytest.mark.gpu
def test_a_gpu_reads_packed_scales_from_each_blocks_first_row():
    q, scales, values = random_operand(
        200, 256, device="cuda", block_size=(128, 128), scale_dtype=torch.int32
    )
    scales[1:128] = scales[129:] = -1
    assert_same_bits(fp8blk.dequantize_weight(q, scales, dtype=torch.float32), values.float())
