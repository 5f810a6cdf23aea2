"""One conformance suite for every backend. Each either gives the right result or, where `LACKS` says so,
refuses by name. Most compile a kernel for each new shape, so the cases share a few."""

import contextlib
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

import fp8blk
from fp8blk._backends.choice import why_unavailable
from fp8blk._config import BACKENDS
from fp8blk.hosts import deep_gemm
from support import oracle, peer_stand_ins
from support.example_calls import PRODUCTS, example_call
from support.operands import hard_values, random_operand, random_pair, restrided
from support.oracle import assert_product, assert_same_bits

E, N, K = 3, 192, 384
DEFAULT = (128, 128)

LACKS = {
    "cutlass": {"stack", "experts", "other bk", "other bn"},
    "deep_gemm": {"other bk", "odd sizes", "batch_invariant"},
    "flashinfer": {
        *("experts", "other bk", "other bn", "row scales", "bias", "fp32"),
        *("short blocks", "odd sizes", "batch_invariant"),
    },
}


class Under:
    def __init__(self, name, device):
        self.name, self.device = name, device

    @contextlib.contextmanager
    def needing(self, *features, **settings):
        """A block under this backend, which must end in its refusal if it lacks one of the features."""
        lacks = LACKS.get(self.name, set()) & set(features)
        refusal = pytest.raises(
            RuntimeError, match=rf"^(fp8blk|deep_gemm)\.\w+: .*backend (is )?'{self.name}'"
        )
        with refusal if lacks else contextlib.nullcontext(), fp8blk.config(self.name, **settings):
            yield

    def as_multiplied(self, x):
        """The float64 values that `linear` and `moe` make of their activations."""
        if self.name == "weight_only":
            return x.double()
        return oracle.values(*oracle.quantize(x, (1, 128)), (1, 128))

    def integers(self, *values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)


ON_GPU = [pytest.param((name, "cuda"), marks=pytest.mark.gpu, id=name) for name in BACKENDS[1:]]
ON_CPU = [
    pytest.param((name, "cpu"), id=f"{name} on cpu") for name in ("reference", "deep_gemm", "flashinfer")
]


@pytest.fixture(params=ON_CPU + ON_GPU)
def backend(request, monkeypatch):
    name, device = request.param
    if device == "cpu":
        peer_stand_ins.install(monkeypatch)
        why_unavailable.cache_clear()
        request.addfinalizer(why_unavailable.cache_clear)
    elif reason := why_unavailable(name, torch.device(device, torch.cuda.current_device())):
        pytest.skip(f"{name}: {reason}")
    return Under(name, device)


@pytest.mark.parametrize(
    ("m", "n", "k", "block_size", "scale_dtype", "feature"),
    [
        (5, N, K, DEFAULT, torch.float32, ""),
        (150, N, K, DEFAULT, torch.float32, ""),
        (5, N, K, DEFAULT, torch.int32, ""),
        (5, N, K, (1, 128), torch.float32, "row scales"),
        (5, N, K, (64, 128), torch.bfloat16, "other bn"),
        (5, N, K, (1, 32), torch.float8_e8m0fnu, "other bk"),
        (5, N, K, (1, -1), torch.float32, "other bk"),
        (5, 200, 208, DEFAULT, torch.float32, "short blocks"),
        (5, 131, 135, DEFAULT, torch.float32, "odd sizes"),
    ],
    ids=str,
)
def test_gemm(backend, m, n, k, block_size, scale_dtype, feature):
    a, w = random_pair((m, k), (n, k), backend.device, block_size, (scale_dtype,) * 2)
    with backend.needing(feature):
        out = fp8blk.gemm(*a[:2], *w[:2], block_size=block_size)
        assert out.is_contiguous() and out.dtype == torch.bfloat16
        assert_product(out, a.values, w.values)


def test_bias_and_fp32(backend):
    a, w = random_pair((5, K), (N, K), backend.device)
    bias = torch.randn(N, device=backend.device)
    with backend.needing("bias", "fp32"):
        assert_product(fp8blk.gemm(*a[:2], *w[:2], bias, out_dtype=torch.float32), a.values, w.values, bias)


def test_any_strides(backend):
    a, w = random_pair((5, K), (N, K), backend.device)
    stridings = ("misaligned", "every other", "transposed", "padded")
    with backend.needing():
        assert_product(fp8blk.gemm(*map(restrided, (*a[:2], *w[:2]), stridings)), a.values, w.values)


def test_bmm(backend):
    a, w = random_pair((5, E, K), (E, N, K), backend.device)
    with backend.needing("stack"):
        out = fp8blk.bmm(*a[:2], *w[:2])
        for g in range(E):
            assert_product(out[:, g], a.values[:, g], w.values[g])


@pytest.mark.parametrize("m", [5, 150])
def test_linear_keeps_a_nan_to_its_row(backend, m):
    w = random_operand(N, K, device=backend.device, block_size=DEFAULT)
    x = torch.randn(1, m, K, device=backend.device).bfloat16()
    x[0, 0, 7] = torch.nan
    with backend.needing():
        (out,) = fp8blk.linear(x, *w[:2])
        assert not out[0].isfinite().any()
        assert_product(out[1:], backend.as_multiplied(x[0, 1:]), w.values)


def test_grouped_gemm(backend):
    a, w = random_pair((150, K), (E, N, K), backend.device)
    offsets = (131, 131, 140)
    with backend.needing("experts"):
        out = fp8blk.grouped_gemm(*a[:2], *w[:2], backend.integers(*offsets))
        for e, (start, stop) in enumerate(pairwise((0, *offsets))):
            assert_product(out[start:stop], a.values[start:stop], w.values[e])


