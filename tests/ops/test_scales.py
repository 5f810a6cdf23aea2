import math

import pytest
import torch

import fp8blk
from support import oracle
from support.operands import SCALE_DTYPES, STRIDINGS, restrided, stored_as
from support.oracle import assert_same_bits


def powers_of_two(*shape, device):
    return (2.0 ** torch.randint(-10, 10, shape)).to(device)


def test_hand_worked_word(device):
    packed = fp8blk.pack_ue8m0(torch.tensor([[1, 2, 0.5, 4]], device=device))
    assert packed.dtype == torch.int32
    assert packed.item() & 0xFFFFFFFF == 0x817E807F


def test_every_exponent(device):
    scales = torch.tensor([2.0**e for e in range(-127, 128)] + [math.nan], device=device)
    packed = fp8blk.pack_ue8m0(scales)
    assert packed.view(torch.uint8).tolist() == list(range(256))
    assert_same_bits(fp8blk.unpack_ue8m0(packed, 256), scales)


@pytest.mark.parametrize("value", [1.5, 0.0, -0.0, -1.0, math.inf, 2.0**-128, 1.5 * 2.0**-127, 1 + 2.0**-23])
def test_pack_refuses_to_round(device, value):
    scales = torch.ones(3, 5, device=device)
    scales[2, 4] = value
    with pytest.raises(RuntimeError, match="requantize_weight_ue8m0") as error:
        fp8blk.pack_ue8m0(scales)
    assert str(error.value).startswith(f"fp8blk.pack_ue8m0: scales[2, 4] is {value}, expected a power of two")


@pytest.mark.parametrize("dtype", SCALE_DTYPES[:-1], ids=str)
@pytest.mark.parametrize("shape", [(5, 7), (3,), (2, 3, 8), (1, 1), (300, 57), (0, 5), (4, 0)], ids=str)
def test_pack_and_unpack(device, shape, dtype):
    scales = powers_of_two(*shape, device=device)
    for striding in STRIDINGS:
        packed = fp8blk.pack_ue8m0(restrided(stored_as(scales, dtype), striding))
        unpacked = fp8blk.unpack_ue8m0(restrided(oracle.packed(scales, spare=0xFF), striding), shape[-1])
        assert packed.is_contiguous() and unpacked.is_contiguous()
        assert_same_bits(packed, oracle.packed(scales), striding)
        assert_same_bits(unpacked, scales, striding)


@pytest.mark.parametrize("dtype", SCALE_DTYPES, ids=str)
def test_tma_layout(device, dtype):
    for shape, strides in [((5, 8), (1, 8)), ((4, 8), (1, 4)), ((0, 8), (1, 0)), ((8,), (1,))]:
        scales = stored_as(powers_of_two(*shape, device=device), dtype)
        result = fp8blk.tma_layout(scales)
        assert result.stride() == strides
        assert_same_bits(result, scales)


def test_tma_layout_of_a_batch_is_a_copy(device):
    once = fp8blk.tma_layout(powers_of_two(2, 5, 3, device=device))
    twice = fp8blk.tma_layout(once)
    assert once.stride() == twice.stride() == (24, 1, 8)
    assert once.data_ptr() != twice.data_ptr()
