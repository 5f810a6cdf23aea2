"""Changing the weights of layers that are in use: `load_state_dict`, `update_weights` and `dequantize`."""

import copy

import pytest
import torch
from torch import nn

import fp8blk
from fp8blk.nn import Experts, Linear
from fp8blk.nn._layer import QuantizedLayer
from support.oracle import assert_same_bits
from support.tiny_models import assert_same_tensors, distance, fp8_layers, logits, make_model

MXFP8 = {"block_size": (1, 32), "scale_format": "ue8m0"}


def addresses(module):
    return {name: parameter.data_ptr() for name, parameter in module.named_parameters()}


def snapshot(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def linear_state(scale_dtype=torch.float32, **more):
    codes, scales = fp8blk.quantize_weight(torch.randn(256, 256))
    return {"weight": codes, "weight_scale_inv": scales.to(scale_dtype), **more}


def linear_from(state, device="cpu"):
    state = {name: tensor.to(device, copy=True) for name, tensor in state.items()}
    return Linear.from_quantized(
        state["weight"], state["weight_scale_inv"], input_scale=state.get("input_scale")
    )


@pytest.fixture
def prepares_anywhere(monkeypatch):
    monkeypatch.setattr(
        QuantizedLayer, "_prepares_here", lambda self: not (self._is_new or self._is_captured)
    )


def test_load_state_dict_writes_in_place(device):
    layer = linear_from(linear_state(input_scale=torch.tensor(0.002)), device)
    before, x = addresses(layer), torch.randn(4, 256, device=device)
    state = linear_state(torch.bfloat16, input_scale=torch.tensor([0.01]))
    layer.load_state_dict(state)
    assert addresses(layer) == before
    assert_same_bits(layer(x), linear_from(state, device)(x))


def test_scales_that_do_not_fit_in_place_are_refused_and_nothing_is_written():
    layer = linear_from(linear_state(torch.bfloat16))
    before, state = snapshot(layer), linear_state()
    with pytest.raises(RuntimeError, match="weight_scale_inv has dtype torch.float32 .* assign=True"):
        layer.load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"weight_scale_inv has shape \(1, 2\)"):
        layer.load_state_dict(state | {"weight_scale_inv": torch.ones(1, 2)})
    assert_same_tensors(layer.state_dict(), before)
    layer.load_state_dict(state, assign=True)
    assert_same_tensors(layer.state_dict(), state)


def mxfp8_layer(kind, device):
    if kind == "linear":
        layer = Linear.from_float(nn.Linear(256, 384, bias=False), **MXFP8)
        return layer.to(device), [torch.randn(5, 256, device=device)]
    layer = Experts.from_float(torch.randn(2, 256, 256) / 16, torch.randn(2, 256, 128) / 16, **MXFP8)
    inputs = torch.randn(5, 256), torch.rand(5, 2).topk(2).indices, torch.rand(5, 2)
    return layer.to(device), [tensor.to(device) for tensor in inputs]


@pytest.mark.parametrize("kind", ["linear", "experts"])
def test_a_prepared_layer_gives_and_takes_the_checkpoints_bytes(device, kind, request):
    (first, inputs), (second, _) = mxfp8_layer(kind, "cpu"), mxfp8_layer(kind, "cpu")
    request.getfixturevalue("prepares_anywhere")
    layer = mxfp8_layer(kind, device)[0]
    before = addresses(layer.half())
    assert layer._shifted_block == (128, 128)
    for plain in (first, second):
        layer.load_state_dict(plain.state_dict())
        assert addresses(layer) == before
        assert_same_tensors(copy.deepcopy(layer).state_dict(), plain.state_dict())
        assert distance(layer(*(tensor.to(device) for tensor in inputs)), plain(*inputs)) < 0.01
    held = [
        *layer.parameters(),
        *(t for scales, changes in layer._originals.values() for t in (scales, *changes)),
    ]
    assert sum(t.nbytes for t in held) < 1.02 * sum(t.nbytes for t in second.parameters())
    assert_same_tensors(layer.cpu().state_dict(), second.state_dict())


def test_a_layer_that_is_prepared_by_rows_is_reloaded_and_copied(device, prepares_anywhere):
    originals = [nn.Linear(256, 384, bias=False, device=device) for _ in range(2)]
    for original in originals:
        original.weight.data[::2] *= 1e-5
    layer, other = (Linear.from_float(original, **MXFP8) for original in originals)
    assert layer._shifted_block == (1, 128)
    x = torch.randn(5, 256, device=device)
    for own in (copy.deepcopy(layer), layer.half()):
        own.load_state_dict(other.state_dict())
        assert_same_tensors(own.state_dict(), other.state_dict())
        assert distance(own(x), other(x)) < 1e-5


@pytest.mark.parametrize("scale_format", ["fp32", "ue8m0"])
def test_the_scales_values_decide_whether_a_layer_is_prepared(prepares_anywhere, scale_format):
    """Equal scales could be shared whatever they are, but the next weight's could not."""
    codes, recipe = linear_state()["weight"], {"block_size": (64, 64), "scale_format": scale_format}
    for scale, expected in [(0.25, (128, 128)), (0.3, None)]:
        assert Linear.from_quantized(codes, torch.full((4, 4), scale), **recipe)._shifted_block == expected


