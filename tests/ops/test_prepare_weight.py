"""`prepare_weight`, and the shift of codes that it and the layers are built on."""

import pytest
import torch

import fp8blk
from fp8blk import _preparation
from fp8blk._backends.reference import pieces
from support import oracle
from support.mxfp4_weights import random_mxfp4
from support.operands import FP8, SCALE_DTYPES, Operand, restrided, stored_as

MXFP8 = (1, 32)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "_values_per_piece", lambda _: 30_000)


def quantized(w, block_size, scale_dtype=torch.uint8, power_of_two=True):
    codes, scales = oracle.quantize(w, block_size, power_of_two, eps=0)
    stored = stored_as(scales, scale_dtype, len(w), block_size[0])
    return Operand(codes, stored, oracle.values(codes, scales, block_size))


def worst_row_change(prepared, values):
    return ((oracle.values(*prepared) - values).norm(dim=-1) / values.norm(dim=-1)).nan_to_num(0).max()


def assert_unshifts(q, scales, block_size, to):
    shifted = _preparation.shift(q, scales, block_size, to)
    oracle.assert_same_bits(_preparation.unshift(*shifted[:2], to, scales, block_size, shifted.changes), q)
    return shifted


@pytest.mark.parametrize("block_size", [MXFP8, (32, 32), (128, 64), (1, 128), (48, 16), (-1, 32)])
@pytest.mark.parametrize("shape", [(384, 256), (300, 330)])
def test_fine_blocks_become_wide(device, block_size, shape):
    w = quantized(
        torch.randn(shape, device=device) * (torch.rand(shape[1], device=device) * 3).exp(), block_size
    )
    before = w.codes.clone()
    prepared = fp8blk.prepare_weight(restrided(w.codes, "odd pitch"), w.scales, block_size)
    assert prepared[2] == (128, 128) and worst_row_change(prepared, w.values) <= 1e-4
    oracle.assert_same_bits(w.codes, before)
    x = torch.randn(9, shape[1], device=device)
    out = fp8blk.linear(x, *prepared[:2], block_size=prepared[2])
    oracle.assert_product(
        out, oracle.values(*oracle.quantize(x, (1, 128)), (1, 128)), oracle.values(*prepared)
    )


@pytest.mark.parametrize("scale_dtype", SCALE_DTYPES)
def test_scales_in_any_storage(device, scale_dtype):
    w = quantized(torch.randn(160, 256, device=device), (32, 32), scale_dtype)
    prepared = fp8blk.prepare_weight(*w[:2], (32, 32))
    assert prepared[2] == (128, 128) and worst_row_change(prepared, w.values) <= 1e-4


@pytest.mark.parametrize("size", [1e-35, 1e30])
def test_a_weights_size_does_not_matter(device, size):
    w = quantized(torch.randn(128, 256, device=device) * size, MXFP8)
    prepared = fp8blk.prepare_weight(*w[:2], MXFP8)
    assert prepared[2] == (128, 128) and worst_row_change(prepared, w.values) <= 1e-4


def test_a_tiny_row_keeps_scales_of_its_own(device):
    values = torch.randn(2, 130, 256, device=device)
    values[1, 129] *= 1e-5
    codes, scales, exact = (
        torch.stack(parts) for parts in zip(*(quantized(m, MXFP8) for m in values), strict=True)
    )
    prepared = fp8blk.prepare_weight(codes, scales, MXFP8)
    assert prepared[2] == (1, 128) and worst_row_change(prepared, exact) <= 1e-4
    assert prepared[0].nbytes + prepared[1].nbytes <= 1.1 * (codes.nbytes + scales.nbytes)
    assert _preparation.choose_block_size([(codes[0], scales[0]), (codes[1], scales[1])], MXFP8) == (1, 128)
    assert len(assert_unshifts(codes, scales, MXFP8, (128, 128)).changes.places) > 200


@pytest.mark.parametrize("m", [3, 40, 129, 700])
def test_one_scale_a_row_leaves_activations_in_groups(device, m):
    values = torch.randn(520, 1056, device=device) * (torch.randn(520, 1, device=device) * 5).exp()
    q, scales, block_size = prepared = fp8blk.prepare_weight(*quantized(values, MXFP8)[:2], MXFP8)
    assert block_size == (1, 128) and scales.stride() == (1, 0)
    assert fp8blk.prepare_weight(*prepared)[0] is q
    x, bias = torch.randn(m, 1056, device=device).bfloat16(), torch.randn(520, device=device)
    a = oracle.values(*oracle.quantize(x, (1, 128)), (1, 128))
    out = fp8blk.linear(x, q, scales, bias, block_size=block_size)
    expected, terms = a @ oracle.values(*prepared).T + bias, a.abs() @ oracle.values(*prepared).abs().T
    assert ((out - expected).abs() <= 1e-3 * terms + expected.abs() / 200).all()


