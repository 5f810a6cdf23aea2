"""Builds MXFP4 weights without fp8blk."""

import torch

from support import oracle
from support.operands import Operand

BLOCK = (1, 32)
E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()


def mxfp4_values(codes, exponents):
    """The float64 values of bytes `[..., N, K / 2]` under exponent bytes `[..., N, K / 32]`."""
    halves = torch.stack([codes % 16, codes // 16], dim=-1).flatten(-2).long()
    scales = torch.exp2(exponents.double() - 127).masked_fill(exponents == 255, torch.nan)
    return oracle.values(E2M1_VALUES.to(codes.device)[halves], scales, BLOCK)


def random_mxfp4(*shape, device, exponents=(120, 124)):
    """A weight `[..., N, K]` whose exponent bytes are drawn from a half-open range."""
    *rows, k = shape
    codes = torch.randint(256, (*rows, k // 2), dtype=torch.uint8, device=device)
    scales = torch.randint(*exponents, (*rows, oracle.blocks(k, 32)), dtype=torch.uint8, device=device)
    return Operand(codes, scales, mxfp4_values(codes, scales))
