"""The Triton kernels' results: on the GPU, or on the CPU when this file is run with TRITON_INTERPRET=1."""

import dataclasses
import functools
import math
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import fp8blk
from support import oracle
from support.moe_layer import Layer
from support.mxfp4_weights import BLOCK, random_mxfp4
from support.operands import (
    FLOATS,
    FP8,
    SCALE_DTYPES,
    STRIDINGS,
    hard_values,
    random_operand,
    random_pair,
    restrided,
)

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from fp8blk._backends.triton import codes, gemm, quantizers, target  # noqa: E402

INTERPRETED = triton.knobs.runtime.interpret
DEVICES = ["cpu" if INTERPRETED else pytest.param("cuda", marks=pytest.mark.gpu)]
both_backends = pytest.mark.parametrize("backend", ["triton", "weight_only"], indirect=True)
# NumPy warns of the NaN and Inf that the interpreter is given on purpose.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def backend(request):
    name = getattr(request, "param", "triton")
    with fp8blk.config(backend=name):
        yield name


@pytest.fixture
def pose_as(monkeypatch, device):
    """Takes the paths of another architecture."""

    def pose(architecture):
        real = target.target_of(torch.empty(1, device=device).device)
        for module in (gemm, quantizers):
            monkeypatch.setattr(
                module, "target_of", lambda _: dataclasses.replace(real, architecture=architecture)
            )

    return pose


def gpu_only(*cases):
    """Cases of many tiles, each of which takes the interpreter a tenth of a second."""
    return [] if INTERPRETED else cases


def counts(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def assert_quantized(q, scales, x, group_size, scale_format, eps=1e-10):
    expected_q, expected = oracle.quantize(x.cpu(), (1, group_size), scale_format != "fp32", eps)
    oracle.assert_same_bits(q, expected_q)
    oracle.assert_same_bits(scales, oracle.packed(expected) if scale_format == "ue8m0" else expected)


@pytest.mark.parametrize(
    ("k", "group_size", "dtype", "scale_format", "scale_layout", "eps"),
    [
        (384, 128, torch.bfloat16, "fp32", "tma", 1e-10),
        (384, 128, torch.float32, "fp32", "row", 0.0),
        (200, 32, torch.float32, "ue8m0", "tma", 0.0),
        (200, 32, torch.bfloat16, "ue8m0", "row", 1e-40),
        (333, 100, torch.float16, "pow2", "column", 1e-4),
        (4500, -1, torch.bfloat16, "fp32", "tma", 0.0),
        (5, 1, torch.float16, "ue8m0", "column", 1e-10),
    ],
)
def test_quantize_gives_the_exact_bytes(device, k, group_size, dtype, scale_format, scale_layout, eps):
    x = restrided(hard_values(19, k, dtype).to(device), "padded")
    keywords = {"scale_format": scale_format, "scale_layout": scale_layout, "eps": eps}
    assert_quantized(*fp8blk.quantize(x, group_size, **keywords), x, group_size, scale_format, eps)


def test_quantize_without_fp8_hardware(device, pose_as):
    pose_as("sm80")
    x = hard_values(19, 1024, torch.float32).to(device)
    assert_quantized(*fp8blk.quantize(x, eps=0.0), x, 128, "fp32", eps=0.0)


@pytest.mark.parametrize("striding", ["transposed", "odd pitch", "misaligned"])
def test_quantize_takes_leading_dimensions_and_strides(device, striding):
    x = restrided(torch.randn(2, 3, 5, 160, device=device), striding)
    q, scales = fp8blk.quantize(x)
    assert_quantized(q.flatten(0, 2), scales.flatten(0, 2), x.flatten(0, 2), 128, "fp32")


def assert_near_codes(q, scales, expected, group_size=128):
    expected_q, expected_scales = oracle.quantize(expected.float(), (1, group_size))
    torch.testing.assert_close(scales, expected_scales, rtol=1e-5, atol=0)
    steps = (oracle.bits(q).int() - oracle.bits(expected_q).int()).abs()
    assert steps.max() <= 1 and steps.float().mean() < 2e-3


@pytest.mark.parametrize("group_size", [128, -1])
def test_silu_mul_quantize(device, group_size):
    x = torch.randn(3, 5, 2 * 2200, dtype=torch.bfloat16, device=device)
    masked_m = counts([2, 0, 5], device)
    q, scales = fp8blk.silu_mul_quantize(x, group_size, masked_m=masked_m)
    live = torch.arange(5, device=device) < masked_m[:, None]
    gate, up = x[live].double().chunk(2, dim=1)
    assert_near_codes(oracle.bits(q)[live], scales[live], gate * gate.sigmoid() * up, group_size)


@pytest.mark.parametrize("with_residual", [False, True])
def test_rms_norm_quantize(device, with_residual):
    x, residual = torch.randn(2, 5, 2304, dtype=torch.bfloat16, device=device)
    weight = torch.randn(2 * 2304, dtype=torch.float16, device=device)[::2]
    q, scales, h = fp8blk.rms_norm_quantize(x, weight, residual if with_residual else None, norm_eps=0.25)
    oracle.assert_same_bits(h, x + residual if with_residual else x)
    assert_near_codes(q, scales, h.double() * (h.double().square().mean(1, True) + 0.25).rsqrt() * weight)


@both_backends
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (1, 1, 1),
        (5, 70, 1200),
        (30, 130, 256),
        (70, 20, 2304),
        (513, 8, 144),
        *gpu_only((130, 2200, 256), (530, 136, 400), (70, 520, 4112), (500, 4100, 4112), (650, 520, 400)),
    ],
)
def test_gemm_in_each_band(device, m, n, k):
    a, w = random_pair((m, k), (n, k), device)
    bias = torch.randn(n, device=device)
    oracle.assert_product(fp8blk.gemm(a.codes, a.scales, w.codes, w.scales, bias), a.values, w.values, bias)


