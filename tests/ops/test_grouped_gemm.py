"""grouped_gemm and masked_gemm."""

import itertools
import math

import pytest
import torch

import fp8blk
from support.operands import (
    FLOATS,
    SCALE_DTYPES,
    STRIDINGS,
    random_pair,
    restrided,
    spoil,
    spoil_next_result,
    unit,
    unit_weight,
)
from support.oracle import assert_product, bits

COUNTS = {
    "few": [3, 0, 8, 1, 0, 5],
    "tile edges": [15, 16, 17, 0, 63, 64, 65, 127, 128, 129],
    "skewed": [0, 0, 700, 1, 2, 0],
    "prefill": [300, 257, 190],
    "one expert": [37],
    "all empty": [0, 0],
}


def int32(entries, device):
    return torch.tensor(entries, dtype=torch.int32, device=device)


def check_grouped(
    counts, n, k, device, striding=None, out_dtype=torch.bfloat16, block_size=(128, 128), **pair
):
    ends = list(itertools.accumulate(counts))
    a, w = random_pair((ends[-1] + 3, k), (len(counts), n, k), device, block_size, **pair)
    spoil(a, slice(ends[-1], None))
    arguments = [restrided(t, striding) if striding else t for t in (*a[:2], *w[:2], int32(ends, device))]
    spoil_next_result(len(a.codes), n, dtype=out_dtype, device=device)
    out = fp8blk.grouped_gemm(*arguments, block_size=block_size, out_dtype=out_dtype)
    assert (out.shape, out.dtype) == ((len(a.codes), n), out_dtype) and out.is_contiguous()
    for e, (start, stop) in enumerate(itertools.pairwise([0, *ends])):
        if stop > start:
            assert_product(
                out[start:stop], a.values[start:stop], w.values[e], note=f"expert {e} of {counts[:12]}"
            )


def check_masked(
    counts,
    n,
    k,
    device,
    striding=None,
    out_dtype=torch.bfloat16,
    block_size=(128, 128),
    expected_m=None,
    **pair,
):
    shape = (len(counts), max(*counts, 2))
    a, w = random_pair((*shape, k), (len(counts), n, k), device, block_size, **pair)
    masked_m = int32(counts, device)
    spoil(a, torch.arange(shape[1], device=device) >= masked_m[:, None])
    arguments = [restrided(t, striding) if striding else t for t in (*a[:2], *w[:2], masked_m)]
    spoil_next_result(*shape, n, dtype=out_dtype, device=device)
    out = fp8blk.masked_gemm(*arguments, expected_m=expected_m, block_size=block_size, out_dtype=out_dtype)
    assert (out.shape, out.dtype) == ((*shape, n), out_dtype) and out.is_contiguous()
    for e, live in enumerate(counts):
        if live:
            assert_product(
                out[e, :live], a.values[e, :live], w.values[e], note=f"expert {e} of {counts[:12]}"
            )


@pytest.fixture(params=[check_grouped, check_masked], ids=["grouped", "masked"])
def check(request):
    return request.param


def test_grouped_by_hand(device):
    w, w_scales = unit_weight(4, 128, 128, device=device)
    w_scales *= torch.tensor([1, 2, 3, 4], device=device)[:, None, None]
    out = fp8blk.grouped_gemm(*unit(7, 128, device=device), w, w_scales, int32([0, 2, 2, 5], device))
    assert out[:5].tolist() == [[256] * 128] * 2 + [[512] * 128] * 3


def test_masked_by_hand(device):
    masked_m = int32([3, 0, 8], device)
    out = fp8blk.masked_gemm(
        *unit(3, 8, 128, device=device), *unit_weight(3, 128, 128, device=device), masked_m
    )
    assert torch.cat([out[0, :3], out[2]]).tolist() == [[128] * 128] * 11


@pytest.mark.parametrize(("n", "k"), [(256, 512), (192, 576), (131, 203)])
@pytest.mark.parametrize("routing", COUNTS)
def test_routings(device, check, routing, n, k):
    check(COUNTS[routing], n, k, device)