def test_masked_gemm(backend):
    a, w = random_pair((E, 8, K), (E, N, K), backend.device)
    counts = (3, 0, 8)
    with backend.needing("experts"):
        out = fp8blk.masked_gemm(*a[:2], *w[:2], backend.integers(*counts))
        assert out.is_contiguous()
        for e, live in enumerate(counts):
            assert_product(out[e, :live], a.values[e, :live], w.values[e])


def test_wild_offsets_and_counts_are_clamped(backend):
    wild = backend.integers(4, 2**31 - 1, -(2**31))
    a, w = random_pair((E, 8, K), (E, N, K), backend.device)
    rows, _ = random_pair((150, K), (E, N, K), backend.device)
    refusal = pytest.raises(RuntimeError, match=r"masked_m\[1\]")
    with refusal if backend.device == "cpu" else backend.needing("experts"):
        assert_product(fp8blk.masked_gemm(*a[:2], *w[:2], wild)[1], a.values[1], w.values[1])
        assert_product(fp8blk.grouped_gemm(*rows[:2], *w[:2], wild)[:4], rows.values[:4], w.values[0])


def test_moe(backend):
    w13 = random_operand(E, N, K, device=backend.device, block_size=DEFAULT)
    w2 = random_operand(E, K, N // 2, device=backend.device, block_size=DEFAULT)
    x = (torch.randn(5, K, device=backend.device) / 20).bfloat16()
    ids = backend.integers([0, 2], [2, -1], [E, 1], [-1, E], [1, 0])
    weights = torch.rand(ids.shape, device=backend.device)
    expected = torch.zeros_like(x, dtype=torch.float64)
    for e in range(E):
        gate, up = (backend.as_multiplied(x) @ w13.values[e].T).bfloat16().float().chunk(2, dim=1)
        y = backend.as_multiplied(F.silu(gate) * up) @ w2.values[e].T
        expected += y * (weights * (ids == e)).sum(1, keepdim=True)
    with backend.needing("experts"):
        out = fp8blk.moe(x, *w13[:2], *w2[:2], ids, weights)
        assert oracle.relative_error(out, expected) < 1.5e-2  # quantizing or not would be 3.7e-2 apart
        assert not out[3].any()


@pytest.mark.parametrize("scale_format", ["fp32", "ue8m0"])
def test_quantize_gives_the_same_bytes(backend, scale_format):
    x = hard_values(19, 300, torch.bfloat16)
    expected = fp8blk.quantize(x, scale_format=scale_format)
    with backend.needing():
        for got, wanted in zip(
            fp8blk.quantize(x.to(backend.device), scale_format=scale_format), expected, strict=True
        ):
            assert got.stride() == wanted.stride()
            assert_same_bits(got, wanted)


@pytest.mark.parametrize("op", PRODUCTS)
def test_no_rows(backend, op):
    call = example_call(op, backend.device, m=0)
    feature = {"gemm": "", "linear": "", "bmm": "stack"}.get(op, "experts")
    with backend.needing(feature, "bias"):
        assert 0 in getattr(fp8blk, op)(**call).shape


def test_batch_invariance(backend):
    a, w = random_pair((150, K), (N, K), backend.device)
    with backend.needing("batch_invariant", batch_invariant=True):
        alone = fp8blk.gemm(a.codes[77:82], a.scales[77:82], *w[:2])
        assert_same_bits(alone, fp8blk.gemm(*a[:2], *w[:2])[77:82])


def test_the_drop_in_runs_on_it(backend):
    a, w = random_pair((150, K), (E, N, K), backend.device)
    d = torch.full((150, N), torch.nan, dtype=torch.bfloat16, device=backend.device)
    with backend.needing():
        deep_gemm.fp8_gemm_nt(a[:2], (w.codes[0], w.scales[0]), d)
        assert_product(d, a.values, w.values[0])
    with backend.needing("experts"):
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a[:2], w[:2], d, backend.integers(*[-1] * 50, *[2] * 100))
        assert_product(d[50:], a.values[50:], w.values[2])
        assert not d[:50].any()


@pytest.mark.usefixtures("fresh_compiler")
def test_in_a_compiled_graph(backend):
    w = random_operand(N, K, device=backend.device, block_size=DEFAULT)
    x = torch.randn(5, K, device=backend.device).bfloat16()
    compiled = torch.compile(lambda x: fp8blk.linear(x, *w[:2]), fullgraph=True, backend="aot_eager")
    with backend.needing():
        assert_same_bits(compiled(x), fp8blk.linear(x, *w[:2]))
        assert_product(compiled(x), backend.as_multiplied(x), w.values)


@pytest.mark.parametrize("backend", ON_GPU, indirect=True)
def test_in_a_cuda_graph(backend):
    a, w = random_pair((150, K), (E, N, K), "cuda")
    x, offsets = torch.zeros(5, K, device="cuda").bfloat16(), backend.integers(1, 2, 3)

    def replayed(function, change):
        function()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = function()
        change()
        graph.replay()
        assert_same_bits(out, function())

    with backend.needing():
        replayed(lambda: fp8blk.linear(x, w.codes[0], w.scales[0]), x.normal_)
    with backend.needing("experts"):
        replayed(lambda: fp8blk.grouped_gemm(*a[:2], *w[:2], offsets), lambda: offsets.mul_(50))