@pytest.mark.parametrize("m", [7, *gpu_only(520)])
@pytest.mark.parametrize(
    "block_size", [(1, 128), (1, 32), (32, 32), (128, 64), (48, 96), (256, 256), (1, -1), (-1, -1)]
)
def test_every_recipe(device, m, block_size):
    a, w = random_pair((m, 336), (150 if m < 32 else 400, 336), device, block_size)
    out = fp8blk.gemm(a.codes, a.scales, w.codes, w.scales, block_size=block_size, out_dtype=torch.float32)
    oracle.assert_product(out, a.values, w.values)


@both_backends
@pytest.mark.parametrize(
    ("m", "k", "group"), [(7, 330, 32), (40, 288, 128), (7, 6, 32), *gpu_only((520, 4096, 128))]
)
def test_mxfp4_weights(device, m, k, group):
    a, w = random_operand(m, k, device=device, block_size=(1, group)), random_mxfp4(70, k, device=device)
    out = fp8blk.gemm(*a[:2], w.codes.view(torch.float4_e2m1fn_x2), w.scales, block_size=BLOCK)
    oracle.assert_product(out, a.values, w.values)


@both_backends
def test_linear_with_mxfp4_weights(device, backend):
    x, w = torch.randn(5, 256, device=device).bfloat16(), random_mxfp4(70, 256, device=device)
    a = oracle.values(*oracle.quantize(x, (1, 128)), (1, 128)) if backend == "triton" else x.double()
    oracle.assert_product(fp8blk.linear(x, *w[:2], block_size=BLOCK), a, w.values)


@pytest.mark.parametrize("dtype", SCALE_DTYPES, ids=str)
def test_every_scale_dtype(device, dtype):
    a, w = random_pair((5, 640), (200, 640), device, scale_dtypes=(dtype, dtype))
    out = fp8blk.gemm(a.codes, a.scales, w.codes, w.scales, out_dtype=torch.float16)
    oracle.assert_product(out, a.values, w.values)


@pytest.mark.parametrize("striding", STRIDINGS)
def test_any_strides(device, striding):
    a, w = random_pair((5, 144), (70, 144), device)
    operands = (restrided(tensor, striding) for tensor in (a.codes, a.scales, w.codes, w.scales))
    oracle.assert_product(fp8blk.gemm(*operands), a.values, w.values)


