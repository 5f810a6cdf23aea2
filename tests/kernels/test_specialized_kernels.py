"""The usual product runs a specialized sm90 kernel, which must give the bits of the general one."""

from functools import partial

import pytest
import torch

import fp8blk
from support import oracle
from support.launches import launched_by
from support.operands import hard_values, random_pair, restrided, spoil_next_result
from support.oracle import assert_product, assert_same_bits
from support.planned_cases import specialized_cases_by_path

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0), reason="needs sm90"
    ),
]


def forms_launched(calls):
    """For each product that the calls launch, whether it is specialized."""
    return ["specialized_gemm_kernel" in name for name in launched_by(calls) if "gemm_kernel" in name]


def for_the_general_kernel(w):
    return w.codes, restrided(w.scales, "every other")


@pytest.mark.parametrize("part", range(2))
def test_every_specialized_path_equals_the_general_one(part):
    paths = list(specialized_cases_by_path(torch.cuda.current_device()).items())[part::2]
    assert paths
    for path, cases in paths:
        for case in cases:
            a, w = random_pair((case.m, case.k), (case.n, case.k), "cuda", case.block_size)
            product, bk = partial(getattr(fp8blk, case.op), block_size=case.block_size), case.block_size[1]
            tokens, values = a[:2], a.values
            if case.op == "linear":
                tokens = (a.values.bfloat16(),)
                values = oracle.values(*fp8blk.quantize(*tokens, bk), (1, bk))
            with fp8blk.config(num_sms=case.num_sms):
                spoil_next_result(case.m, case.n, dtype=torch.bfloat16, device="cuda")
                specialized = product(*tokens, *w[:2])
                general = product(*tokens, *for_the_general_kernel(w))
            assert_same_bits(specialized, general, f"{path}, {case}")
            assert_product(specialized, values, w.values, note=f"{path}, {case}")


@pytest.mark.parametrize("scale_format", ["fp32", "pow2", "ue8m0"])
@pytest.mark.parametrize(("n", "k"), [(192, 1152), (2048, 192), (520, 80)])
def test_specialized_kernels_quantize_hard_values_alike(n, k, scale_format):
    _, w = random_pair((1, k), (n, k), "cuda")
    for m in (1, 3, 8, 16, 24, 100):
        x = hard_values(m, k, torch.bfloat16).cuda()
        specialized = fp8blk.linear(x, *w[:2], scale_format=scale_format)
        general = fp8blk.linear(x, *for_the_general_kernel(w), scale_format=scale_format)
        assert_same_bits(specialized, general, f"M {m}")


@pytest.mark.parametrize("striding", ["contiguous", "transposed", "padded", "misaligned"])
@pytest.mark.parametrize("m", [1, 13, 200])
def test_specialized_kernels_follow_strides(m, striding):
    a, w = random_pair((m, 1040), (392, 1040), "cuda")
    moved = (restrided(tensor, striding) for tensor in (*a[:2], *w[:2]))
    assert_same_bits(fp8blk.gemm(*moved), fp8blk.gemm(*a[:2], *w[:2]))


@pytest.mark.parametrize("m", [1, 16, 128, 512])
def test_only_the_usual_product_is_specialized(m):
    a, w = random_pair((m, 2048), (1024, 2048), "cuda")
    x, bias = a.values.bfloat16(), torch.randn(1024, device="cuda")
    usual = [lambda: fp8blk.gemm(*a[:2], *w[:2]), lambda: fp8blk.linear(x, *w[:2])]
    others = [
        lambda: fp8blk.gemm(*a[:2], *w[:2], bias),
        lambda: fp8blk.gemm(*a[:2], *w[:2], out_dtype=torch.float16),
        lambda: fp8blk.gemm(*a[:2], w.codes, w.scales.bfloat16()),
        lambda: fp8blk.gemm(*a[:2], w.codes[:1023], w.scales),
        lambda: fp8blk.gemm(*a[:2], *for_the_general_kernel(w)),
    ]
    assert forms_launched(usual + others) == [True] * len(usual) + [False] * len(others)
