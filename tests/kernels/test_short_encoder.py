"""The GPU quantizes without dividing. Every 16-bit value beside every largest magnitude is tried."""

import pytest
import torch

import fp8blk

pytestmark = pytest.mark.gpu

_LARGEST_BITS = {torch.bfloat16: 0x7F7F, torch.float16: 0x7BFF}
_BINADES = 20  # further below the largest, a value's code is 0
_GROUP = 128


def every_group(dtype, largest_bits):
    """For each largest magnitude, groups that start with it and between them hold the values below it."""
    values_in_binade = round(1 / torch.finfo(dtype).eps)
    groups = -(-_BINADES * values_in_binade // (_GROUP - 1))
    below = torch.arange(groups * (_GROUP - 1), device="cuda").view(groups, _GROUP - 1)
    bits = (largest_bits[:, None, None] - torch.nn.functional.pad(below, (1, 0))).clamp(min=0)
    magnitudes = bits.to(torch.int16).view(dtype).flatten(1)
    return torch.where(torch.rand(magnitudes.shape, device="cuda") < 0.5, magnitudes, -magnitudes)


@pytest.mark.parametrize("scale_format", ["fp32", "pow2"])
@pytest.mark.parametrize("dtype", _LARGEST_BITS, ids=str)
def test_codes_and_scales_are_those_of_dividing(dtype, scale_format):
    for largest_bits in torch.arange(_LARGEST_BITS[dtype] + 1, device="cuda").split(2048):
        x = every_group(dtype, largest_bits)
        codes, scales = fp8blk.quantize(x, scale_format=scale_format)
        assert torch.equal(scales, fp8blk.quantize(x.float(), scale_format=scale_format)[1])
        divided = (x.float().view(len(x), -1, _GROUP) / scales[..., None]).clamp(-448, 448)
        expected = divided.to(torch.float8_e4m3fn).flatten(1)
        assert torch.equal(codes.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize("exponent", [-30, 0, 127])
def test_every_fp32_significand_gives_the_scale_of_dividing(exponent):
    largest = (torch.arange(1 << 23, dtype=torch.int32) + (127 + exponent << 23)).view(torch.float32)
    x = largest.cuda()[:, None] * torch.linspace(-1, 0.9, 32, device="cuda")
    codes, scales = fp8blk.quantize(x, 32)
    assert torch.equal(scales.cpu().flatten(), largest / 448)
    expected = (x / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    assert torch.equal(codes.view(torch.uint8), expected.view(torch.uint8))
