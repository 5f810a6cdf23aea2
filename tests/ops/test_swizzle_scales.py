import itertools

import pytest
import torch

import fp8blk
from fp8blk._backends.reference import pieces
from support import oracle
from support.operands import SCALE_DTYPES, STRIDINGS, restrided, stored_as
from support.oracle import assert_same_bits, bits


def swizzled(scales):
    """By the offset of each scale: atoms of 512 follow one another along a row of atoms."""
    *batch, rows, groups = scales.shape
    row, group, across = torch.arange(rows)[:, None], torch.arange(groups), oracle.blocks(groups, 4)
    offsets = (row // 128 * across + group // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + group % 4
    out = bits(scales).new_zeros((*batch, oracle.blocks(rows, 128) * across * 512))
    out[..., offsets] = bits(scales)
    return out.view(scales.dtype)


def test_by_hand(device):
    scales = torch.zeros(129, 5, dtype=torch.uint8)
    places = {(0, 1): 1, (32, 0): 4, (1, 0): 16, (127, 3): 511, (0, 4): 512, (128, 0): 1024, (128, 4): 1536}
    for value, place in enumerate(places, 1):
        scales[place] = value
    out = fp8blk.swizzle_scales(scales.to(device))
    assert out.shape == (2048,) and out.count_nonzero() == 7
    assert out[list(places.values())].tolist() == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize(
    "shape", [(128, 4), (1, 1), (576, 18), (3, 300, 9), (2, 5, 130, 7), (0, 4), (4, 0), (0, 4, 4)], ids=str
)
def test_there_and_back(device, shape, monkeypatch):
    monkeypatch.setattr(pieces, "_values_per_piece", lambda _: 2500)
    values = 2.0 ** torch.randint(-12, 12, shape)
    for dtype, striding in zip(SCALE_DTYPES, itertools.cycle(STRIDINGS[1:])):
        scales = oracle.packed(values) if dtype == torch.int32 else stored_as(values, dtype)
        out = fp8blk.swizzle_scales(restrided(scales.to(device), striding))
        assert out.dtype == dtype and out.is_contiguous()
        if dtype == torch.int32:
            assert_same_bits(out.view(torch.uint8), swizzled(oracle.exponent_bytes(values)))
        else:
            assert_same_bits(out, swizzled(scales), str(dtype))
        assert_same_bits(fp8blk.unswizzle_scales(restrided(out, striding), *shape[-2:]), scales, str(dtype))
