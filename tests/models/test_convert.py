"""`fp8blk.convert`."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

import fp8blk
from support.oracle import assert_same_bits
from support.tiny_models import KINDS, TOKENS, assert_same_tensors, distance, fp8_layers, logits, make_model


class OpRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.name())
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("kind", KINDS)
def test_a_converted_model_is_close_to_bf16(device, kind):
    model = make_model(kind)
    expected = logits(model)
    assert fp8blk.convert(model.to(device)) is model
    assert 0.005 < distance(logits(model), expected) < 0.15
    assert [name for name, module in model.named_modules() if type(module) is nn.Linear] == ["lm_head"]


def test_qwen3_moe_goes_through_moe_and_keeps_its_router(device):
    model = fp8blk.convert(make_model("moe").to(device))
    with OpRecorder() as recorder:
        logits(model)
    assert (recorder.names.count("fp8blk::moe"), recorder.names.count("fp8blk::linear")) == (2, 8)
    assert model.model.layers[0].mlp.gate.weight.dtype == torch.bfloat16
    tokens = TOKENS.to(device)
    assert model.generate(tokens, min_new_tokens=3, max_new_tokens=3, do_sample=False).shape == (2, 12)


def plain_model():
    names = ("up", "gate", "router", "shared_expert_gate", "lm_head", "tied")
    model = nn.ModuleDict({name: nn.Linear(64, 64) for name in names})
    model.update(
        {"embed": nn.Embedding(64, 64), "again": model.up, "encoder": nn.TransformerEncoderLayer(64, 2, 64)}
    )
    model.tied.weight = model.embed.weight
    return model


def test_what_is_left_by_default():
    model = fp8blk.convert(plain_model())
    assert list(fp8_layers(model)) == ["up"]
    assert model.again is model.up


def test_a_filter_replaces_the_default_and_skip_adds_to_it():
    assert list(fp8_layers(fp8blk.convert(plain_model(), filter=lambda name, _: "head" in name))) == [
        "lm_head"
    ]
    model = fp8blk.convert(make_model("llama"), skip=["layers.0", "*.self_attn", r"re:.*\.up_", "down"])
    assert list(fp8_layers(model)) == ["model.layers.1.mlp.gate_proj", "model.layers.1.mlp.down_proj"]


def test_a_single_layer_a_meta_model_and_a_second_call():
    assert isinstance(fp8blk.convert(nn.Linear(8, 8)), fp8blk.nn.Linear)
    assert len(fp8_layers(fp8blk.convert(make_model("moe").to("meta")))) == 10
    model = fp8blk.convert(make_model("moe"))
    layers = fp8_layers(model)
    assert fp8_layers(fp8blk.convert(model)) == layers


def test_each_old_weight_is_freed_before_the_next_is_quantized(monkeypatch):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
    old, alive, from_float = [weakref.ref(layer.weight) for layer in model], [], fp8blk.nn.Linear.from_float

    def counting(layer, **recipe):
        alive.append(sum(weight() is not None for weight in old))
        return from_float(layer, **recipe)

    monkeypatch.setattr(fp8blk.nn.Linear, "from_float", counting)
    fp8blk.convert(model)
    assert alive == [4, 3, 2, 1]


def test_a_converted_model_survives_casts_and_deepcopy():
    model = fp8blk.convert(make_model("moe"))
    twin = copy.deepcopy(model).half()
    for name, layer in fp8_layers(model).items():
        assert_same_tensors(twin.get_submodule(name).state_dict(), layer.state_dict())
    assert distance(logits(twin), logits(model)) < 0.1


def test_nan_names_the_weight():
    model = make_model("llama")
    model.model.layers[1].mlp.up_proj.weight.data[3, 5] = torch.nan
    with pytest.raises(ValueError, match=r"model\.layers\.1\.mlp\.up_proj\.weight holds NaN"):
        fp8blk.convert(model)


@pytest.mark.parametrize(
    ("name", "activation"), [("silu", "silu"), ("gelu", "gelu"), ("gelu_pytorch_tanh", None), ("relu", None)]
)
@torch.no_grad()
def test_experts_keep_their_activation(name, activation):
    model = make_model("moe", hidden_act=name)
    inputs = (torch.randn(5, 256).bfloat16(), torch.rand(5, 4).topk(2).indices, torch.rand(5, 2).bfloat16())
    expected = model.model.layers[0].mlp.experts(*inputs)
    old_weight = weakref.ref(model.model.layers[0].mlp.experts.down_proj)
    experts = fp8blk.convert(model).model.layers[0].mlp.experts
    assert experts.activation == activation if activation else callable(experts.activation)
    assert distance(experts(*inputs), expected) < 0.09
    assert old_weight() is None


@pytest.mark.parametrize("kind", ["llama", "moe"])
def test_transformers_fp8_layers_are_taken_over_without_requantizing(kind):
    skip = ["lm_head", "model.layers.0.self_attn.q_proj"]
    ours = fp8blk.convert(make_model(kind), skip=skip)
    theirs = replace_with_fp8_linear(make_model(kind), skip, FineGrainedFP8Config(), pre_quantized=True)
    theirs.load_state_dict(ours.state_dict(), assign=True)
    fp8blk.convert(theirs)
    assert fp8_layers(theirs).keys() == fp8_layers(ours).keys()
    pointers = {name: tensor.data_ptr() for name, tensor in ours.state_dict().items()}
    assert {name: tensor.data_ptr() for name, tensor in theirs.state_dict().items()} == pointers
    assert_same_bits(logits(theirs), logits(ours))


def test_a_static_per_tensor_fp8_linear_is_taken_over():
    config = FineGrainedFP8Config("static", weight_block_size=None)
    model = replace_with_fp8_linear(
        nn.Sequential(nn.Linear(256, 8, bias=False)), [], config, pre_quantized=True
    )
    codes = torch.ones(8, 256).to(torch.float8_e4m3fn)
    state = {"weight": codes, "weight_scale_inv": torch.tensor(0.75), "activation_scale": torch.tensor(1.0)}
    model[0].load_state_dict(state, assign=True)
    assert fp8blk.convert(model)(torch.eye(256)[:1] * 465).tolist() == [[336] * 8]