def unshiftable_state():
    state = snapshot(mxfp8_layer("linear", "cpu")[0])
    return state | {"weight_scale_inv": torch.rand(384, 8) + 1}


def test_a_prepared_layer_takes_weights_that_cannot_be_prepared(device, prepares_anywhere):
    (layer, (x,)), state = mxfp8_layer("linear", device), unshiftable_state()
    layer.load_state_dict(state)
    assert_same_tensors(layer.state_dict(), state)
    assert_same_bits(layer(x), fp8blk.linear(x, *(tensor.to(device) for tensor in state.values()), **MXFP8))


@pytest.mark.parametrize("kind", ["moe", "granite", "ragged_moe"])
def test_update_weights_gives_what_convert_does(device, kind, prepares_anywhere):
    model, trained = fp8blk.convert(make_model(kind).to(device)), make_model(kind)
    for parameter in trained.parameters():
        parameter.data += torch.randn_like(parameter) / 50
    before = addresses(model)
    fp8blk.update_weights(model, iter(trained.state_dict().items()))
    assert addresses(model) == before
    assert_same_tensors(model.state_dict(), fp8blk.convert(trained).state_dict())


@pytest.mark.parametrize("value", [0, 0.3])
def test_placeholder_weights_are_updated_in_place(device, prepares_anywhere, value):
    """Their scales are all the same, so they could be prepared, and the real weights could not."""
    placeholder, trained = (nn.Linear(256, 256, device=device) for _ in range(2))
    nn.init.constant_(placeholder.weight, value)
    trained.weight.data *= torch.linspace(1, 2, 256, device=device)
    layer = fp8blk.convert(placeholder, block_size=(64, 64))
    before = addresses(layer)
    fp8blk.update_weights(layer, trained.state_dict())
    assert addresses(layer) == before


def test_update_weights_does_not_round_scales_to_a_checkpoints_dtype(device):
    layer, original = linear_from(linear_state(torch.bfloat16)).to(device), nn.Linear(256, 256, bias=False)
    fp8blk.update_weights(layer, original.state_dict())
    assert_same_tensors(layer.state_dict(), Linear.from_float(original).state_dict())


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("1.wieght", torch.ones(8, 8), "has no tensor 1.wieght; did you mean 1.weight"),
        ("1.weight_scale_inv", torch.ones(1, 1), "has no tensor 1.weight_scale_inv"),
        ("1.weight", torch.ones(8, 1), r"1.weight has shape \(8, 1\), expected \(8, 8\)"),
        ("1.weight", torch.ones(8, 8).to(torch.float8_e4m3fn), "1.weight has dtype"),
        ("1.weight", torch.full((8, 8), torch.inf), "1.weight holds NaN or Inf"),
    ],
)
def test_update_weights_refuses_bad_tensors(name, tensor, message):
    model = fp8blk.convert(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))
    before = snapshot(model)
    pairs = [("0.weight", torch.ones(8, 8))] * ("NaN" not in message) + [(name, tensor)]
    with pytest.raises(ValueError, match=message):
        fp8blk.update_weights(model, pairs)
    assert_same_tensors(model.state_dict(), before)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [{}, MXFP8, "bf16 scales"])
def test_a_captured_graph_sees_new_weights(recipe):
    if recipe == "bf16 scales":
        layer, recipe = linear_from(linear_state(torch.bfloat16)).cuda(), {}
    else:
        layer = Linear.from_float(nn.Linear(256, 256, bias=False), **recipe).cuda()
    x, graph = torch.randn(4, 256, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    for write in (
        lambda new: fp8blk.update_weights(layer, new.state_dict()),
        lambda new: layer.load_state_dict(Linear.from_float(new, **recipe).state_dict()),
    ):
        new = nn.Linear(256, 256, bias=False, device="cuda")
        write(new)
        graph.replay()
        assert_same_bits(y, Linear.from_float(new, **recipe)(x))
    with pytest.raises(RuntimeError, match="input_scale is new to the layer, which the CUDA graph"):
        layer.load_state_dict({"input_scale": torch.tensor(1.0)}, strict=False)


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("kind", ["llama", "moe"])
def test_dequantize_gives_the_original_modules_back(kind, is_loaded, tmp_path):
    original = make_model(kind)
    model = fp8blk.convert(copy.deepcopy(original))
    if is_loaded:
        model.save_pretrained(tmp_path / "fp8")
        model = fp8blk.from_pretrained(tmp_path / "fp8")
    expected = logits(model)
    assert model.dequantize() is model
    assert not fp8_layers(model)
    assert list(map(type, model.modules())) == list(map(type, original.modules()))
    assert distance(logits(model), expected) < 0.08
    model.save_pretrained(tmp_path)
    assert_same_bits(logits(type(model).from_pretrained(tmp_path)), logits(model))
