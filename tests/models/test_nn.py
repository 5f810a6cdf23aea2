"""`fp8blk.nn`'s layers as ordinary modules."""

import copy

import pytest
import torch
import torch.nn.functional as F

import fp8blk
from fp8blk.nn import Experts, Linear
from support.oracle import assert_same_bits
from support.tiny_models import assert_same_tensors, distance

E, H, TOP_K = 4, 192, 2


def float_experts(inner, device="cpu"):
    return (torch.randn(shape, device=device) / 12 for shape in ((E, 2 * inner, H), (E, H, inner)))


def routing(device, tokens=7):
    x = torch.randn(tokens, H, dtype=torch.bfloat16, device=device)
    ids = torch.rand(tokens, E, device=device).topk(TOP_K).indices
    return x, ids, torch.rand(tokens, TOP_K, device=device)


def exact_experts(x, ids, weights, w13, w2, gate=lambda h: F.silu(h.chunk(2, -1)[0]) * h.chunk(2, -1)[1]):
    h = torch.einsum("th,tkih->tki", x.float(), w13[ids.clamp(0, E - 1)])
    y = torch.einsum("tki,tkhi->tkh", gate(h), w2[ids.clamp(0, E - 1)])
    return (y * torch.where((ids >= 0) & (ids < E), weights, 0)[..., None]).sum(1)


@pytest.fixture(params=["linear", "experts"])
def kind(request):
    return request.param


def filled(kind, **recipe):
    if kind == "linear":
        return Linear.from_float(torch.nn.Linear(H, 320), **recipe)
    return Experts.from_float(*float_experts(192), **recipe)


def empty(kind, **keywords):
    return Linear(H, 320, **keywords) if kind == "linear" else Experts(E, H, 192, **keywords)


def without_bias(layer):
    return {name: tensor.clone() for name, tensor in layer.state_dict().items() if name != "bias"}


def test_state_dict_names():
    assert list(Linear(576, 192).state_dict()) == ["weight", "weight_scale_inv", "bias"]
    assert Linear(576, 192, bias=False).weight_scale_inv.shape == (2, 5)
    names = ["gate_up_proj", "gate_up_proj_scale_inv", "down_proj", "down_proj_scale_inv"]
    assert list(Experts(4, 256, 128).state_dict()) == names


def test_linear_is_the_function(device):
    original = torch.nn.Linear(576, 192, dtype=torch.bfloat16, device=device)
    x = torch.randn(2, 5, 576, dtype=torch.bfloat16, device=device)
    expected = fp8blk.linear(x, *fp8blk.quantize_weight(original.weight.detach()), original.bias.detach())
    assert_same_bits(Linear.from_float(original)(x), expected)


@pytest.mark.parametrize("scale_format", ["fp32", "ue8m0"])
def test_casts_moves_and_copies_change_no_code_and_no_scale(device, kind, scale_format):
    layer = filled(kind, scale_format=scale_format)
    expected, parent = without_bias(layer), torch.nn.Sequential(layer)
    for change in (
        lambda m: m.to(torch.bfloat16),
        lambda m: m.to(device, torch.float16),
        lambda m: m.double(),
        lambda m: m.type(torch.float32).to(device),
        copy.deepcopy,
        lambda m: m.half(),
    ):
        parent = change(parent)
        assert_same_tensors(without_bias(parent[0]), expected)
    assert {tensor.device.type for tensor in parent.state_dict().values()} == {device}
    assert kind == "experts" or parent[0].bias.dtype == torch.float16


@pytest.mark.parametrize("assign", [False, True])
def test_meta_construction_and_load_state_dict(kind, assign):
    source = filled(kind)
    with torch.device("meta"):
        layer = empty(kind)
    assert all(tensor.is_meta for tensor in layer.state_dict().values())
    layer = layer if assign else layer.to_empty(device="cpu")
    layer.load_state_dict(source.state_dict(), assign=assign)
    assert_same_tensors(layer.state_dict(), source.state_dict())
    assert not any(parameter.requires_grad for parameter in layer.parameters())