@pytest.mark.parametrize("tokens", [3, 60, 900])
def test_moe_with_one_scale_a_row(device, tokens):
    def experts(n, k):
        values = torch.randn(3 * n, k, device=device) / k**0.5
        values[::50] *= 1e-6
        codes, scales, _ = (part.unflatten(0, (3, n)) for part in quantized(values, MXFP8))
        return fp8blk.prepare_weight(codes, scales, MXFP8)

    w13, w2 = experts(512, 384), experts(384, 256)
    assert w13[2] == w2[2] == (1, 128)
    x, ids = torch.randn(tokens, 384, device=device).bfloat16(), torch.randint(3, (tokens, 2), device=device)
    weights = torch.rand(tokens, 2, device=device)
    with fp8blk.config(batch_invariant=True):
        out = fp8blk.moe(x, *w13[:2], *w2[:2], ids, weights, block_size=(1, 128))
        first = fp8blk.moe(x[:1], *w13[:2], *w2[:2], ids[:1], weights[:1], block_size=(1, 128))
    expected = oracle.moe(x, oracle.values(*w13), oracle.values(*w2), ids, weights, 128).sum(1)
    assert oracle.relative_error(out, expected) <= 1.5e-2
    oracle.assert_same_bits(first, out[:1])


def test_a_zero_blocks_scale_costs_its_neighbours_nothing(device):
    w = quantized(torch.randn(128, 128, device=device), MXFP8)
    oracle.bits(w.codes)[3, :32], w.scales[3, 0], w.values[3, :32] = 0, 254, 0
    prepared = fp8blk.prepare_weight(*w[:2], MXFP8)
    assert prepared[2] == (128, 128) and worst_row_change(prepared, w.values) <= 1e-4


def test_nan_stays_in_its_row(device):
    w = quantized(torch.randn(128, 128, device=device), MXFP8)
    oracle.bits(w.codes)[3, 5], w.scales[70, 1] = 0xFF, 255
    values = oracle.values(*fp8blk.prepare_weight(*w[:2], MXFP8))
    assert values.isnan().any(1).nonzero().flatten().tolist() == [3, 70]


def test_what_cannot_gain_comes_back_itself(device):
    values = torch.randn(256, 256, device=device)
    for q, scales, block_size in (
        (*quantized(values, (128, 128))[:2], (128, 128)),
        (*quantized(values, (1, -1))[:2], (1, -1)),
        (*quantized(values, (128, 64), torch.float32, power_of_two=False)[:2], (128, 64)),
        (*quantized(values[:1, :8], MXFP8)[:2], MXFP8),
        (*quantized(values[:0], MXFP8)[:2], MXFP8),
        (*(part.to("meta") for part in quantized(values, MXFP8)[:2]), MXFP8),
        (*random_mxfp4(8, 128, device="cpu")[:2], MXFP8),
    ):
        prepared = fp8blk.prepare_weight(q, scales, block_size)
        assert prepared[0] is q and prepared[1] is scales and prepared[2] == block_size


@pytest.mark.parametrize("to", [(128, 128), (1, 128)])
@pytest.mark.parametrize("exponents", [(118, 124), (0, 256)])
def test_any_bytes_come_back(device, to, exponents):
    q = torch.randint(256, (2, 200, 200), dtype=torch.uint8, device=device).view(FP8)
    assert_unshifts(q, torch.randint(*exponents, (2, 200, 7), dtype=torch.uint8, device=device), MXFP8, to)


def test_a_layer_does_not_keep_a_second_copy_as_changes(device):
    values = torch.randn(128, 128, device=device)
    values[:, 64:] *= 1e-6
    weights = [quantized(values, MXFP8)[:2]]
    assert _preparation.choose_block_size(weights, MXFP8) == (128, 128)
    assert _preparation.choose_block_size(weights, MXFP8, keeps_changes=True) is None


def test_shifting_in_place_gives_the_same(device):
    w = quantized(torch.randn(300, 256, device=device), MXFP8)
    apart = _preparation.shift(*w[:2], MXFP8, (128, 128))
    out = w.codes, torch.empty_like(apart.scales)
    in_place = _preparation.shift(*w[:2], MXFP8, (128, 128), out)
    for got, expected in zip((*out, *in_place.changes), (*apart[:2], *apart.changes), strict=True):
        oracle.assert_same_bits(got, expected)
    assert 0 < len(apart.changes.places) < w.codes.numel() / 1000
    assert apart.worst_row_change == pytest.approx(
        worst_row_change((*out, (128, 128)), w.values).item(), rel=1e-3
    )


def test_a_bad_call_is_refused(device):
    w = quantized(torch.randn(64, 64, device=device), MXFP8)
    with pytest.raises(
        RuntimeError, match=r"fp8blk.prepare_weight: scales has shape \(64, 2\), expected \(1, 1\)"
    ):
        fp8blk.prepare_weight(*w[:2])
