"""The drop-in beside the installed DeepGEMM, call by call. DeepGEMM compiles each shape, so there are few."""

import inspect

import pytest
import torch

from fp8blk._backends.choice import why_unavailable
from fp8blk.hosts import deep_gemm as ours
from support.operands import random_pair
from support.oracle import assert_same_bits, relative_error

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

E, N, K = 3, 192, 384


@pytest.fixture
def real():
    if reason := why_unavailable("deep_gemm", torch.device("cuda", 0)):
        pytest.skip(f"deep_gemm: {reason}")
    return __import__("deep_gemm")


def both(real, call, *shape, dtype=torch.bfloat16):
    """What `call(package, d)` leaves in two copies of one destination."""
    d = torch.randn(shape, device="cuda").to(dtype)
    results = d, d.clone()
    for package, result in zip((ours, real), results, strict=True):
        call(package, result)
    return results


def assert_close(got, expected):
    # Sums in another order may round to the next bf16 value, but seldom.
    assert relative_error(got, expected.double()) < (5e-4 if got.dtype == torch.bfloat16 else 1e-5)


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def test_signatures(real):
    compared = 0
    for name in ours.__all__:
        if inspect.isfunction(theirs := getattr(real, name, None)):
            mine, wanted = (inspect.signature(f).parameters for f in (getattr(ours, name), theirs))
            assert list(mine)[: len(wanted)] == list(wanted), name  # later releases add keywords
            assert all(p.default in (p.empty, mine[key].default) for key, p in wanted.items()), name
            compared += 1
    assert compared >= 30


@pytest.mark.parametrize("m", [5, 150])
def test_dense(real, m):
    a, w = random_pair((m, K), (N, K), "cuda")
    assert_close(*both(real, lambda dg, d: dg.fp8_gemm_nt(a[:2], w[:2], d, compiled_dims="nk"), m, N))


def test_accumulation(real):
    a, w = random_pair((64, K), (N, K), "cuda", (1, 128))

    def call(dg, d):
        dg.fp8_gemm_nt(a[:2], w[:2], d, c=d, recipe=(1, 1, 128), compiled_dims="nk")

    assert_close(*both(real, call, 64, N, dtype=torch.float32))


@pytest.mark.parametrize("use_psum_layout", [False, True])
def test_contiguous(real, use_psum_layout):
    ids = integers([0] * 100 + [-1] * 28 + [1] * 128 + [2] * 3 + [-1] * 253)
    a, w = random_pair((len(ids), K), (E, N, K), "cuda")
    a.codes.view(torch.uint8)[ids < 0] = 0
    layout = integers([100, 256, 259]) if use_psum_layout else ids

    def call(dg, d):
        dg.m_grouped_fp8_gemm_nt_contiguous(a[:2], w[:2], d, layout, use_psum_layout=use_psum_layout)

    got, expected = both(real, call, len(ids), N)
    assert_close(got[ids >= 0], expected[ids >= 0])
    assert torch.equal(got[ids < 0], expected[ids < 0])


def test_k_grouped(real):
    ks = [256, 128, 384]

    def operand(columns):
        codes, scales = ours.per_channel_cast_to_fp8(torch.randn(sum(ks), columns, device="cuda"))
        flat = torch.cat([piece.T.flatten() for piece in codes.view(torch.uint8).split(ks)])
        return flat.view(codes.dtype), scales.T

    a, b = operand(256), operand(N)

    def call(dg, d):
        dg.k_grouped_fp8_gemm_nt_contiguous(a, b, d, ks, integers(ks), d)

    assert_close(*both(real, call, E, 256, N, dtype=torch.float32))


def test_masked(real):
    counts = integers([3, 0, 128])
    a, w = random_pair((E, 128, K), (E, N, K), "cuda")
    got, expected = both(
        real, lambda dg, d: dg.fp8_m_grouped_gemm_nt_masked(a[:2], w[:2], d, counts, 8), E, 128, N
    )
    live = torch.arange(128, device="cuda") < counts[:, None]
    assert_close(got[live], expected[live])
    assert_same_bits(got[1], expected[1])


def test_einsum(real):
    a, w = random_pair((5, E, K), (E, 256, K), "cuda")
    a = a.codes, a.scales.contiguous()
    assert_close(*both(real, lambda dg, d: dg.fp8_einsum("bhr,hdr->bhd", a, w[:2], d), 5, E, 256))


@pytest.mark.parametrize("use_ue8m0", [False, True])
def test_casts_give_the_same_bytes(real, use_ue8m0):
    x = (torch.randn(256, 500, device="cuda") * torch.logspace(-7, 3, 256, device="cuda")[:, None]).bfloat16()
    for name, keywords in [
        ("per_token", {}),
        ("per_token", {"gran_k": 32, "use_packed_ue8m0": use_ue8m0}),
        ("per_channel", {}),
        ("per_block", {}),
        ("per_custom_dims", {"dims": (0,)}),
    ]:
        results = (
            getattr(dg, f"{name}_cast_to_fp8")(x, use_ue8m0=use_ue8m0, **keywords) for dg in (ours, real)
        )
        for got, expected in zip(*results, strict=True):
            assert_same_bits(got, expected, name)
    (got, got_scales), (expected, scales) = (
        dg.per_token_cast_to_fp4(x, use_ue8m0, 32) for dg in (ours, real)
    )
    assert torch.equal(got, expected) and torch.equal(got_scales, scales)
    assert torch.equal(ours.transpose_packed_fp4(got), real.transpose_packed_fp4(got))


@pytest.mark.parametrize(
    "name", ["get_mn_major_tma_aligned_tensor", "get_mn_major_tma_aligned_packed_ue8m0_tensor"]
)
def test_layouts(real, name):
    scales = 2.0 ** torch.randint(-9, 9, (E, 5, 6), device="cuda")
    got, expected = (torch.from_dlpack(getattr(dg, name)(scales)) for dg in (ours, real))
    assert got.stride() == expected.stride()
    assert_same_bits(got, expected)


def test_numbers(real):
    for name, arguments in [
        ("get_num_sms", ()),
        ("get_tma_aligned_size", (5, 4)),
        ("get_mk_alignment_for_contiguous_layout", ()),
        ("get_theoretical_mk_alignment_for_contiguous_layout", (20,)),
    ]:
        assert getattr(ours, name)(*arguments) == getattr(real, name)(*arguments), name
