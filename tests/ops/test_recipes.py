"""Every recipe, with its scales in every storage, through every product, against float64.

test_moe.py does the same for `moe`.
"""

import functools
import itertools

import pytest
import torch

import fp8blk
from support import oracle
from support.operands import FLOATS, FP8, SCALE_DTYPES, hard_values, random_operand, random_pair
from support.oracle import assert_product, assert_same_bits

RECIPES = [(128, 128), (1, 128), (1, 32), (32, 32), (64, 128), (128, 64), (1, -1), (-1, -1)]
# Ragged in every recipe, with more than one word of packed scales in a row.
N, K = 136, 528
# For the decode kernel and a tall tile.
ROWS = (5, 150)

in_every_recipe = pytest.mark.parametrize("block_size", RECIPES, ids=str)


def int32(entries, device):
    return torch.tensor(entries, dtype=torch.int32, device=device)


@in_every_recipe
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


@in_every_recipe
def test_linear(device, block_size):
    x, groups = torch.randn(max(ROWS), 2, K, device=device).bfloat16(), (1, block_size[1])
    a = {
        scale_format: oracle.values(*oracle.quantize(x[:, 1], groups, scale_format != "fp32"), groups)
        for scale_format in ("fp32", "ue8m0")
    }
    for dtype, scale_format in itertools.product(SCALE_DTYPES, a):
        w = random_operand(2, N, K, device=device, block_size=block_size, scale_dtype=dtype)
        linear = functools.partial(fp8blk.linear, block_size=block_size, scale_format=scale_format)
        for m in ROWS:
            out = torch.cat([linear(x[:m, 1], w.codes[1], w.scales[1]), linear(x[:m], *w[:2])[:, 1]])
            note = f"{dtype}, {scale_format}, {m} rows by a matrix and then by a stack"
            assert_product(out, a[scale_format][:m].repeat(2, 1), w.values[1], note=note)


@in_every_recipe
def test_linear_with_a_static_scale(device, block_size):
    x, scale = torch.randn(max(ROWS), K, device=device).half(), torch.tensor(0.005, device=device)
    a = oracle.nearest_codes((x.double() / scale.double()).float()).view(FP8).double() * scale.double()
    for dtype, m in itertools.product(SCALE_DTYPES, ROWS):
        w = random_operand(N, K, device=device, block_size=block_size, scale_dtype=dtype)
        out = fp8blk.linear(x[:m], *w[:2], block_size=block_size, input_scale=scale)
        assert_product(out, a[:m], w.values, note=f"{dtype}, {m} rows")


@pytest.mark.parametrize("scale", [0.37, 3.0, 2.0**-70, 2.0**70, -0.37])
@pytest.mark.parametrize("k", [256, 203])
def test_codes_of_a_static_scale(device, k, scale):
    """An identity weight whose scale cancels the tokens' gives their codes back."""
    scale = torch.tensor(scale, device=device)
    identity = torch.eye(k, device=device).to(FP8), scale.reciprocal().view(1, 1)
    for dtype in FLOATS:
        x = (hard_values(12, k, torch.float32).to(device) * scale).to(dtype).nan_to_num()
        codes = oracle.nearest_codes((x.double() / scale.double()).float()).view(FP8)
        out = fp8blk.linear(x, *identity, block_size=(-1, -1), input_scale=scale)
        assert torch.equal(out.to(FP8).float(), codes.float()), dtype


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_per_token_codes(device, dtype):
    """Rows that a GPU holds in one, two and four strips for each thread, and rows too long for that."""
    sizes = [(18, 16), (18, 7168), (18, 8208), (18, 32784), (16, 65552)]
    for m, k in sizes + [(4100, 528), (300, 7168), (140, 16384)] * (device == "cuda"):
        x = hard_values(m, k, dtype).to(device)
        for got, expected in zip(fp8blk.quantize(x, -1), oracle.quantize(x, (1, -1)), strict=True):
            assert_same_bits(got, expected, f"M {m} K {k}")


@pytest.mark.parametrize("scale_format", ["fp32", "ue8m0"])
@pytest.mark.parametrize("shape", [(1100, 144), (70, 4203)], ids=str)
def test_per_tensor_weights(device, shape, scale_format):
    for dtype in FLOATS:
        w = torch.randn(3, *shape, device=device).to(dtype)
        w[0, -1, -1], w[2, 5, 7] = 37, torch.inf
        for matrix, q, scales in zip(
            w, *fp8blk.quantize_weight(w, (-1, -1), scale_format=scale_format), strict=True
        ):
            codes, scale = oracle.quantize(matrix, (-1, -1), scale_format != "fp32")
            assert_same_bits(q, codes)
            assert_same_bits(
                scales, scale if scale_format == "fp32" else oracle.packed(scale.expand(len(q), 1))
            )