@both_backends
@pytest.mark.parametrize("t", [3, *gpu_only(520)])
def test_bmm(device, t):
    a, w = random_pair((t, 3, 1024), (3, 130, 1024), device)
    bias = torch.randn(3, 130, device=device)
    out = fp8blk.bmm(a.codes, a.scales, w.codes, w.scales, bias)
    for g in range(3):
        oracle.assert_product(out[:, g], a.values[:, g], w.values[g], bias[g])


@pytest.mark.parametrize("scale_format", ["fp32", "ue8m0"])
def test_linear_quantizes_and_multiplies(device, scale_format):
    x = torch.randn(2, 3, 256, dtype=torch.bfloat16, device=device)
    w = random_operand(70, 256, device=device, block_size=(128, 128))
    a = oracle.values(*oracle.quantize(x.flatten(0, 1), (1, 128), scale_format != "fp32"), (1, 128))
    out = fp8blk.linear(x, w.codes, w.scales, scale_format=scale_format)
    oracle.assert_product(out.flatten(0, 1), a, w.values)


def test_a_static_scale_saturates_but_keeps_inf(device):
    x = torch.zeros(4, 128, device=device)
    x[:, 3] = torch.tensor([930, -2000, 3, math.inf])
    w, one = torch.ones(1, 128, device=device).to(FP8), torch.ones(1, 1, device=device)
    out = fp8blk.linear(x, w, one, block_size=(-1, -1), input_scale=2 * one)
    assert out[:3, 0].tolist() == [896, -896, 3] and out[3].isnan().all()


