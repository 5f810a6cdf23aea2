"""docs/limits.md: the largest sizes work, and one more is refused before anything is allocated."""

import pytest
import torch

import fp8blk
from support.operands import ones

pytestmark = pytest.mark.gpu

LARGEST = 10**9
MOST_EXPERTS = 8192


@pytest.fixture(autouse=True)
def return_gpu_memory():
    yield
    torch.cuda.empty_cache()


def broadcast(*shape, dtype=torch.bfloat16):
    """Ones that take no memory."""
    return torch.ones(1, device="cuda").to(dtype).expand(shape)


def operand(*shape, bn=1):
    scales = broadcast(*shape[:-2], -(-shape[-2] // bn), -(-shape[-1] // 128), dtype=torch.float32)
    return broadcast(*shape, dtype=torch.float8_e4m3fn), scales


def moe_arguments(tokens, experts):
    ids = torch.full((1, 1), experts - 1, device="cuda").expand(tokens, 2)
    weights = *operand(experts, 32, 16, bn=128), *operand(experts, 16, 16, bn=128)
    return broadcast(tokens, 16), *weights, ids, broadcast(tokens, 2)


OVER = LARGEST + 1
TOO_LARGE = [
    ("gemm", "M", lambda: (*operand(OVER, 128), *operand(128, 128, bn=128))),
    ("gemm", "N", lambda: (*operand(128, 128), *operand(OVER, 128, bn=128))),
    ("gemm", "K", lambda: (*operand(128, OVER), *operand(128, OVER, bn=128))),
    ("bmm", "E", lambda: (*operand(1, OVER, 128), *operand(OVER, 128, 128, bn=128))),
    ("linear", "M", lambda: (broadcast(OVER, 1, 128), *operand(128, 128, bn=128))),
    ("quantize", "K", lambda: (broadcast(1, OVER),)),
    ("quantize_weight", "K", lambda: (broadcast(1, OVER),)),
    ("dequantize", "K", lambda: operand(1, OVER)),
    ("dequantize_weight", "K", lambda: operand(1, OVER)),
    ("silu_mul_quantize", "K", lambda: (broadcast(1, 2 * OVER),)),
    ("rms_norm_quantize", "K", lambda: (broadcast(1, OVER), broadcast(OVER))),
    ("rms_norm_quantize", "the number of rows", lambda: (broadcast(OVER, 1), broadcast(1))),
    ("moe", r"T \* top_k", lambda: moe_arguments(LARGEST // 2 + 1, 2)),
]


def assert_refused_at_once(op, arguments, message):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with pytest.raises(RuntimeError, match=rf"fp8blk\.{op}: {message}"):
        getattr(fp8blk, op)(*arguments)
    assert torch.cuda.max_memory_allocated() == before


@pytest.mark.parametrize(
    ("op", "what", "arguments"), TOO_LARGE, ids=[f"{row[0]} {row[1]}" for row in TOO_LARGE]
)
def test_a_size_past_the_limit(op, what, arguments):
    assert_refused_at_once(op, arguments(), rf"{what} is 100000000[12], expected at most 10\*\*9")


def test_the_most_experts_and_one_more():
    expected = fp8blk.moe(*moe_arguments(3, 1))
    assert expected.all() and torch.equal(fp8blk.moe(*moe_arguments(3, MOST_EXPERTS)), expected)
    with fp8blk.config(backend="native"):
        assert_refused_at_once(
            "moe", moe_arguments(3, MOST_EXPERTS + 1), "w13 has 8193 experts, expected at most 8192"
        )


def test_the_longest_k():
    x = torch.full((1, LARGEST), 448.0, dtype=torch.bfloat16, device="cuda")
    a, a_scales = fp8blk.quantize(x)
    assert a.view(torch.uint8).min() == 0x7E and (a_scales == 1).all()
    a.view(torch.uint8).fill_(0x38)
    assert fp8blk.gemm(a, a_scales, a, a_scales, out_dtype=torch.float32).item() == LARGEST


def test_the_largest_m_and_n():
    """Takes 19 GB."""
    tall, one_row = ones(LARGEST, 16, device="cuda"), ones(1, 16, device="cuda")
    for a, w in [(tall, one_row), (one_row, tall)]:
        out = fp8blk.gemm(a, operand(*a.shape)[1], w, operand(*w.shape, bn=128)[1])
        assert out.min() == out.max() == 16
        del out
