"""The activations other than plain SwiGLU, and the experts' biases, in every op that has them."""

import math

import pytest
import torch

import fp8blk
from support import oracle
from support.fused_quantizers import assert_quantization_of
from support.moe_layer import Layer
from support.operands import FLOATS, random_pair, restrided
from support.oracle import assert_same_bits

ACTIVATIONS = {
    "plain": {},
    "clamped": {"swiglu_limit": 0.75},
    "shifted": {"swiglu_limit": 1.5, "swiglu_alpha": 1.702, "swiglu_beta": 1.0},
    "gelu": {"activation": "gelu"},
    "gelu_tanh": {"activation": "gelu_tanh"},
    "relu2": {"activation": "relu2"},
}
each_activation = pytest.mark.parametrize("keywords", ACTIVATIONS.values(), ids=ACTIVATIONS)


@pytest.fixture(autouse=True)
def native_kernels():
    with fp8blk.config(backend="native"):
        yield


def is_gated(keywords):
    return keywords.get("activation") != "relu2"


def test_by_hand(device):
    x = torch.tensor(
        [[100.0, 32, -200, 40, 5, -100, 1, 100]], device=device
    )  # sigmoid is 0 or 1 this far out
    q, scales = fp8blk.silu_mul_quantize(x, swiglu_limit=32.0, swiglu_beta=-24.0)
    assert (q.float() * scales).tolist() == [
        pytest.approx([-32 * 20, -32 * 56, 0, 32 * 8])
    ]  # 19 rounds to 20
    q, scales = fp8blk.silu_mul_quantize(torch.tensor([[4.0, -9, 2]], device=device), activation="relu2")
    assert (q.float() * scales).tolist() == [pytest.approx([16, 0, 4])]


@each_activation
@pytest.mark.parametrize("group_size", [32, 128, -1])
def test_quantizer(device, keywords, group_size):
    cases = [
        ((5, 768), "fp32"),
        ((2, 3, 131), "pow2"),
        ((70, 144), "ue8m0"),
        ((3, 9000), "ue8m0"),
        ((2, 8208), "fp32"),
    ]
    for ((*rows, k), scale_format), dtype in zip(cases, FLOATS * 2, strict=False):
        x = (torch.rand(*rows, k * (1 + is_gated(keywords)), device=device) * 5 - 2.5).to(dtype)
        q, scales = fp8blk.silu_mul_quantize(x, group_size, scale_format=scale_format, **keywords)
        assert_quantization_of(oracle.activated(x, **keywords), q, scales, group_size, scale_format, x.shape)


def test_whole_rows_with_live_counts(device):
    x = torch.randn(3, 40, 1200, device=device).bfloat16()
    counts = torch.tensor([0, 40, 7], dtype=torch.int32, device=device)
    masked, whole = fp8blk.silu_mul_quantize(x, -1, masked_m=counts), fp8blk.silu_mul_quantize(x, -1)
    live = torch.arange(40, device=device) < counts[:, None]
    for got, expected in zip(masked, whole, strict=True):
        assert torch.equal(got.float()[live], expected.float()[live])


@each_activation
def test_no_clamp_hides_a_fault(device, keywords):
    x = torch.ones(7, 256 if is_gated(keywords) else 128, device=device)
    for row, value in enumerate([math.nan, math.inf, -math.inf]):
        x[row, 3], x[3 + row, -3] = value, value
    assert fp8blk.silu_mul_quantize(x, **keywords)[1].isnan().flatten().tolist() == [True] * 6 + [False]


@each_activation
def test_product_and_activation_have_the_bits_of_their_steps(device, keywords):
    a, w = random_pair(
        (4096 if device == "cuda" else 5, 256), (4096 if device == "cuda" else 256, 256), device
    )
    for dtype, scale_format in [(torch.bfloat16, "fp32"), (torch.float16, "pow2")]:
        chosen = keywords | {"scale_format": scale_format}
        expected = fp8blk.silu_mul_quantize(fp8blk.gemm(*a[:2], *w[:2], out_dtype=dtype), **chosen)
        results = fp8blk.gemm_silu_mul_quantize(*a[:2], *w[:2], product_dtype=dtype, **chosen)
        for result, want in zip(results, expected, strict=True):
            assert_same_bits(result, want)


@each_activation
@pytest.mark.parametrize("on_input", [False, True])
def test_moe(device, keywords, on_input):
    for sizes in [(9, 6, 3, 256, 384), (200, 3, 2, 256, 256), (5, 3, 2, 203, 67), (9, 3, 2, 144, 208)]:
        layer = Layer(device, *sizes, gated=is_gated(keywords))
        layer.ids[1::4, 0] = -1
        layer.check(on_input=on_input, **keywords)
        layer.check(factor=2.5, on_input=on_input, scale_format="ue8m0", **keywords, **layer.biases())


def test_moe_biases_by_hand(device):
    layer = Layer(device, 1, experts=2, top_k=2)
    layer.x.zero_()
    layer.ids, layer.weights = torch.tensor([[1, 0]], device=device), torch.tensor([[0.5, 4]], device=device)
    w2_bias = torch.tensor([[1.0], [16]], device=device).expand(2, 256)
    assert (layer.run(w2_bias=w2_bias, routed_scaling_factor=3.0) == 36).all()
    assert (layer.run(w2_bias=w2_bias, apply_router_weight_on_input=True) == 17).all()


@pytest.mark.gpu
@each_activation
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_path_of_moe_gives_the_same_bits(keywords, dtype):
    many = Layer("cuda", 600, hidden=512, inner=384, dtype=dtype, gated=is_gated(keywords))
    few = Layer("cuda", 40, hidden=512, inner=384, dtype=dtype, gated=is_gated(keywords))
    few.w13, few.w2, few.x, few.ids, few.weights = (
        many.w13,
        many.w2,
        many.x[:40],
        many.ids[:40],
        many.weights[:40],
    )
    strided = {name: restrided(bias, "misaligned") for name, bias in many.biases(torch.float32).items()}
    for extras in [
        {},
        many.biases() | {"scale_format": "pow2"},
        strided | {"apply_router_weight_on_input": True},
    ]:
        assert_same_bits(few.run(**keywords, **extras), many.run(**keywords, **extras)[:40])
        few.assert_fused_experts_give_the_bits_of_grouped_products(**keywords, **extras)