@pytest.mark.parametrize("own_format", ["fp32", "ue8m0"])
@pytest.mark.parametrize("name", ["weight_scale_inv", "weight_scale"])
@pytest.mark.parametrize(
    ("scale", "expected"),
    [
        (torch.tensor([[0.75]]), 336),
        (torch.tensor([[0.75]], dtype=torch.bfloat16), 336),
        (torch.tensor([[126]], dtype=torch.uint8), 224),
        (torch.tensor([[0.5]]).to(torch.float8_e8m0fnu), 224),
    ],
)
def test_loading_never_rounds_a_scale(own_format, name, scale, expected):
    layer = Linear(128, 128, bias=False, scale_format=own_format)
    layer.load_state_dict({"weight": torch.full((128, 128), 448.0).to(torch.float8_e4m3fn), name: scale})
    assert layer(torch.eye(128)[:1]).tolist() == [[pytest.approx(expected)] * 128]


def test_a_static_input_scale_is_loaded_and_saturates():
    layer = Linear(128, 128, bias=False, block_size=(-1, -1))
    ones = torch.ones(128, 128).to(torch.float8_e4m3fn)
    layer.load_state_dict(
        {"weight": ones, "weight_scale_inv": torch.ones(1, 1), "input_scale": torch.tensor(1.0)}
    )
    assert layer.half()(torch.eye(128)[:1] * -1000)[0, 0] == -448


def test_load_state_dict_refuses_unquantized_weights_and_missing_scales():
    model = torch.nn.Sequential(Linear(128, 128, bias=False))
    with pytest.raises(RuntimeError, match=r"0\.weight has dtype torch.float32, .* fp8blk.update_weights"):
        model.load_state_dict({"0.weight": torch.ones(128, 128)}, strict=False)
    with pytest.raises(RuntimeError, match=r"Missing key.*0\.weight_scale_inv"):
        model.load_state_dict({"0.weight": model[0].weight})


def test_bad_arguments():
    q, scales = fp8blk.quantize_weight(torch.ones(576, 256))
    with pytest.raises(ValueError, match=r"fp8blk.nn.Linear: w_scales has shape \(4, 2\), expected \(5, 2\)"):
        Linear.from_quantized(q, scales[:4])
    with pytest.raises(ValueError, match=r"block_size is \(0, 128\)"):
        Linear(8, 8, block_size=(0, 128))
    with pytest.raises(ValueError, match="activation is 'relu'"):
        Experts(2, 8, 8, activation="relu")
    with pytest.raises(ValueError, match=r"w13 has shape \(2, 8, 8\), expected \(2, 16, 8\)"):
        Experts.from_float(torch.ones(2, 8, 8), torch.ones(2, 8, 8))


@pytest.mark.parametrize(
    ("inner", "block_size", "scale_format"),
    [
        (128, (128, 128), "fp32"),
        (192, (128, 128), "fp32"),
        (96, (128, 128), "fp32"),
        (128, (128, 128), "pow2"),
        (96, (1, 32), "ue8m0"),
        (96, (1, -1), "fp32"),
        (96, (-1, -1), "fp32"),
    ],
)
def test_experts_in_every_recipe(device, inner, block_size, scale_format):
    w13, w2 = float_experts(inner, device)
    w13[:, inner:] *= 64  # a scale taken from the wrong half would show
    x, ids, weights = routing(device)
    ids[0, 0], ids[1, 1], weights[0, 0] = -1, E, torch.nan
    layer = Experts.from_float(w13, w2, block_size=block_size, scale_format=scale_format)
    assert distance(layer(x, ids, weights), exact_experts(x, ids, weights, w13, w2)) < 0.09
    assert layer(x[:0], ids[:0], weights[:0]).shape == (0, H)


@pytest.mark.parametrize("inner", [96, 192])
def test_experts_take_the_weights_of_moe_whose_blocks_lie_across_gate_and_up(inner):
    operands = [tensor for w in float_experts(inner) for tensor in fp8blk.quantize_weight(w)]
    x, ids, weights = routing("cpu")
    assert_same_bits(
        Experts.from_quantized(*operands)(x, ids, weights), fp8blk.moe(x, *operands, ids, weights)
    )


def test_experts_with_their_own_gate_and_static_scales_are_one_graph(device, fresh_compiler):
    def gate(h):
        return h[..., :128].clamp(max=0.5) * h[..., 128:]

    w13, w2 = float_experts(128, device)
    x, ids, weights = routing(device)
    layer = Experts.from_float(w13, w2, activation=gate)
    expected = exact_experts(x, ids, weights, w13, w2, gate)
    assert distance(layer(x, ids, weights), expected) < 0.09
    static = {
        f"{name}_activation_scale": torch.tensor([0.04, 0.05, 0.06, 0.07])
        for name in ("gate_up_proj", "down_proj")
    }
    layer.load_state_dict(static, strict=False)
    assert (
        distance(torch.compile(layer, backend="aot_eager", fullgraph=True)(x, ids, weights), expected) < 0.09
    )
    layer.down_proj_activation_scale.fill_(1e-6)
    assert layer(x, ids, weights).abs().max() < 0.01


