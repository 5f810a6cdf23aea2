"""`training.linear`, `training.moe` and `training.weight_gradient`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import fp8blk
from fp8blk import training
from support.gradients import (
    MOE_CASES,
    ONE_PRODUCT,
    TRAINED_EXPERTS,
    assert_near_float64,
    error,
    exact_moe,
    moe_by_recipe,
    moe_case,
    normal,
    result_and_gradients,
)
from support.oracle import assert_same_bits


def exact_linear(x, weight, bias=None):
    return F.linear(x, weight, bias)


def linear_case(device, shape=(150, 200), n=136, dtype=torch.bfloat16, master=torch.bfloat16):
    inputs = {
        "x": normal(*shape, device=device, dtype=dtype),
        "weight": normal(n, shape[-1], device=device, scale=0.1, dtype=master),
        "bias": normal(n, device=device, dtype=master),
    }
    return inputs, normal(*shape[:-1], n, device=device, scale=1e-2, dtype=dtype)


def either_layer(layer, device):
    if layer == "linear":
        return training.linear, *linear_case(device)
    inputs, keywords, grad = moe_case(device, tokens=60)
    return partial(training.moe, **keywords), inputs, grad


def by_recipe(grad, x, scale_format="fp32"):
    """The weight gradient in float64, from operands that `quantize` has rounded in groups of 128 tokens."""
    a, b = (
        fp8blk.dequantize(*fp8blk.quantize(t.T, scale_format=scale_format), dtype=torch.float32).double()
        for t in (grad, x)
    )
    return a @ b.T


@pytest.mark.parametrize(
    ("shape", "n", "dtype", "master"),
    [
        ((256, 256), 384, torch.bfloat16, torch.bfloat16),
        ((3, 43, 201), 131, torch.bfloat16, torch.float32),
        ((257, 72), 200, torch.float16, torch.float16),
        ((130, 136), 40, torch.float32, torch.float32),
        ((384,), 256, torch.bfloat16, torch.bfloat16),
        ((0, 128), 64, torch.bfloat16, torch.float32),
        ((5, 0), 64, torch.bfloat16, torch.bfloat16),
        ((5, 64), 0, torch.bfloat16, torch.bfloat16),
    ],
)
def test_linear(device, shape, n, dtype, master):
    inputs, grad = linear_case(device, shape, n, dtype, master)
    assert_near_float64(training.linear, exact_linear, inputs, grad, ONE_PRODUCT)


@pytest.mark.parametrize("scale_format", ["fp32", "pow2", "ue8m0"])
def test_linear_follows_the_recipe(device, scale_format):
    inputs, grad = linear_case(device, master=torch.float32)
    x, weight, bias = inputs.values()

    def served(x, weight, bias=None):
        w = fp8blk.quantize_weight(weight, scale_format=scale_format)
        return fp8blk.linear(x, *w, bias, scale_format=scale_format)

    with fp8blk.config(batch_invariant=True):
        got = result_and_gradients(partial(training.linear, scale_format=scale_format), inputs, grad)
        assert_same_bits(got["out"], served(x, weight, bias))
        assert_same_bits(got["out"][7:9], served(x[7:9], weight, bias))
        assert_same_bits(got["out"], training.linear(**inputs, scale_format=scale_format))
        assert_same_bits(got["x"], served(grad, weight.T))
    assert error(got["weight"], by_recipe(grad, x, scale_format)) < 5e-4


@pytest.mark.parametrize("case", MOE_CASES)
def test_moe(device, case):
    inputs, keywords, grad = moe_case(device, **MOE_CASES[case])
    ours, exact = partial(training.moe, **keywords), partial(exact_moe, **keywords)
    got = assert_near_float64(ours, exact, inputs, grad, TRAINED_EXPERTS)
    assert not got["w13"][1].any() and not got["w2"][1].any()
    for name in ("w13", "w2"):
        scale_format = keywords.get("scale_format", "fp32")
        inputs[name], inputs[f"{name}_scales"] = fp8blk.quantize_weight(
            inputs[name], scale_format=scale_format
        )
    assert_same_bits(got["out"], fp8blk.moe(**inputs, **keywords))


@pytest.mark.parametrize("case", MOE_CASES)
def test_moe_adds_nothing_to_the_recipes_own_error(device, case):
    inputs, keywords, grad = moe_case(device, tokens=1000, **MOE_CASES[case])
    wide = {name: value.double() for name, value in inputs.items()}
    got = result_and_gradients(partial(training.moe, **keywords), inputs, grad)
    exact, recipe = (
        result_and_gradients(partial(f, **keywords), wide, grad) for f in (exact_moe, moe_by_recipe)
    )
    for name in ("out", "x", "w13", "w2"):
        assert error(got[name], exact[name]) < 1.05 * error(recipe[name], exact[name]), name
    # It has few values, and so a noisier error.
    assert error(got["topk_weights"], exact["topk_weights"]) < 1.2 * error(
        recipe["topk_weights"], exact["topk_weights"]
    )


@pytest.mark.parametrize("layer", ["linear", "moe"])
@pytest.mark.parametrize("keep_weight_codes", [True, False])
def test_weights_that_lie_transposed_give_the_same_bits(device, layer, keep_weight_codes):
    function, inputs, grad = either_layer(layer, device)
    function = partial(function, keep_weight_codes=keep_weight_codes)
    turned = {name: inputs[name].mT.contiguous().mT for name in inputs.keys() & {"weight", "w13", "w2"}}
    expected = result_and_gradients(function, inputs, grad)
    for name, got in result_and_gradients(function, inputs | turned, grad).items():
        assert_same_bits(got, expected[name])


@pytest.mark.parametrize("sizes", [{"tokens": 0}, {"tokens": 1}, {"tokens": 3, "inner": 0}])
def test_moe_with_next_to_nothing(device, sizes):
    inputs, keywords, grad = moe_case(device, **sizes)
    got = result_and_gradients(partial(training.moe, **keywords), inputs, grad)
    unused = [e for e in range(4) if e not in keywords["topk_ids"]]
    assert all(gradient.isfinite().all() for gradient in got.values())
    assert not got["w13"][unused].any() and not got["w2"][unused].any()


@pytest.mark.parametrize("layer", ["linear", "moe"])
def test_a_gradient_has_the_same_bits_whatever_else_is_asked_for(device, layer):
    function, inputs, grad = either_layer(layer, device)
    with fp8blk.config(batch_invariant=True):
        expected = result_and_gradients(function, inputs, grad)
        for name, got in result_and_gradients(
            partial(function, keep_weight_codes=False), inputs, grad
        ).items():
            assert_same_bits(got, expected[name])
        for name in inputs:
            alone = result_and_gradients(partial(function, **inputs), {name: inputs[name]}, grad)
            assert_same_bits(alone[name], expected[name])


@pytest.mark.parametrize("layer", ["linear", "moe"])
def test_activations_are_saved_as_codes(device, layer):
    function, inputs, _ = either_layer(layer, device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        function(**{name: value.requires_grad_() for name, value in inputs.items()})
    assert {t.dtype for t in saved if t.numel() >= inputs["x"].numel()} == {torch.float8_e4m3fn}


@pytest.mark.parametrize("layer", ["linear", "moe"])
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_bad_gradient_stays_visible(device, layer, bad):
    function, inputs, grad = either_layer(layer, device)
    grad[[4, 5, 6], 3] = bad
    got = result_and_gradients(function, inputs, grad)
    assert not any(got[name].isfinite().all() for name in inputs)
    assert got["x"][:4].isfinite().all() and got["x"][7:].isfinite().all()


@pytest.mark.parametrize("layer", ["linear", "moe"])
def test_the_result_can_be_written_in_place(device, layer):
    function, inputs, grad = either_layer(layer, device)
    got = result_and_gradients(lambda **inputs: function(**inputs).mul_(2), inputs, grad)
    assert_same_bits(got["x"], result_and_gradients(function, inputs, 2 * grad)["x"])


@pytest.mark.parametrize("counts", [None, [130, 0, 1, 128, 0, 257, 0]])
def test_weight_gradient(device, counts):
    grad, x = normal(530, 200, device=device), normal(530, 136, device=device)
    if counts is None:
        offsets, expected = None, by_recipe(grad, x)
    else:
        offsets = torch.tensor(counts, device=device).cumsum(0).int()
        expected = torch.stack([*map(by_recipe, grad[:516].split(counts), x[:516].split(counts))])
        grad[516:] = float("nan")
    got = training.weight_gradient(grad, x, offsets, out_dtype=torch.float32)
    assert error(got, expected) < 5e-4
    assert_same_bits(training.weight_gradient(grad, x, offsets), got.bfloat16())
    total = torch.randn_like(got)
    assert_same_bits(training.weight_gradient(grad, x, offsets, add_to=total.clone()), total + got)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"weight": torch.zeros(8, 16).to(torch.float8_e4m3fn)},
            "weight has dtype .*pass unquantized weights",
        ),
        ({"weight": torch.zeros(16, 8)}, r"weight has shape \(16, 8\), expected \(16, 16\)"),
        ({"bias": torch.zeros(3)}, r"bias has shape \(3,\), expected \(8,\)"),
        ({"scale_format": "e8"}, "scale_format is 'e8'"),
    ],
)
def test_errors(change, message):
    with pytest.raises(RuntimeError, match=rf"fp8blk\.training\.linear: {message}"):
        training.linear(**{"x": torch.zeros(4, 16), "weight": torch.zeros(8, 16)} | change)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_once_for_any_number_of_tokens(device, backend):
    def model(x, w13, w2, topk_weights, weight, topk_ids):
        return training.linear(training.moe(x, w13, w2, topk_ids, topk_weights), weight)

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (150, 301, 256, 7):
        inputs, keywords, grad = moe_case(device, tokens, hidden=256, inner=256)
        inputs["weight"] = normal(256, 256, device=device)
        expected = result_and_gradients(partial(model, **keywords), inputs, grad)
        with torch.compiler.set_stance("default" if tokens == 150 else "fail_on_recompile"):
            got = result_and_gradients(partial(compiled, **keywords), inputs, grad)
        assert all(error(got[name], expected[name]) < 1e-6 for name in got)


@pytest.mark.parametrize("strict", [False, True])
def test_exported_for_any_number_of_tokens(strict):
    class Model(torch.nn.Module):
        def forward(self, x, topk_weights, topk_ids, w13, w2):
            return training.linear(training.moe(x, w13, w2, topk_ids, topk_weights), w2[0])

    def arguments(tokens):
        inputs, keywords, _ = moe_case("cpu", tokens, hidden=256, inner=256)
        x, w13, w2, topk_weights = (value.requires_grad_() for value in inputs.values())
        return x, topk_weights, keywords["topk_ids"], w13, w2

    shapes = [{0: torch.export.Dim("T")}] * 3 + [None] * 2
    program = torch.export.export(Model(), arguments(150), dynamic_shapes=shapes, strict=strict).module()
    for tokens in (8, 256):
        call = arguments(tokens)
        assert_same_bits(program(*call).detach(), Model()(*call).detach())
