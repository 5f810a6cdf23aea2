"""The gradients of `fp8blk.linear` and `fp8blk.moe`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import fp8blk
from support.gradients import (
    FROZEN_EXPERTS,
    MOE_CASES,
    ONE_PRODUCT,
    TRAINED_EXPERTS,
    assert_near_float64,
    exact_moe,
    moe_case,
    normal,
    result_and_gradients,
)
from support.mxfp4_weights import random_mxfp4
from support.oracle import assert_same_bits

RECIPES = [
    ((128, 128), "fp32"),
    ((128, 128), "ue8m0"),
    ((32, 32), "ue8m0"),
    ((64, 128), "fp32"),
    ((256, 64), "fp32"),
    ((1, 32), "ue8m0"),
    ((1, 128), "fp32"),
    ((1, -1), "fp32"),
    ((24, -1), "fp32"),
    ((-1, -1), "fp32"),
]


def values(w, scales, block_size=(128, 128)):
    return fp8blk.dequantize_weight(w, scales, block_size, dtype=torch.float32).double()


def uneven_weight(*shape, device):
    """Scales that differ much from row to row and from block to block show one that is misplaced."""
    rows, columns = (torch.logspace(0, 1, size, device=device) for size in shape[-2:])
    return torch.randn(shape, device=device) * rows[:, None] * columns / (20 * shape[-1] ** 0.5)


@pytest.mark.parametrize(("block_size", "scale_format"), RECIPES)
def test_linear_in_each_recipe(device, block_size, scale_format):
    w = fp8blk.quantize_weight(uneven_weight(300, 200, device=device), block_size, scale_format=scale_format)
    assert_near_float64(
        lambda x, bias: fp8blk.linear(x, *w, bias, block_size=block_size, scale_format=scale_format),
        lambda x, bias: F.linear(x, values(*w, block_size), bias),
        {"x": normal(3, 7, 200, device=device), "bias": normal(300, device=device, dtype=torch.float32)},
        normal(3, 7, 300, device=device, scale=1e-9),
        ONE_PRODUCT,
    )


def test_linear_on_mxfp4(device):
    w = random_mxfp4(160, 256, device=device)[:2]
    assert_near_float64(
        lambda x: fp8blk.linear(x, *w, block_size=(1, 32)),
        lambda x: F.linear(x, values(*w, (1, 32))),
        {"x": normal(9, 256, device=device)},
        normal(9, 160, device=device),
        ONE_PRODUCT,
    )


@pytest.mark.parametrize("block_size", [(128, 128), (1, -1)])
def test_linear_on_a_stack(device, block_size):
    w = fp8blk.quantize_weight(uneven_weight(3, 160, 136, device=device), block_size)
    assert_near_float64(
        lambda x, bias: fp8blk.linear(x, *w, bias, block_size=block_size),
        lambda x, bias: torch.einsum("tgk,gnk->tgn", x, values(*w, block_size)) + bias.view(3, 160),
        {"x": normal(9, 3, 136, device=device), "bias": normal(480, device=device)},
        normal(9, 3, 160, device=device),
        ONE_PRODUCT,
    )


@pytest.mark.parametrize("shape", [(256,), (0, 256)])
def test_linear_with_a_static_scale_on_one_token_or_none(device, shape):
    w = fp8blk.quantize_weight(normal(256, 256, device=device))
    assert_near_float64(
        lambda x, bias: fp8blk.linear(x, *w, bias, input_scale=torch.tensor(0.02, device=device)),
        lambda x, bias: F.linear(x, values(*w), bias),
        {"x": normal(*shape, device=device), "bias": normal(256, device=device)},
        normal(*shape, device=device),
        ONE_PRODUCT,
    )


def test_linear_saves_nothing_but_the_weight_itself(device):
    w = fp8blk.quantize_weight(normal(256, 128, device=device))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()), lambda _: None):
        fp8blk.linear(normal(5, 128, device=device).requires_grad_(), *w)
    assert saved == [part.data_ptr() for part in w]


def frozen_layer(inputs, keywords, block_size=(128, 128), scale_format="fp32"):
    """Takes the weights out of `inputs`, and gives the layer in FP8 and in float64."""
    w13, w2 = (
        fp8blk.quantize_weight(inputs.pop(name), block_size, scale_format=scale_format)
        for name in ("w13", "w2")
    )
    weights = dict(zip(("w13", "w13_scales", "w2", "w2_scales"), (*w13, *w2), strict=True))
    return (
        partial(fp8blk.moe, **weights, block_size=block_size, **keywords),
        partial(exact_moe, w13=values(*w13, block_size), w2=values(*w2, block_size), **keywords),
    )


@pytest.mark.parametrize("case", MOE_CASES)
def test_moe(device, case):
    inputs, keywords, grad = moe_case(device, **MOE_CASES[case])
    ours, exact = frozen_layer(inputs, keywords)
    got = assert_near_float64(ours, exact, inputs, grad, FROZEN_EXPERTS)
    assert_same_bits(got["out"], ours(**inputs))
    for name, again in result_and_gradients(ours, inputs, grad).items():
        assert_same_bits(again, got[name])


@pytest.mark.parametrize(("block_size", "scale_format"), RECIPES[1:])
def test_moe_in_each_recipe(device, block_size, scale_format):
    inputs, keywords, grad = moe_case(device, tokens=60, hidden=256)
    inputs["w13"], inputs["w2"] = (
        uneven_weight(*inputs[name].shape, device=device) for name in ("w13", "w2")
    )
    ours, exact = frozen_layer(inputs, keywords, block_size, scale_format)
    is_rounded_again = block_size == (1, 128)
    assert_near_float64(ours, exact, inputs, grad, TRAINED_EXPERTS if is_rounded_again else FROZEN_EXPERTS)


def test_a_gradient_of_a_gradient_is_refused(device):
    x = normal(5, 128, device=device).requires_grad_()
    out = fp8blk.linear(x, *fp8blk.quantize_weight(normal(64, 128, device=device)))
    with pytest.raises(RuntimeError, match=r"fp8blk\.linear: there is no gradient of a gradient"):
        torch.autograd.grad(out.sum(), x, create_graph=True)


def test_a_forward_mode_derivative_is_refused(device):
    x, weight = normal(5, 128, device=device), normal(64, 128, device=device)
    for function in (
        lambda x: fp8blk.linear(x, *fp8blk.quantize_weight(weight)),
        lambda x: fp8blk.training.linear(x, weight),
        lambda x: fp8blk.dequantize(*fp8blk.quantize(x)),
    ):
        with pytest.raises(RuntimeError, match="fp8blk: there are no forward-mode derivatives"):
            torch.func.jvp(function, (x,), (x,))


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled(device):
    inputs, keywords, grad = moe_case(device, tokens=40, **MOE_CASES["clamped"])
    experts, _ = frozen_layer(inputs, keywords)
    w = fp8blk.quantize_weight(normal(128, 128, device=device))

    def model(x, topk_weights):
        return fp8blk.linear(experts(x, topk_weights=topk_weights), *w).relu_()

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    expected = result_and_gradients(model, inputs, grad)
    for name, got in result_and_gradients(compiled, inputs, grad).items():
        assert_same_bits(got, expected[name])
