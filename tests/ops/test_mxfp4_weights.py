"""MXFP4 weights in the products and the weight tools."""

import pytest
import torch

import fp8blk
from support import oracle
from support.example_calls import raw
from support.mxfp4_weights import BLOCK, random_mxfp4
from support.operands import STRIDINGS, random_operand, restrided

FP4, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu


def activations(*shape, device, group=32, scale_dtype=torch.float32):
    return random_operand(*shape, device=device, block_size=(1, group), scale_dtype=scale_dtype)


@pytest.mark.parametrize("dtypes", [(torch.uint8, torch.uint8), (FP4, E8M0)])
def test_dequantize_weight_takes_every_code_and_exponent(device, dtypes):
    w = random_mxfp4(2, 64, 330, device=device, exponents=(0, 255))
    got = fp8blk.dequantize_weight(
        w.codes.view(dtypes[0]), w.scales.view(dtypes[1]), BLOCK, dtype=torch.float32
    )
    oracle.assert_same_bits(got, w.values.float())


@pytest.mark.parametrize("k", [2, 32, 70, 128, 416])
@pytest.mark.parametrize(
    ("group", "scale_dtype"), [(32, torch.float32), (32, torch.int32), (128, torch.uint8)]
)
def test_gemm(device, k, group, scale_dtype):
    a = activations(19, k, device=device, group=group, scale_dtype=scale_dtype)
    w, bias = random_mxfp4(72, k, device=device), torch.randn(72, device=device)
    out = fp8blk.gemm(*a[:2], w.codes.view(FP4), w.scales, bias, block_size=BLOCK)
    oracle.assert_product(out, a.values, w.values, bias)


@pytest.mark.parametrize("striding", STRIDINGS)
def test_any_strides(device, striding):
    a, w = activations(5, 256, device=device), random_mxfp4(40, 256, device=device)
    out = fp8blk.gemm(*a[:2], restrided(w.codes, striding), restrided(w.scales, striding), block_size=BLOCK)
    oracle.assert_product(out, a.values, w.values)


def test_a_small_block_counts_beside_a_huge_one(device):
    a, w = activations(4, 256, device=device), random_mxfp4(64, 256, device=device, exponents=(60, 200))
    kept = torch.arange(256, device=device) // 32 == torch.arange(4, device=device)[:, None]
    oracle.bits(a.codes)[~kept] = 0
    out = fp8blk.gemm(*a[:2], *w[:2], block_size=BLOCK, out_dtype=torch.float32)
    expected, terms = (a.values * kept) @ w.values.T, (a.values * kept).abs() @ w.values.abs().T
    assert ((out - expected).abs() <= 1e-3 * terms).all()


@pytest.mark.parametrize("scale_format", ["fp32", "ue8m0"])
@pytest.mark.parametrize("k", [96, 384])
def test_linear_quantizes_in_groups_of_128(device, scale_format, k):
    x, w = torch.randn(7, k, device=device).bfloat16(), random_mxfp4(48, k, device=device)
    a = oracle.values(*oracle.quantize(x, (1, 128), power_of_two=scale_format != "fp32"), (1, 128))
    oracle.assert_product(fp8blk.linear(x, *w[:2], block_size=BLOCK, scale_format=scale_format), a, w.values)


@pytest.mark.parametrize("group", [32, 128])
def test_stacks_of_weights(device, group):
    w, a = random_mxfp4(3, 40, 256, device=device), activations(3, 6, 256, device=device, group=group)
    counts = torch.tensor([6, 6, 6], dtype=torch.int32, device=device)
    rows = (part.flatten(0, 1) for part in a[:2])
    for out in (
        fp8blk.bmm(*(part.transpose(0, 1) for part in a[:2]), *w[:2], block_size=BLOCK).transpose(0, 1),
        fp8blk.masked_gemm(*a[:2], *w[:2], counts, block_size=BLOCK),
        fp8blk.grouped_gemm(*rows, *w[:2], counts.cumsum(0).int(), block_size=BLOCK).unflatten(0, (3, 6)),
    ):
        for e in range(3):
            oracle.assert_product(out[e], a.values[e], w.values[e])


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 64), (3, 0, 64), (3, 8, 0)])
def test_empty_operands(device, m, n, k):
    w = random_mxfp4(n, k, device=device)
    out = fp8blk.linear(torch.ones(m, k, device=device), *w[:2], block_size=BLOCK)
    assert torch.equal(out, torch.zeros(m, n, device=device))


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("packed", [False, True])
def test_shards_hold_the_same_values(device, dim, packed):
    w = random_mxfp4(2, 6, 192, device=device)
    scales = fp8blk.pack_weight_scales(*w[:2], BLOCK) if packed else w.scales
    for rank, expected in enumerate(w.values.chunk(2, dim)):
        shard = fp8blk.shard_weight(
            w.codes.view(FP4), scales, dim=dim, rank=rank, world_size=2, block_size=BLOCK
        )
        assert torch.equal(fp8blk.dequantize_weight(*shard).double(), expected)


