import pytest
import torch

import fp8blk
from support.example_calls import OPS, as_tuple, example_call, raw
from support.oracle import assert_same_bits

DIFFERENTIABLE_LOOKING = [op for op in OPS if "pack_" not in op and op != "dequantize_mxfp4"]
# tests/training checks these.
DIFFERENTIABLE = {"linear": ("x", "bias"), "moe": ("x", "topk_weights", "w13_bias", "w2_bias")}


def assert_forward_works_and_backward_raises(op, function, device, differentiable=()):
    call = example_call(op, device)
    expected = as_tuple(function(**call))
    assert not any(result.requires_grad for result in expected)
    for name, value in call.items():
        if torch.is_tensor(value) and value.is_floating_point() and name not in differentiable:
            results = as_tuple(function(**call | {name: value.detach().requires_grad_()}))
            for result, expected_result in zip(results, expected, strict=True):
                assert_same_bits(result, expected_result)
                if result.is_floating_point():
                    with pytest.raises(RuntimeError, match=rf"fp8blk\.{op}: there is no gradient"):
                        result.backward(torch.empty_like(result))


@pytest.mark.parametrize("op", DIFFERENTIABLE_LOOKING)
def test_function(device, op):
    assert_forward_works_and_backward_raises(op, getattr(fp8blk, op), device, DIFFERENTIABLE.get(op, ()))


@pytest.mark.parametrize("op", DIFFERENTIABLE_LOOKING)
def test_raw_op_on_cpu(op):
    assert_forward_works_and_backward_raises(op, raw(op), "cpu")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_recorded_without_grad_mode(device, mode):
    call = example_call("linear", device)
    call["bias"] = torch.nn.Parameter(call["bias"])
    with mode():
        assert not fp8blk.linear(**call).requires_grad


def test_result_can_be_written_in_place(device):
    call = example_call("linear", device)
    expected = fp8blk.linear(**call).relu()
    assert_same_bits(fp8blk.linear(**call | {"bias": torch.nn.Parameter(call["bias"])}).relu_(), expected)


def test_later_layers_can_still_train(device):
    call = example_call("linear", device)
    out = fp8blk.linear(**call | {"bias": torch.nn.Parameter(call["bias"])})
    gain = torch.ones_like(out, requires_grad=True)
    assert_same_bits(torch.autograd.grad((out * gain).sum(), gain)[0], out)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("device", "backend"),
    [
        ("cpu", "aot_eager"),
        pytest.param("cpu", "inductor", marks=pytest.mark.slow),
        pytest.param("cuda", "aot_eager", marks=pytest.mark.gpu),
    ],
)
def test_compiled(device, backend):
    call = example_call("linear", device)
    w, w_scales, bias = call["w"], call["w_scales"], torch.nn.Parameter(call["bias"])

    def layer(x):
        return fp8blk.gemm(*fp8blk.quantize(x), w, w_scales, bias).relu_()

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for x in (call["x"], call["x"].clone().requires_grad_()):
        out = compiled(x)
        assert torch.equal(out, layer(x))
        with pytest.raises(RuntimeError, match=r"fp8blk\.(gemm|quantize): there is no gradient"):
            out.sum().backward()
