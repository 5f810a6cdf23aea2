"""Requantizing, sharding and converting quantized weights."""

import itertools
import math

import pytest
import torch

import fp8blk
from fp8blk._backends.reference import pieces
from support import oracle
from support.operands import (
    FLOATS,
    FP8,
    SCALE_DTYPES,
    STRIDINGS,
    hard_values,
    ones,
    random_operand,
    restrided,
    stored_as,
    unit,
)
from support.oracle import assert_same_bits, bits

BLOCK_SIZES = [(128, 128), (1, 32), (48, 64), (1, -1), (-1, -1)]
EMPTY_SHAPES = [(0, 256), (4, 0), (0, 0), (0, 4, 256), (2, 0, 256)]
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


@pytest.fixture
def small_pieces(monkeypatch):
    """Cuts these tests' weights as large ones are cut."""
    monkeypatch.setattr(pieces, "_values_per_piece", lambda _: 20_000)


def weights(device, shapes=((192, 200), (2, 129, 131)), block_sizes=BLOCK_SIZES, dtypes=SCALE_DTYPES):
    """Each block size with each scale dtype, while shapes and strides take turns."""
    turns = zip(itertools.cycle(shapes), itertools.cycle(STRIDINGS))
    for block_size in block_sizes:
        for dtype, (shape, striding) in zip(dtypes, turns, strict=False):
            w = random_operand(*shape, device="cpu", block_size=block_size, scale_dtype=dtype)
            yield *(restrided(t.to(device), striding) for t in w[:2]), block_size, w.values.float()
        next(turns)


def assert_is_quantized(results, values, block_size, scale_format):
    """test_quantize_weight.py holds quantize_weight on the CPU to the oracle."""
    expected = fp8blk.quantize_weight(values, block_size, scale_format=scale_format)
    for got, want in zip(results, expected, strict=True):
        assert got.is_contiguous()
        assert_same_bits(got, want, f"{tuple(values.shape)} to {block_size} {scale_format}")


def test_requantize_by_hand(device):
    q = torch.tensor([[448.0, 16], [448, -32]], device=device).to(FP8)
    scales = torch.tensor([[0.75], [3]], device=device)
    codes, scale = fp8blk.requantize_weight(q, scales, (1, -1), to=(-1, -1))
    assert (codes.float().tolist(), scale.tolist()) == ([[112, 4], [448, -32]], [[3]])
    codes, packed = fp8blk.requantize_weight_ue8m0(q, scales, (1, -1))
    assert (codes.float().tolist(), packed.tolist()) == ([[320, 12], [320, -24]], [[127], [129]])


@pytest.mark.usefixtures("small_pieces")
def test_requantize_between_any_two_recipes(device):
    targets = zip(itertools.cycle(BLOCK_SIZES), itertools.cycle(["fp32", "ue8m0", "pow2"]))
    for (q, scales, block_size, values), (to, scale_format) in zip(weights(device), targets, strict=False):
        results = fp8blk.requantize_weight(q, scales, block_size, to=to, scale_format=scale_format)
        assert_is_quantized(results, values, to, scale_format)


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("to", [(1, 32), (128, 128), (-1, 1)], ids=str)
def test_requantize_tiny_huge_and_non_finite_values(device, to):
    q, scales = fp8blk.quantize_weight(hard_values(150, 300, torch.float32).flip(0), (1, 128))
    values = fp8blk.dequantize_weight(q, scales, (1, 128), dtype=torch.float32)
    for scale_format in ("fp32", "ue8m0"):
        results = fp8blk.requantize_weight(
            q.to(device), scales.to(device), (1, 128), to=to, scale_format=scale_format
        )
        assert_is_quantized(results, values, to, scale_format)


def test_requantize_to_ue8m0_costs_a_second_rounding(device):
    w = torch.randn(2048, 1024, device=device)
    first = fp8blk.quantize_weight(w)
    second = fp8blk.requantize_weight_ue8m0(*first)
    third = fp8blk.requantize_weight_ue8m0(*second)
    once, twice, thrice = (fp8blk.dequantize_weight(*q, dtype=torch.float32) for q in (first, second, third))
    assert_is_quantized(second, once.cpu(), (128, 128), "ue8m0")
    assert oracle.relative_error(once, w) == pytest.approx(0.0265, abs=3e-4)
    assert oracle.relative_error(twice, w) == pytest.approx(0.0374, abs=1e-3)
    assert_same_bits(thrice, twice, "powers of two are not rounded again")