def test_requantize_weight_makes_fp8(device):
    w = random_mxfp4(130, 320, device=device)
    got = fp8blk.requantize_weight(*w[:2], BLOCK, to=(128, 128))
    for part, expected in zip(got, oracle.quantize(w.values, (128, 128)), strict=True):
        oracle.assert_same_bits(part, expected)


def test_fakes_give_the_real_results_shapes(device):
    x, w = torch.randn(3, 64, device=device), random_mxfp4(8, 64, device=device)
    ops, checks = torch.ops.fp8blk, "test_faketensor"
    torch.library.opcheck(ops.linear, (x, *w[:2]), {"block_size": BLOCK}, test_utils=checks)
    torch.library.opcheck(ops.dequantize_weight, (*w[:2], BLOCK), test_utils=checks)


@pytest.mark.parametrize("group", [32, 128])
@pytest.mark.parametrize("biased", [False, True])
def test_gemm_silu_mul_quantize_gives_the_bits_of_its_two_steps(device, group, biased):
    a, w = activations(21, 256, device=device, group=group), random_mxfp4(192, 256, device=device)
    bias = torch.randn(192, device=device) if biased else None
    product = fp8blk.gemm(*a[:2], *w[:2], bias, block_size=BLOCK)
    oracle.assert_product(product, a.values, w.values, bias)
    got = fp8blk.gemm_silu_mul_quantize(*a[:2], *w[:2], bias, block_size=BLOCK)
    for part, expected in zip(got, fp8blk.silu_mul_quantize(product, group_size=BLOCK[1]), strict=True):
        oracle.assert_same_bits(part, expected)


@pytest.mark.parametrize("group", [32, 128])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_products_into_the_callers_tensor(device, group, dtype):
    w, a = random_mxfp4(2, 40, 256, device=device), activations(2, 6, 256, device=device, group=group)
    counts = torch.tensor([6, 4], dtype=torch.int32, device=device)
    ids = torch.tensor([0] * 6 + [1] * 4 + [-1] * 2, dtype=torch.int32, device=device)
    buffer = torch.full((4, 2, 6, 48), 7, dtype=dtype, device=device)
    dense, batched, masked, padded = buffer[..., :40]
    for e in range(2):
        raw("_gemm_into")(dense[e], a.codes[e], a.scales[e], w.codes[e], w.scales[e], block_size=BLOCK)
    raw("_bmm_into")(*(part.transpose(0, 1) for part in (batched, *a[:2])), *w[:2], block_size=BLOCK)
    raw("_masked_gemm_into")(masked, *a[:2], *w[:2], counts, 5, block_size=BLOCK)
    rows = (part.flatten(0, 1) for part in (padded, *a[:2]))
    raw("_padded_gemm_into")(*rows, *w[:2], ids, None, True, None, block_size=BLOCK)
    for e, count in enumerate(counts.tolist()):
        for out in (dense[e], batched[e], masked[e, :count], padded[e, :count]):
            oracle.assert_product(out, a.values[e, : len(out)], w.values[e])
    assert (buffer[..., 40:] == 7).all() and (masked[1, 4:] == 7).all() and not padded[1, 4:].any()


def test_moe_into_the_callers_tensor(device):
    w13, w2 = random_mxfp4(3, 128, 128, device=device), random_mxfp4(3, 128, 64, device=device)
    x, ids = torch.randn(5, 128, device=device).bfloat16(), torch.randint(3, (5, 2), device=device)
    arguments = (x, *w13[:2], *w2[:2], ids, torch.rand(5, 2, device=device))
    out = torch.empty_like(x)
    fp8blk.moe(*arguments, block_size=BLOCK, out=out)
    oracle.assert_same_bits(out, fp8blk.moe(*arguments, block_size=BLOCK))
