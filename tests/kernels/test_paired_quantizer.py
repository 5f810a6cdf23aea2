"""`linear` on a narrow weight, where pairs of CTAs quantize the tokens between them."""

import pytest
import torch

import fp8blk
from fp8blk._library import describe_plan
from support.guard_bands import guarded
from support.operands import hard_values, random_operand
from support.oracle import assert_same_bits
from support.planned_cases import H100
from support.replays import wrong_values_in_replays

SHAPES = [(4096, 576, 7168), (4001, 570, 5128), (8225, 560, 6272), (4066, 545, 6144)]


@pytest.mark.skipif("90a" not in fp8blk.build_info()["cuda_archs"], reason="needs the sm90 planner")
@pytest.mark.parametrize("sizes", SHAPES, ids=str)
def test_an_h100_pairs_these_shapes(sizes):
    """So that a refit which changes that shows without a GPU."""
    assert "in pairs" in describe_plan(*sizes, (128, 128), True, H100)


@pytest.mark.skipif("90a" not in fp8blk.build_info()["cuda_archs"], reason="needs the sm90 planner")
@pytest.mark.parametrize(("m", "paired"), [(6000, False), (16384, True), (32768, True)])
def test_several_waves_are_paired_where_that_is_faster(m, paired):
    assert ("in pairs" in describe_plan(m, 576, 7168, (128, 128), True, H100)) == paired


@pytest.fixture(params=[pytest.param(sizes, marks=pytest.mark.gpu) for sizes in SHAPES], ids=str)
def shape(request):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only sm90 has the paired variant")
    plan = describe_plan(*request.param, (128, 128), True, torch.cuda.current_device())
    assert "in pairs" in plan, "the planner no longer pairs this shape; choose one that it does"
    return request.param


def tokens(m, k, dtype):
    x = torch.randn(m, k + 8, device="cuda").to(dtype)[:, :k]
    x[-40:] = hard_values(40, k, dtype)
    return x


def assert_same_but_for_nans(out, expected):
    assert torch.equal(out.isnan(), expected.isnan())
    assert_same_bits(out.nan_to_num(), expected.nan_to_num())


@pytest.mark.parametrize(("dtype", "scale_format"), [(torch.bfloat16, "fp32"), (torch.float16, "ue8m0")])
def test_equals_quantize_then_gemm(shape, dtype, scale_format):
    m, n, k = shape
    w, w_scales, _ = random_operand(n, k, device="cuda", block_size=(128, 128))
    x, bias = tokens(m, k, dtype), torch.randn(n, device="cuda")
    expected = fp8blk.gemm(*fp8blk.quantize(x, scale_format=scale_format), w, w_scales, bias, out_dtype=dtype)
    call = {"x": x, "w": w, "w_scales": w_scales, "bias": bias, "scale_format": scale_format}
    assert_same_but_for_nans(guarded(fp8blk.linear, call), expected)


@pytest.mark.parametrize("block_size", [(128, 128), (1, -1), (-1, -1)])
@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.bfloat16, 0.003), (torch.float16, 0.01), (torch.bfloat16, 1e-20)]
)
def test_a_static_scale_gives_the_bits_of_a_separate_quantizer(shape, block_size, dtype, scale):
    m, n, k = shape
    w = random_operand(n, k, device="cuda", block_size=block_size)[:2]
    x, keywords = tokens(m, k, dtype), {"block_size": block_size, "input_scale": torch.tensor(scale).cuda()}
    misaligned = torch.empty(m, k + 1, device="cuda", dtype=dtype)[:, 1:].copy_(x)  # which TMA cannot read
    with fp8blk.config(batch_invariant=True):
        assert_same_but_for_nans(fp8blk.linear(x, *w, **keywords), fp8blk.linear(misaligned, *w, **keywords))


def test_replays_beside_a_competing_stream_keep_the_bits(shape):
    m, n, k = shape
    w = random_operand(n, k, device="cuda", block_size=(128, 128))[:2]
    xs = torch.randn(2, m, k, device="cuda").bfloat16()
    expected = [fp8blk.gemm(*fp8blk.quantize(x), *w) for x in xs]
    assert wrong_values_in_replays(lambda i: fp8blk.linear(xs[i], *w), expected, 50) == 0