def test_shards_that_cut_a_block_by_hand(device):
    w, w_scales = ones(128, 384, device=device), torch.tensor([[1.0, 2, 4]], device=device)
    for rank, (halves, expected) in enumerate([([1, 1, 2], 256), ([2, 4, 4], 640)]):
        q, scales, block_size = fp8blk.shard_weight(w, w_scales, dim=1, rank=rank, world_size=2)
        assert (scales.tolist(), block_size) == ([halves], (128, 64))
        assert_same_bits(q, w.chunk(2, 1)[rank])
        a = unit(4, 192, device=device, block_size=(1, 64))
        assert (fp8blk.gemm(*a, q, scales, block_size=block_size) == expected).all()


@pytest.mark.parametrize(
    ("shape", "block_size", "dim", "world_size", "expected"),
    [
        ((576, 512), (128, 128), 1, 2, (128, 128)),
        ((576, 512), (128, 128), 0, 1, (128, 128)),
        ((576, 512), (128, 128), 0, 2, (32, 128)),
        ((576, 512), (128, 128), -1, 8, (128, 64)),
        ((130, 200), (128, 128), -2, 2, (1, 128)),
        ((130, 200), (1, 32), 1, 2, (1, 4)),
        ((130, 200), (1, -1), 1, 2, (1, -1)),
        ((130, 200), (-1, -1), 0, 2, (-1, -1)),
        ((4, 130, 200), (128, 128), 0, 2, (128, 128)),
        ((4, 192, 200), (128, 128), 1, 2, (32, 128)),
    ],
)
def test_shards_block_size(shape, block_size, dim, world_size, expected):
    w = unit(*shape, device="cpu", block_size=block_size)
    for rank in range(world_size):
        assert (
            fp8blk.shard_weight(*w, dim=dim, rank=rank, world_size=world_size, block_size=block_size)[2]
            == expected
        )


@pytest.mark.parametrize(
    ("shape", "dim"),
    [((201, 200), 0), ((130, 600), 1), ((3, 70, 200), 0), ((2, 576, 70), -2), ((2, 70, 576), 2)],
    ids=str,
)
def test_shards_are_lossless(device, shape, dim):
    ranks = itertools.cycle([1, 2, 0, 2, 1])
    for (q, scales, block_size, values), rank in zip(weights(device, [shape]), ranks, strict=False):
        shard = fp8blk.shard_weight(q, scales, dim=dim, rank=rank, world_size=3, block_size=block_size)
        assert shard[0].is_contiguous() and shard[1].is_contiguous() and shard[1].dtype == scales.dtype
        assert_same_bits(shard[0], q.chunk(3, dim)[rank])
        got = fp8blk.dequantize_weight(*shard, dtype=torch.float32)
        assert_same_bits(got, values.chunk(3, dim)[rank], f"{block_size} {scales.dtype} rank {rank}")


@pytest.mark.parametrize(
    "call",
    [
        fp8blk.dequantize_weight,
        fp8blk.unpack_weight_scales,
        fp8blk.prepare_weight,
        lambda q, scales: fp8blk.shard_weight(q, scales, dim=0, rank=1, world_size=2),
        lambda q, scales: fp8blk.linear(torch.ones(2, 256), q, scales),
    ],
)
def test_packed_scales_of_a_lower_block_are_refused(call):
    w = torch.randn(200, 256).clamp(-1, 1)
    w[130] *= 8
    q, scales = fp8blk.quantize_weight(w, (1, 128), scale_format="ue8m0")
    with pytest.raises(RuntimeError, match=r"scales\[130\] has other scales than row 128, expected the same"):
        call(q, scales)
    scales[130] = scales[128] | 0x7F000000  # a spare byte may hold anything
    call(q, scales)


def test_fnuz_of_every_code(device):
    codes = torch.arange(256, device=device).to(torch.uint8).view(FP8)
    fnuz, scale = fp8blk.to_fnuz(codes, torch.tensor(0.75, device=device))
    assert (fnuz.dtype, scale.item()) == (torch.float8_e4m3fnuz, 1.5)
    assert bits(fnuz)[[0x80, 0x7F, 0xFF]].tolist() == [0, 0x80, 0x80]
    torch.testing.assert_close(
        fnuz.cpu().float() * 1.5, codes.cpu().float() * 0.75, rtol=0, atol=0, equal_nan=True
    )
    assert bits(codes).tolist() == list(range(256))


@pytest.mark.usefixtures("small_pieces")
def test_fnuz_keeps_the_values(device):
    for q, scales, block_size, values in weights(device, block_sizes=[(128, 128), (1, 32)]):
        bits(q)[..., -1, -1], values[..., -1, -1] = 0x80, 0
        fnuz, doubled = fp8blk.to_fnuz(q, scales)
        assert doubled.dtype == scales.dtype
        block_scales = fp8blk.unpack_weight_scales(q, doubled, block_size)
        assert torch.equal(oracle.values(fnuz.cpu(), block_scales.cpu(), block_size).float(), values)