@pytest.mark.parametrize("backend", ["weight_only"], indirect=True)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("m", [4, *gpu_only(40)])
def test_every_code_is_upconverted_exactly(device, dtype, m):
    # Row r has code r // 4 in byte r % 4 of a word, and x's row i picks out column i.
    rows = torch.arange(1024, device=device)
    w = torch.zeros(1024, 64, dtype=torch.uint8, device=device)
    w[rows, rows % 4] = (rows // 4).to(torch.uint8)
    x, one = torch.eye(m, 64, dtype=dtype, device=device), torch.ones(1, 1, device=device)
    out = fp8blk.linear(x, w.view(FP8), one, block_size=(-1, -1))
    expected = x.double() @ w.view(FP8).double().T
    torch.testing.assert_close(out.double(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("backend", ["weight_only"], indirect=True)
@pytest.mark.parametrize(
    ("m", "dtype", "block_size"),
    [
        (3, torch.bfloat16, (128, 128)),
        (20, torch.float16, (1, 32)),
        (70, torch.float32, (128, 128)),
        *gpu_only((520, torch.bfloat16, (1, -1))),
    ],
)
def test_weight_only_leaves_activations_alone(device, m, dtype, block_size):
    x = torch.randn(m, 1100, dtype=dtype, device=device)
    w = random_operand(70, 1100, device=device, block_size=block_size)
    oracle.assert_product(fp8blk.linear(x, w.codes, w.scales, block_size=block_size), x.double(), w.values)


@both_backends
def test_nan_and_inf_stay_in_their_rows(device):
    x = torch.randn(6, 1024, dtype=torch.bfloat16, device=device)
    x[1, 5], x[4, 1000] = math.nan, -math.inf
    w = random_operand(70, 1024, device=device, block_size=(128, 128))
    finite = fp8blk.linear(x, w.codes, w.scales).isfinite()
    assert finite.sum(1).tolist() == [70, 0, 70, 70, 0, 70]


@both_backends
@pytest.mark.parametrize(
    "sizes", [[3, 0, 40, 1], [0] * 270 + [2, 0, 5], *gpu_only([70, 0, 200], [900, 200])], ids=sum
)
def test_grouped_gemm(device, sizes):
    a, w = random_pair((sum(sizes) + 3, 256), (len(sizes), 520 if max(sizes) > 64 else 40, 256), device)
    offsets = counts(sizes, device).cumsum(0).int()
    out = fp8blk.grouped_gemm(a.codes, a.scales, w.codes, w.scales, offsets)
    for rows, values, weight in zip(out[:-3].split(sizes), a.values[:-3].split(sizes), w.values, strict=True):
        oracle.assert_product(rows, values, weight)


@both_backends
@pytest.mark.parametrize(
    ("capacity", "n", "expected_m"),
    [(70, 40, 0), (70, 40, None), *gpu_only((70, 520, None), (600, 520, 10**6))],
)
def test_masked_gemm(device, capacity, n, expected_m):
    sizes = [3, 0, capacity, 33]
    a, w = random_pair((4, capacity, 256), (4, n, 256), device)
    a.scales[0, 3:] = math.nan
    out = fp8blk.masked_gemm(
        a.codes, a.scales, w.codes, w.scales, counts(sizes, device), expected_m=expected_m
    )
    for e, size in enumerate(sizes):
        oracle.assert_product(out[e, :size], a.values[e, :size], w.values[e])


@pytest.mark.parametrize("routing", ["masked", "grouped"])
def test_wild_routes_write_nothing_outside(device, routing):
    # Below the ops, whose checks would refuse these on the CPU.
    matrices = 4 if routing == "masked" else 1
    a, w = random_pair((matrices, 40, 128), (4, 16, 128), device)
    fenced = torch.full((3, matrices, 40, 16), -7.0, device=device)
    routes = counts([2**31 - 1, -(2**31), 41, -1], device)
    keywords = {"upconverts": False, "routing": routing, "routes": routes}
    gemm.multiply(a.codes, a.scales, w.codes, w.scales, fenced[1], (128, 128), gemm.Options(), **keywords)
    assert (fenced[::2] == -7).all() and (fenced[1, 0] != -7).all() and (fenced[1, 1::2] == -7).all()


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize(
    "keywords",
    [
        {"swiglu_limit": 0.75, "swiglu_alpha": 1.702, "swiglu_beta": 1.0},
        {"activation": "gelu_tanh"},
        {"activation": "relu2"},
    ],
    ids=str,
)
def test_moe_with_biases(device, backend, keywords):
    layer = Layer(device, 4, 3, 2, 32, 48, gated=keywords.get("activation") != "relu2")
    layer.ids[1, 0] = -1
    layer.check(on_input=True, scale_format="ue8m0", **keywords, **layer.biases())


@both_backends
@pytest.mark.parametrize(
    ("tokens", "activation", "on_input", "combine"),
    [(5, "gelu", True, False), (35, "silu", False, True), *gpu_only((40, "silu", True, True))],
)
def test_moe(device, backend, tokens, activation, on_input, combine):
    # From 35 tokens on, there are more slots than are sorted at once.
    experts, top_k = 3, tokens - 2
    hidden, inner = (32, 16) if INTERPRETED else (1040, 144)
    x = torch.randn(tokens, hidden, dtype=torch.bfloat16, device=device) / math.sqrt(hidden)
    w13 = random_operand(experts, 2 * inner, hidden, device=device, block_size=(128, 128))
    w2 = random_operand(experts, hidden, inner, device=device, block_size=(128, 128))
    ids = torch.randint(-1, experts + 1, (tokens, top_k), device=device)
    ids[0, 0] = 2**32  # expert 0, if it were cut to 32 bits
    valid = (ids >= 0) & (ids < experts)
    weights = torch.rand(tokens, top_k, device=device).masked_fill(~valid, math.nan)
    keywords = {"activation": activation, "apply_router_weight_on_input": on_input, "combine": combine}
    out = fp8blk.moe(x, *w13[:2], *w2[:2], ids, weights, routed_scaling_factor=2.5, **keywords)
    if backend == "triton":
        expected = oracle.moe(x, w13.values, w2.values, ids, weights, 128, activation, 2.5, on_input)
    else:
        chosen, factors = ids.clamp(0, experts - 1), weights.double()[..., None]
        token, slot = torch.arange(tokens, device=device)[:, None], torch.arange(top_k, device=device)
        h = (x.double() @ w13.values.mT)[chosen, token] * (factors if on_input else 1)
        h = getattr(torch.nn.functional, activation)(h[..., :inner]) * h[..., inner:]
        expected = (h @ w2.values.mT[:, None])[chosen, token, slot] * (1 if on_input else factors) * 2.5
        expected[~valid] = 0
    assert oracle.relative_error(out, expected.sum(1) if combine else expected) < 1e-2
    assert combine or not out[~valid].any()


@both_backends
def test_batch_invariance(device, monkeypatch):
    if INTERPRETED:  # its tl.dot is np.matmul, whose BLAS may sum a row in an order that depends on its place
        monkeypatch.setattr(np, "matmul", functools.partial(np.einsum, "ik,kj->ij"))
    x = torch.randn(70 if INTERPRETED else 530, 1024, device=device).half()
    w = random_operand(128, 1024, device=device, block_size=(128, 128))
    with fp8blk.config(batch_invariant=True):
        whole = fp8blk.linear(x, w.codes, w.scales)
        for rows in (slice(7, 8), slice(3, 34), slice(20, 70)):
            oracle.assert_same_bits(fp8blk.linear(x[rows], w.codes, w.scales), whole[rows])


@pytest.mark.parametrize("m", [5, *gpu_only(700)])
def test_num_sms_bounds_the_programs(device, monkeypatch, m):
    programs, run = [], gemm.multiply_tiles.run
    monkeypatch.setattr(
        gemm.multiply_tiles, "run", lambda *a, **kw: (programs.append(math.prod(kw["grid"])), run(*a, **kw))
    )
    a, w = random_pair((m, 1024), (260, 1024), device)
    with fp8blk.config(num_sms=2):
        out = fp8blk.gemm(a.codes, a.scales, w.codes, w.scales)
    oracle.assert_product(out, a.values, w.values)
    assert programs == [2]


def test_a_bk_that_32_does_not_divide_is_refused(device):
    a, w = random_pair((4, 96), (8, 96), device, (8, 48))
    with pytest.raises(RuntimeError, match=r"block_size\[1\] is 48, expected -1 or a multiple of 32"):
        fp8blk.gemm(a.codes, a.scales, w.codes, w.scales, block_size=(8, 48))


@triton.jit
def _to_fnuz_bytes(source, out):
    index = tl.arange(0, 256)
    tl.store(out + index, codes.halve_to_fnuz(tl.load(source + index)))


def test_every_code_becomes_fnuz(device):
    source = torch.arange(256, device=device).to(torch.int8)
    out = torch.empty_like(source)
    _to_fnuz_bytes[(1,)](source, out)
    halves = out.cpu().view(torch.float8_e4m3fnuz).float()
    torch.testing.assert_close(2 * halves, source.cpu().view(FP8).float(), rtol=0, atol=0, equal_nan=True)


if not INTERPRETED:

    @pytest.mark.slow
    def test_this_file_in_the_interpreter():
        environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
        run = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert run.returncode == 0 and "skipped" not in run.stdout, run.stdout + run.stderr

    @both_backends
    def test_the_first_call_can_be_captured(device):
        # No other test has these types, so the kernels are compiled during the capture.
        x = torch.zeros(5, 2048, dtype=torch.float16, device=device)
        w = random_operand(64, 2048, device=device, block_size=(128, 128), scale_dtype=torch.bfloat16)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = fp8blk.linear(x, w.codes, w.scales)
        x.normal_()
        graph.replay()
        oracle.assert_same_bits(out, fp8blk.linear(x, w.codes, w.scales))

    @both_backends
    @pytest.mark.parametrize(
        ("m", "n", "k"), [(131073, 16, 16384), (16, 131073, 16384), (131073, 16400, 128)]
    )
    def test_past_two_to_the_31_elements(device, m, n, k):
        x = torch.zeros(m, k, dtype=torch.bfloat16, device=device)
        w = torch.zeros(n, k, dtype=FP8, device=device)
        x[-1], w[-1] = 448, 2
        out = fp8blk.linear(x, w, torch.ones(oracle.blocks(n, 128), k // 128, device=device))
        assert out[-1, -1] == 896 * k and not out[-1, :-1].any() and not out[:-1, -1].any()