@pytest.mark.gpu
@pytest.mark.parametrize(("experts", "n", "k"), [(16, 1536, 2048), (32, 2048, 768), (3, 4096, 7168)])
@pytest.mark.parametrize("mean", [4, 32, 256])
def test_model_shapes(check, mean, experts, n, k):
    check(torch.randint(mean // 2, mean * 3 // 2 + 1, (experts,)).tolist(), n, k, "cuda")


@pytest.mark.parametrize("experts", [1024, 2051])
def test_many_experts(device, check, experts):
    counts = torch.randint(1, 5, (experts,)) * (torch.rand(experts) < 0.1)
    check([*counts[:-1].tolist(), 9], 16, 128, device)


@pytest.mark.parametrize("routing", ["few", "prefill"])
@pytest.mark.parametrize("block_size", [(1, 128), (1, 32), (64, 64), (1, -1), (-1, -1)], ids=str)
def test_block_sizes(device, check, block_size, routing):
    check(COUNTS[routing], 200, 320, device, block_size=block_size)


@pytest.mark.parametrize("routing", ["few", "prefill"])
def test_dtypes(device, check, routing):
    for scale_dtype, out_dtype in zip(SCALE_DTYPES, itertools.cycle(FLOATS)):
        check(COUNTS[routing], 200, 640, device, out_dtype=out_dtype, scale_dtypes=(scale_dtype,) * 2)


@pytest.mark.parametrize("striding", STRIDINGS)
def test_strides(device, check, striding):
    for routing in ("few", "prefill"):
        check(COUNTS[routing], 136, 256, device, striding)


@pytest.mark.parametrize("expected_m", [0, 1, 16, 64, 256, 10**6])
def test_wrong_hint_is_harmless(device, expected_m):
    check_masked([3, 0, 300, 40], 192, 256, device, expected_m=expected_m)


@pytest.mark.gpu
@pytest.mark.parametrize("num_sms", [1, 7])
def test_num_sms(check, num_sms):
    with fp8blk.config(num_sms=num_sms):
        for routing in ("few", "skewed"):
            check(COUNTS[routing], 576, 1024, "cuda")


@pytest.mark.parametrize(("n", "k"), [(0, 128), (128, 0)])
def test_empty_weights(device, check, n, k):
    check(COUNTS["few"], n, k, device)


@pytest.mark.parametrize(("experts", "m"), [(0, 4), (0, 0), (3, 0)])
def test_no_experts_or_no_rows(device, experts, m):
    w, counts = unit_weight(experts, 128, 128, device=device), int32([0] * experts, device)
    assert fp8blk.grouped_gemm(*unit(m, 128, device=device), *w, counts).shape == (m, 128)
    assert fp8blk.masked_gemm(*unit(experts, m, 128, device=device), *w, counts).shape == (experts, m, 128)


def test_nan_in_one_expert_touches_no_other(device):
    w, w_scales = unit_weight(3, 136, 200, device=device)
    bits(w)[1], w_scales[1] = 0x7F, math.nan
    grouped = fp8blk.grouped_gemm(*unit(9, 200, device=device), w, w_scales, int32([3, 6, 9], device))
    masked = fp8blk.masked_gemm(*unit(3, 3, 200, device=device), w, w_scales, int32([3, 3, 3], device))
    for out in (grouped.view(3, 3, 136), masked):
        assert (out[::2] == 200).all() and out[1].isnan().all()


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([4, 2, 8], r"offsets\[1\] is 2, expected 4 to 8"),
        ([4, 6, 9], r"offsets\[2\] is 9, expected 6 to 8"),
        ([-1, 2, 8], r"offsets\[0\] is -1, expected 0 to 8"),
    ],
)
def test_bad_offsets_are_an_error_on_cpu(offsets, message):
    with pytest.raises(RuntimeError, match=rf"fp8blk\.grouped_gemm: {message}"):
        fp8blk.grouped_gemm(
            *unit(8, 128, device="cpu"), *unit_weight(3, 128, 128, device="cpu"), int32(offsets, "cpu")
        )


@pytest.mark.parametrize("count", [9, -1])
def test_bad_counts_are_an_error_on_cpu(count):
    masked_m, message = int32([3, count, 8], "cpu"), rf"masked_m\[1\] is {count}, expected 0 to 8"
    with pytest.raises(RuntimeError, match=rf"fp8blk\.masked_gemm: {message}"):
        fp8blk.masked_gemm(*unit(3, 8, 128, device="cpu"), *unit_weight(3, 128, 128, device="cpu"), masked_m)
    with pytest.raises(RuntimeError, match=rf"fp8blk\.silu_mul_quantize: {message}"):
        fp8blk.silu_mul_quantize(torch.ones(3, 8, 256), masked_m=masked_m)


def among_canaries(function, result_bytes):
    """Calls `function` so that its result lands between live blocks, and checks that those are untouched."""
    blocks = [torch.full((result_bytes,), 0x55, dtype=torch.uint8, device="cuda") for _ in range(16)]
    canaries = sorted(blocks, key=torch.Tensor.data_ptr)[::2]
    del blocks
    result = function()
    assert (torch.stack(canaries) == 0x55).all()
    return result


@pytest.mark.gpu
@pytest.mark.parametrize("m", [8, 300])
@pytest.mark.parametrize(
    "offsets", [[4, 2, 8], [-5, -(2**31), 3], [2**31 - 1, 0, 2**31 - 1], [4, 6, 400]], ids=str
)
def test_bad_offsets_are_clamped_on_cuda(offsets, m):
    arguments = (
        *unit(m, 128, device="cuda"),
        *unit_weight(3, 128, 128, device="cuda"),
        int32(offsets, "cuda"),
    )
    out = among_canaries(lambda: fp8blk.grouped_gemm(*arguments), m * 128 * 2)
    assert (out[: min(max(offsets), m)] == 128).all()


@pytest.mark.gpu
@pytest.mark.parametrize("m", [8, 300])
def test_bad_counts_are_clamped_on_cuda(m):
    masked_m = int32([m + 1, -(2**31), 2**31 - 1], "cuda")
    arguments = (*unit(3, m, 128, device="cuda"), *unit_weight(3, 128, 128, device="cuda"), masked_m)
    out = among_canaries(lambda: fp8blk.masked_gemm(*arguments), 3 * m * 128 * 2)
    assert (out[::2] == 128).all()
    x = torch.ones(3, m, 256, device="cuda")
    q = among_canaries(lambda: fp8blk.silu_mul_quantize(x, masked_m=masked_m)[0], 3 * m * 128)
    assert (bits(q)[::2] == 0x7E).all()