def test_fnuz_exponent_bytes_do_not_wrap(device):
    q, exponents = (
        ones(1, 128, device=device),
        torch.tensor([[0, 255, 254, 127]], dtype=torch.uint8, device=device),
    )
    for dtype in (torch.uint8, torch.float8_e8m0fnu, torch.int32):
        assert fp8blk.to_fnuz(q, exponents.view(dtype))[1].view(torch.uint8).tolist() == [[1, 255, 255, 128]]


def mxfp4_values(blocks, scales):
    table, pairs = torch.tensor(E2M1, dtype=torch.float64), blocks.long()
    return (torch.stack([table[pairs % 16], table[pairs // 16]], -1).flatten(-2) * scales[..., None]).flatten(
        -2
    )


def test_mxfp4_by_hand(device):
    blocks = torch.tensor([[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 2] * 4, dtype=torch.uint8)
    scales = torch.tensor([127, 129, 0, 255], dtype=torch.uint8)
    out = fp8blk.dequantize_mxfp4(blocks.to(device), scales.to(device))
    expected = [value * scale for scale in (1, 4, 2.0**-127) for value in E2M1 * 2]
    assert_same_bits(out[:96], torch.tensor(expected, dtype=torch.bfloat16))
    assert out.shape == (128,) and out[96:].isnan().all()


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("shape", [(5,), (700,), (70, 18), (2, 70, 9), (0, 3), (3, 0)], ids=str)
def test_mxfp4(device, shape):
    blocks, scales = torch.randint(256, (*shape, 16), dtype=torch.uint8), 2.0 ** torch.randint(-12, 12, shape)
    for storage, dtype, striding in zip(SCALE_DTYPES, FLOATS * 2, STRIDINGS[1:], strict=True):
        arguments = (restrided(t.to(device), striding) for t in (blocks, stored_as(scales, storage)))
        out = fp8blk.dequantize_mxfp4(*arguments, dtype=dtype)
        assert out.is_contiguous()
        assert_same_bits(out, mxfp4_values(blocks, scales).to(dtype), f"{storage} {dtype} {striding}")


@pytest.mark.parametrize("block_size", BLOCK_SIZES, ids=str)
def test_packed_and_block_scales(device, block_size, monkeypatch):
    monkeypatch.setattr(pieces, "_values_per_piece", lambda _: 150)
    for shape, dtype, striding in zip(
        [(192, 576), (2, 129, 131)] * 3, SCALE_DTYPES, STRIDINGS[1:], strict=True
    ):
        q, unit_scales = unit(*shape, device=device, block_size=block_size)
        scales = 2.0 ** torch.randint(-12, 12, unit_scales.shape)
        stored = restrided(stored_as(scales, dtype, shape[-2], block_size[0]).to(device), striding)
        per_row = oracle.spread(scales, (shape[-2], scales.shape[-1]), (block_size[0], 1))
        assert_same_bits(fp8blk.pack_weight_scales(q, stored, block_size), oracle.packed(per_row), str(dtype))
        assert_same_bits(fp8blk.unpack_weight_scales(q, stored, block_size), scales, str(dtype))


@pytest.mark.usefixtures("small_pieces")
def test_packing_weight_scales_refuses_to_round(device):
    q, scales = unit(2, 3000, 256, device=device, block_size=(1, 32))
    scales[0, 0, 0], scales[1, 2900, 5] = math.nan, 1.5
    with pytest.raises(RuntimeError, match=r"scales\[1, 2900, 5\] is 1\.5, .*requantize_weight_ue8m0"):
        fp8blk.pack_weight_scales(q, scales, (1, 32))


@pytest.mark.parametrize("shape", EMPTY_SHAPES, ids=str)
def test_empty(device, shape):
    w = torch.empty(shape)
    for block_size, scale_format in itertools.product([(128, 128), (-1, -1)], ["pow2", "ue8m0"]):
        q, scales = (t.to(device) for t in fp8blk.quantize_weight(w, block_size, scale_format=scale_format))
        assert_is_quantized(fp8blk.requantize_weight(q, scales, block_size, to=(-1, -1)), w, (-1, -1), "fp32")
        assert_is_quantized(fp8blk.requantize_weight_ue8m0(q, scales, block_size), w, block_size, "ue8m0")
        assert [t.shape for t in fp8blk.to_fnuz(q, scales)] == [q.shape, scales.shape]
        for convert in (fp8blk.pack_weight_scales, fp8blk.unpack_weight_scales):
            assert fp8blk.dequantize_weight(q, convert(q, scales, block_size), block_size).shape == shape
        for dim in range(len(shape)):
            shard = fp8blk.shard_weight(q, scales, dim=dim, rank=1, world_size=2, block_size=block_size)
            assert fp8blk.dequantize_weight(*shard).shape == w.tensor_split(2, dim)[1].shape
