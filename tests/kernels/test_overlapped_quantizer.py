"""`linear` where its quantizer runs beside the GEMM, which waits for each piece of the tokens."""

import pytest
import torch

import fp8blk
from fp8blk._library import describe_plan
from support.operands import hard_values, random_operand
from support.oracle import assert_same_bits
from support.replays import wrong_values_in_replays

pytestmark = pytest.mark.gpu

SHAPES = [(4096, 2112, 7168), (4001, 2112, 7000), (4096, 4096, 7168), (4096, 7168, 16384), (8192, 640, 7176)]


@pytest.fixture(scope="module")
def streamed():
    device = torch.cuda.current_device()
    if torch.cuda.get_device_capability(device) != (9, 0):
        pytest.skip("only sm90 has the streaming quantizer")
    shapes = [shape for shape in SHAPES if "beside" in describe_plan(*shape, (128, 128), True, device)]
    assert len(shapes) >= 3, "the planner no longer streams these; choose shapes that it does"
    return [(m, k, random_operand(n, k, device="cuda", block_size=(128, 128))[:2]) for m, n, k in shapes]


def in_two_steps(x, w, scale_format="fp32"):
    return fp8blk.gemm(*fp8blk.quantize(x, scale_format=scale_format), *w, out_dtype=x.dtype)


@pytest.mark.parametrize(("dtype", "scale_format"), [(torch.bfloat16, "fp32"), (torch.float16, "ue8m0")])
def test_equals_quantize_then_gemm(streamed, dtype, scale_format):
    for m, k, w in streamed:
        x = torch.randn(m, k + 8, device="cuda").to(dtype)[:, :k]
        x[-40:] = hard_values(40, k, dtype)
        out, expected = fp8blk.linear(x, *w, scale_format=scale_format), in_two_steps(x, w, scale_format)
        assert torch.equal(out.isnan(), expected.isnan())
        assert_same_bits(out.nan_to_num(), expected.nan_to_num(), f"{m} x {k}")


def test_no_call_takes_the_tokens_or_the_flags_of_the_one_before(streamed):
    """The allocator gives every call the same memory. A second stream competes for the SMs."""
    for m, k, w in streamed:
        xs = torch.randn(2, m, k, device="cuda").bfloat16()
        expected = [in_two_steps(x, w) for x in xs]
        wrong = wrong_values_in_replays(lambda i, xs=xs, w=w: fp8blk.linear(xs[i], *w), expected, 30)
        assert wrong == 0, (m, k)