def test_linear_follows_autocast(device):
    layer, x = filled("linear").to(device), torch.randn(3, H, device=device)
    with torch.autocast(device, torch.bfloat16):
        result = layer(x)
    assert_same_bits(result, layer(x.bfloat16()))


def clamped(h):
    gate, up = h[..., :128].clamp(max=0.7), h[..., 128:].clamp(-0.7, 0.7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


@pytest.mark.parametrize("in_steps", [False, True])
@pytest.mark.parametrize(
    ("keywords", "rows", "function"),
    [
        ({"swiglu_limit": 0.7, "swiglu_alpha": 1.702, "swiglu_beta": 1.0}, 256, clamped),
        ({"activation": "gelu_tanh"}, 256, lambda h: F.gelu(h[..., :128], approximate="tanh") * h[..., 128:]),
        ({"activation": "relu2"}, 128, lambda h: h.relu() ** 2),
        ({"activation": torch.tanh, "gated": False}, 128, torch.tanh),
    ],
)
def test_experts_with_every_activation_and_biases(device, keywords, rows, function, in_steps):
    w13, w2 = float_experts(128, device)
    w13, b13, b2 = w13[:, :rows], torch.randn(E, rows, device=device), torch.randn(E, H, device=device) / 2
    x, ids, weights = routing(device)
    layer = Experts.from_float(w13, w2, w13_bias=b13, w2_bias=b2, **keywords)
    layer.after_down = (lambda y, _: y) if in_steps else None
    expected = exact_experts(x, ids, weights, w13, w2, lambda h: function(h + b13[ids]))
    expected += (b2[ids] * weights[..., None]).sum(1)
    assert distance(layer(x, ids, weights), expected) < 0.07
    twin = Experts(E, H, 128, device, bias=True, **keywords)
    twin.after_down = layer.after_down
    twin.load_state_dict(layer.state_dict())
    assert_same_bits(twin(x, ids, weights), layer(x, ids, weights))


def test_experts_in_steps_pass_gradients(device):
    w13, w2 = float_experts(128, device)
    x, ids, weights = routing(device)
    ids[0, 0] = -1
    layer = Experts.from_float(w13, w2, activation=clamped)
    inputs, grad = (x.requires_grad_(), weights.requires_grad_()), torch.randn_like(x)
    got = torch.autograd.grad(layer(x, ids, weights), inputs, grad)
    expected = torch.autograd.grad(exact_experts(x, ids, weights, w13, w2, clamped), inputs, grad.float())
    assert distance(got[0], expected[0]) < 0.25  # values that cross the clamp lose their gradient
    assert distance(got[1], expected[1]) < 0.1


def test_mxfp4_weights(device, kind):
    shapes = [(320, H)] if kind == "linear" else [(E, 384, H), (E, H, 192)]
    operands = []
    for *rows, k in shapes:
        operands.append(torch.randint(256, (*rows, k // 2), dtype=torch.uint8, device=device))
        operands.append(torch.randint(119, 123, (*rows, k // 32), dtype=torch.uint8, device=device))
    layer_class, function = (Linear, fp8blk.linear) if kind == "linear" else (Experts, fp8blk.moe)
    x, *rest = routing(device)[: 1 if kind == "linear" else 3]
    layer = layer_class.from_quantized(*operands, block_size=(1, 32))
    expected = function(x, *operands, *rest, block_size=(1, 32))
    assert_same_bits(layer.half()(x, *rest), expected)
    twin = empty(kind, block_size=(1, 32), device=device)
    twin.load_state_dict(layer.state_dict(), strict=False)
    assert_same_bits(twin(x, *rest), expected)

    names = ["weight"] if kind == "linear" else ["gate_up_proj", "down_proj"]
    weights = zip(operands[::2], operands[1::2], strict=True)
    values = [fp8blk.dequantize_weight(*weight, (1, 32)) for weight in weights]
    fp8blk.update_weights(twin, {name: w * 2 for name, w in zip(names, values, strict=True)})
    state = twin.state_dict()
    for name, w in zip(names, values, strict=True):
        assert torch.equal(fp8blk.dequantize_weight(state[name], state[f"{name}_scale_inv"], (1, 32)), w * 2)
