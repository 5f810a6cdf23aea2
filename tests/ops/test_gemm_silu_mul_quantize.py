"""`gemm_silu_mul_quantize` has the bits of its two steps, whether or not one kernel does both."""

import pytest
import torch

import fp8blk
from support.guard_bands import guarded
from support.launches import launched_by
from support.operands import random_pair
from support.oracle import assert_same_bits


def operands(m, inner, k, device, block_size=(128, 128)):
    a, w = random_pair((m, k), (2 * inner, k), device, block_size)
    return {"a": a.codes, "a_scales": a.scales, "w": w.codes, "w_scales": w.scales, "block_size": block_size}


def assert_equals_two_steps(call, product_dtype=torch.bfloat16, **storage):
    gate_up = fp8blk.gemm(**call, out_dtype=product_dtype)
    expected = fp8blk.silu_mul_quantize(gate_up, call["block_size"][1], **storage)
    results = guarded(fp8blk.gemm_silu_mul_quantize, call | storage | {"product_dtype": product_dtype})
    for result, want in zip(results, expected, strict=True):
        assert_same_bits(result, want)


@pytest.mark.parametrize("sizes", [(5, 200, 272), (130, 256, 384), (0, 128, 128), (3, 0, 128), (100, 128, 0)])
@pytest.mark.parametrize("block_size", [(128, 128), (1, 32), (64, 128)])
def test_equals_its_two_steps(device, sizes, block_size):
    call = operands(*sizes, device, block_size)
    assert_equals_two_steps(call)
    assert_equals_two_steps(call, torch.float16, scale_layout="row")
    assert_equals_two_steps(call | {"bias": torch.randn(2 * sizes[1], device=device)})
    assert_equals_two_steps(call, torch.float32, scale_format="ue8m0")


def kernels_launched(call):
    return sum("fp8blk" in name for name in launched_by([lambda: fp8blk.gemm_silu_mul_quantize(**call)]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes", [(4096, 2048, 1024), (2001, 4224, 400), (8200, 1152, 128), (120, 16384, 2176)]
)
@pytest.mark.parametrize("num_sms", [None, 131])
def test_many_rows_take_one_kernel_and_keep_the_bits(sizes, num_sms):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only sm90 has the fused kernel")
    call = operands(*sizes, "cuda")
    call["a"].view(torch.uint8)[-2, 5] = 0x7F  # NaN
    with fp8blk.config(num_sms=num_sms):
        assert_equals_two_steps(call)
        assert_equals_two_steps(call, torch.float16, scale_layout="row")
        assert kernels_launched(call) == 1
