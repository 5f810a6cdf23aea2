"""Drawn shapes, strides, offsets, dtypes, recipes, scale formats and routing, against the float64 oracle."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fp8blk
from support import oracle, product_properties
from support.fused_quantizers import assert_quantization_of, rms_norm, silu_mul
from support.guard_bands import guarded
from support.moe_layer import Layer
from support.operands import hard_values, random_operand
from support.oracle import assert_same_bits
from support.strategies import (
    SEEDED,
    all_laid_out,
    block_sizes,
    floats,
    laid_out,
    scale_dtypes,
    scale_formats,
    scale_layouts,
    seed_torch,
    sizes,
    strip_groups,
)

any_group = strip_groups | st.just(-1) | st.integers(1, 300)
any_block = st.tuples(st.just(1) | any_group, any_group)
leading_shapes = st.tuples(sizes(70)) | st.lists(st.integers(0, 5), max_size=3).map(tuple)
stacks = st.lists(st.integers(1, 3), max_size=1)
num_sms = st.none() | st.integers(1, 9)


@pytest.mark.parametrize("op", ["gemm", "linear"])
@SEEDED
@given(st.data(), sizes(520), sizes(400), sizes(1100), block_sizes, num_sms, st.booleans())
def test_dense_products(device, op, data, m, n, k, block_size, num_sms, batch_invariant):
    with fp8blk.config(num_sms=num_sms, batch_invariant=batch_invariant):
        getattr(product_properties, f"check_{op}")(data, m, n, k, block_size, device)


@SEEDED
@given(st.data(), sizes(140), st.integers(1, 4), sizes(260), sizes(700), block_sizes, num_sms)
def test_bmm(device, data, m, batches, n, k, block_size, num_sms):
    with fp8blk.config(num_sms=num_sms):
        product_properties.check_bmm(data, m, batches, n, k, block_size, device)


@pytest.mark.parametrize("op", ["grouped_gemm", "masked_gemm"])
@SEEDED
@given(
    st.data(),
    st.lists(st.integers(0, 9) | sizes(260), min_size=1, max_size=5),
    sizes(260),
    sizes(520),
    block_sizes,
    num_sms,
)
def test_expert_products(device, op, data, counts, n, k, block_size, num_sms):
    with fp8blk.config(num_sms=num_sms):
        getattr(product_properties, f"check_{op}")(data, counts, n, k, block_size, device)


@SEEDED
@given(st.data(), sizes(70), st.integers(1, 6), st.integers(0, 4), st.integers(64, 300), st.integers(64, 200))
def test_moe(device, data, tokens, experts, top_k, hidden, inner):
    seed_torch(data)
    block_size = data.draw(st.tuples(st.sampled_from((128, 1, 64)), strip_groups))
    storage = {"dtype": data.draw(floats), "block_size": block_size, "scale_dtype": data.draw(scale_dtypes)}
    layer = Layer(device, tokens, experts, top_k, hidden, inner, **storage)
    ids_dtype = data.draw(st.sampled_from((torch.int32, torch.int64)))
    layer.ids = torch.randint(-1, experts + 1, (tokens, top_k), dtype=ids_dtype, device=device)
    layer.weights = (torch.rand(tokens, top_k, device=device) + 0.25).to(data.draw(floats))
    keywords = st.tuples(st.sampled_from(("silu", "gelu")), st.sampled_from((1, 2.5)), *[st.booleans()] * 2)
    arguments = [laid_out(data, tensor, f"argument {i}") for i, tensor in enumerate(layer.arguments())]
    layer.check(*data.draw(keywords), arguments=arguments)


def draw_hard_values(data, shape):
    seed_torch(data)
    rows, k, dtype = math.prod(shape[:-1]), shape[-1], data.draw(floats)
    if k == 0:
        return torch.empty(shape, dtype=dtype)
    pool = hard_values(max(rows, 32), k, dtype)
    return pool[torch.randperm(len(pool))[:rows]].view(shape)


@SEEDED
@given(
    st.data(),
    leading_shapes,
    sizes(700),
    any_group,
    scale_formats,
    scale_layouts,
    st.sampled_from((1e-10, 0.0, 1e-3)),
)
def test_quantize(device, data, leading, k, group_size, scale_format, scale_layout, eps):
    x = draw_hard_values(data, (*leading, k))
    codes, scales = oracle.quantize(
        x.view(math.prod(leading), k), (1, group_size), scale_format != "fp32", eps
    )
    scales = oracle.packed(scales) if scale_format == "ue8m0" else scales
    storage = {
        "group_size": group_size,
        "scale_format": scale_format,
        "scale_layout": scale_layout,
        "eps": eps,
    }
    q, s = guarded(fp8blk.quantize, {"x": laid_out(data, x.to(device), "x")} | storage)
    assert_same_bits(s, scales.view(*leading, scales.shape[1]), "scales")
    assert_same_bits(q, codes.view(x.shape), "codes")


@SEEDED
@given(st.data(), stacks, sizes(260), sizes(400), any_block, scale_formats)
def test_quantize_weight(device, data, stack, n, k, block_size, scale_format):
    seed_torch(data)
    w = (torch.randn(*stack, n, k) * (torch.randn(n, 1) * 2).exp().clamp(max=1e3)).to(data.draw(floats))
    recipe = {"block_size": block_size, "scale_format": scale_format}
    q, s = guarded(fp8blk.quantize_weight, {"w": laid_out(data, w.to(device), "w")} | recipe)
    for index in range(*stack) if stack else [...]:
        codes, scales = oracle.quantize(w[index], block_size, scale_format != "fp32")
        if scale_format == "ue8m0":
            scales = oracle.packed(oracle.spread(scales, (n, scales.shape[1]), (block_size[0], 1)))
        assert_same_bits(s[index], scales, "scales")
        assert_same_bits(q[index], codes, "codes")


@SEEDED
@given(st.data(), stacks, sizes(260), sizes(400), any_block, scale_dtypes, floats)
def test_dequantizers(device, data, stack, n, k, block_size, scale_dtype, dtype):
    seed_torch(data)
    q = random_operand(*stack, n, k, device=device, block_size=block_size, scale_dtype=scale_dtype)
    arguments = all_laid_out(data, {"q": q.codes, "scales": q.scales, "dtype": dtype})
    expected = q.values.float().to(dtype)
    assert_same_bits(guarded(fp8blk.dequantize_weight, arguments | {"block_size": block_size}), expected)
    if block_size[0] == 1:
        assert_same_bits(guarded(fp8blk.dequantize, arguments | {"group_size": block_size[1]}), expected)


@SEEDED
@given(st.data(), leading_shapes.filter(all), sizes(1100).filter(bool), floats, strip_groups, scale_formats)
def test_fused_quantizers(device, data, leading, k, dtype, group_size, scale_format):
    seed_torch(data)
    storage = {
        "group_size": group_size,
        "scale_format": scale_format,
        "scale_layout": data.draw(scale_layouts),
    }
    gate_up = torch.randn(*leading, 2 * k, device=device).to(dtype)
    q, scales = guarded(fp8blk.silu_mul_quantize, all_laid_out(data, {"x": gate_up}) | storage)
    assert_quantization_of(silu_mul(gate_up), q, scales, group_size, scale_format, "silu_mul_quantize")

    x, residual = torch.randn(2, *leading, k, device=device).to(dtype)
    weight = torch.randn(k, device=device).to(data.draw(floats))
    arguments = {"x": x, "weight": weight} | ({"residual": residual} if data.draw(st.booleans()) else {})
    q, scales, h = guarded(fp8blk.rms_norm_quantize, all_laid_out(data, arguments) | storage)
    assert_same_bits(h, x + residual if "residual" in arguments else x)
    assert_quantization_of(rms_norm(h, weight), q, scales, group_size, scale_format, "rms_norm_quantize")
