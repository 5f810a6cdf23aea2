"""The float64 values that the fused quantizers quantize, and how near their codes must come."""

import torch

import fp8blk
from support import oracle
from support.oracle import assert_same_bits, bits

SLACK = 1e-4  # covers approximate exp and rsqrt, but not a rounding to 16 bits


def assert_quantization_of(y, q, scales, group_size=128, scale_format="fp32", note=""):
    """Holds codes and scales to the float64 values `y`, up to the rounding of the arithmetic before them."""
    assert q.shape == y.shape, note
    y, q, scales = (t.reshape(-1, t.shape[-1]) for t in (y, q, scales))
    least = oracle.block_amax(y, (1, group_size)).clamp(min=1e-10) / 448
    if scale_format == "ue8m0":
        packed, scales = scales, fp8blk.unpack_ue8m0(scales, least.shape[1])
        assert_same_bits(packed, oracle.packed(scales), f"spare bytes of {note}")
    ratios = scales / least
    assert ratios.min() >= 1 - SLACK, note
    assert ratios.max() <= (1 if scale_format == "fp32" else 2) + SLACK, note
    assert scale_format == "fp32" or not (bits(scales) & 0x7FFFFF).any(), note
    quotients = y / oracle.spread(scales, y.shape, (1, group_size))
    ends = [oracle.nearest_codes(quotients * (1 + slack)).view(q.dtype).double() for slack in (-SLACK, SLACK)]
    assert ((q.double() == ends[0]) | (q.double() == ends[1])).all(), note


def silu_mul(x):
    gate, up = x.double().chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def rms_norm(h, weight, norm_eps=1e-6):
    return torch.nn.functional.rms_norm(h.double(), h.shape[-1:], weight.double(), norm_eps)
