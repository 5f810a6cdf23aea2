"""The M tail: the last few rows of a dense product, which other tiles take along."""

import pytest
import torch

import fp8blk
from fp8blk._library import describe_plan
from support.guard_bands import guarded
from support.operands import random_pair, restrided
from support.oracle import assert_product, assert_same_bits
from support.planned_cases import H100
from support.replays import wrong_values_in_replays

M_TAIL = "M tail"
# One row and whole slices, one wave and several, ragged N and K.
SHAPES = [(517, 8192, 4096), (1035, 4090, 2100), (1032, 5120, 3200), (264, 6144, 2176), (513, 4096, 4096)]


@pytest.mark.skipif("90a" not in fp8blk.build_info()["cuda_archs"], reason="needs the sm90 planner")
@pytest.mark.parametrize("sizes", SHAPES, ids=str)
def test_an_h100_gives_these_shapes_an_m_tail(sizes):
    """So that a refit which changes that shows without a GPU."""
    assert M_TAIL in describe_plan(*sizes, (128, 128), False, H100)


@pytest.fixture(params=[pytest.param(sizes, marks=pytest.mark.gpu) for sizes in SHAPES], ids=str)
def shape(request):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only sm90 has the variants with an M tail")
    plan = describe_plan(*request.param, (128, 128), False, torch.cuda.current_device())
    assert M_TAIL in plan, "the planner no longer gives this shape an M tail; choose one that it does"
    return request.param


@pytest.mark.parametrize(
    ("block_size", "scale_dtype", "out_dtype", "with_bias"),
    [
        ((128, 128), torch.float32, torch.bfloat16, False),
        ((128, 128), torch.int32, torch.float16, True),
        ((64, 256), torch.bfloat16, torch.float32, True),
        ((1, -1), torch.float32, torch.bfloat16, True),
        ((-1, -1), torch.float32, torch.float32, False),
    ],
    ids=str,
)
def test_a_row_has_the_same_bits_in_the_m_tail_as_in_a_tile(
    shape, block_size, scale_dtype, out_dtype, with_bias
):
    m, n, k = shape
    a, w = random_pair((m + 128, k), (n, k), "cuda", block_size, (scale_dtype,) * 2)
    bias = torch.randn(n, device="cuda") if with_bias else None
    call = {
        "w": w.codes,
        "w_scales": w.scales,
        "bias": bias,
        "block_size": block_size,
        "out_dtype": out_dtype,
    }
    with fp8blk.config(batch_invariant=True):
        out = guarded(fp8blk.gemm, call | {"a": a.codes[:m], "a_scales": a.scales[:m]})
        assert_same_bits(out, fp8blk.gemm(*a[:2], **call)[:m])
    assert_product(out, a.values[:m], w.values, bias)


@pytest.mark.parametrize("striding", ["contiguous", "transposed", "padded", "misaligned"])
def test_the_m_tail_follows_the_strides_of_its_scales(shape, striding):
    m, n, k = shape
    a, w = random_pair((m, k), (n, k), "cuda")
    assert_product(fp8blk.gemm(a.codes, restrided(a.scales, striding), *w[:2]), a.values, w.values)


@pytest.mark.parametrize("block_size", [(128, 128), (1, -1), (-1, -1)], ids=str)
def test_one_static_scale_reaches_the_m_tail(shape, block_size):
    m, n, k = shape
    a, w = random_pair((m + 128, k), (n, k), "cuda", block_size)
    x, keywords = a.values.bfloat16(), {"block_size": block_size, "input_scale": torch.tensor(0.03).cuda()}
    with fp8blk.config(batch_invariant=True):
        assert_same_bits(fp8blk.linear(x[:m], *w[:2], **keywords), fp8blk.linear(x, *w[:2], **keywords)[:m])


def test_replays_beside_a_competing_stream_keep_the_bits(shape):
    m, n, k = shape
    pairs = [random_pair((m, k), (n, k), "cuda") for _ in range(2)]
    calls = [(*a[:2], *w[:2]) for a, w in pairs]
    expected = [fp8blk.gemm(*call) for call in calls]
    assert wrong_values_in_replays(lambda i: fp8blk.gemm(*calls[i]), expected, 200) == 0
