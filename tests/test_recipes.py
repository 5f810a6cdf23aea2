"""Every recipe, with its scales in every storage, through every product, against float64."""

import functools

import pytest
import torch

import fp8blk
import oracle
from operands import SCALE_DTYPES, random_operand, random_pair
from oracle import assert_product

RECIPES = [(128, 128), (1, 128), (1, 32), (32, 32), (64, 128), (128, 64), (1, -1), (-1, -1)]
# Ragged in every recipe, with more than one word of packed scales in a row.
N, K = 136, 528
# For the decode kernel and a tall tile.
ROWS = (5, 150)

pytestmark = pytest.mark.parametrize("block_size", RECIPES, ids=str)


def int32(entries, device):
    return torch.tensor(entries, dtype=torch.int32, device=device)


def test_products_of_codes(device, block_size):
    keywords = {"block_size": block_size, "out_dtype": torch.float32}
    for dtype in SCALE_DTYPES:
        a, w = random_pair((2, max(ROWS), K), (2, N, K), device, block_size, (dtype, dtype))
        for m in ROWS:
            codes, scales, values = (tensor[:, :m] for tensor in a)
            by_token = codes.transpose(0, 1), scales.transpose(0, 1)
            by_expert = codes.flatten(0, 1), scales.flatten(0, 1)
            counts, offsets = int32([m, m], device), int32([m, 2 * m], device)
            # The second matrix's rows, which lie at an offset in every operand.
            results = {
                "gemm": fp8blk.gemm(codes[1], scales[1], w.codes[1], w.scales[1], **keywords),
                "bmm": fp8blk.bmm(*by_token, *w[:2], **keywords)[:, 1],
                "grouped": fp8blk.grouped_gemm(*by_expert, *w[:2], offsets, **keywords)[m:],
                "masked": fp8blk.masked_gemm(codes, scales, *w[:2], counts, expected_m=m, **keywords)[1],
            }
            note = f"{dtype}, {m} rows each of {list(results)}"
            assert_product(torch.cat([*results.values()]), values[1].repeat(4, 1), w.values[1], note=note)


def test_linear(device, block_size):
    x, groups = torch.randn(max(ROWS), 2, K, device=device).half(), (1, block_size[1])
    a = {
        scale_format: oracle.values(*oracle.quantize(x[:, 1], groups, scale_format != "fp32"), groups)
        for scale_format in ("fp32", "ue8m0")
    }
    for dtype in SCALE_DTYPES:
        w = random_operand(2, N, K, device=device, block_size=block_size, scale_dtype=dtype)
        scale_format = "fp32" if dtype in SCALE_DTYPES[:3] else "ue8m0"
        linear = functools.partial(fp8blk.linear, block_size=block_size, scale_format=scale_format)
        for m in ROWS:
            out = torch.cat([linear(x[:m, 1], w.codes[1], w.scales[1]), linear(x[:m], *w[:2])[:, 1]])
            note = f"{dtype}, {m} rows by a matrix and then by a stack"
            assert_product(out, a[scale_format][:m].repeat(2, 1), w.values[1], note=note)
