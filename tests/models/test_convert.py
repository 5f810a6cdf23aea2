"""`fp8blk.convert`."""

import copy
import logging
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

import fp8blk
from support import small_configs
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
    model = fp8blk.convert(make_model("llama"), skip=["layers.0", "*.self_attn", r"re:.*\.(up|gate)_"])
    assert list(fp8_layers(model)) == ["model.layers.1.mlp.down_proj"]


def test_a_single_layer_a_meta_model_and_a_second_call():
    assert isinstance(fp8blk.convert(nn.Linear(8, 8)), fp8blk.nn.Linear)
    assert len(fp8_layers(fp8blk.convert(make_model("moe").to("meta")))) == 10
    model = fp8blk.convert(make_model("moe"))
    layers = fp8_layers(model)
    assert fp8_layers(fp8blk.convert(model)) == layers


def test_each_old_weight_is_freed_before_the_next_is_quantized(monkeypatch):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
    old, alive, wrap = [weakref.ref(layer.weight) for layer in model], [], fp8blk.nn.Linear.from_quantized

    def counting(*operands, **recipe):
        alive.append(sum(weight() is not None for weight in old))
        return wrap(*operands, **recipe)

    monkeypatch.setattr(fp8blk.nn.Linear, "from_quantized", counting)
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
    assert not fp8_layers(model)


@pytest.mark.parametrize(
    ("name", "activation"),
    [("silu", "silu"), ("gelu", "gelu"), ("gelu_pytorch_tanh", "gelu_tanh"), ("relu", None)],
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
    skip = ["lm_head", "model.layers.0.self_attn.o_proj"]
    ours = fp8blk.convert(make_model(kind), skip=skip)
    theirs = replace_with_fp8_linear(make_model(kind), skip, FineGrainedFP8Config(), pre_quantized=True)
    theirs.load_state_dict(ours.state_dict(), assign=True)
    fp8blk.convert(theirs)
    assert fp8_layers(theirs).keys() == fp8_layers(ours).keys()
    pointers = {name: tensor.data_ptr() for name, tensor in ours.state_dict().items()}
    assert {name: tensor.data_ptr() for name, tensor in theirs.state_dict().items()} == pointers
    assert_same_bits(logits(theirs), logits(ours))
    assert_same_bits(logits(theirs.dequantize()), logits(ours.dequantize()))


def test_a_static_per_tensor_fp8_linear_is_taken_over():
    config = FineGrainedFP8Config("static", weight_block_size=None)
    model = replace_with_fp8_linear(
        nn.Sequential(nn.Linear(256, 8, bias=False)), [], config, pre_quantized=True
    )
    codes = torch.ones(8, 256).to(torch.float8_e4m3fn)
    state = {"weight": codes, "weight_scale_inv": torch.tensor(0.75), "activation_scale": torch.tensor(1.0)}
    model[0].load_state_dict(state, assign=True)
    assert fp8blk.convert(model)(torch.eye(256)[:1] * 465).tolist() == [[336] * 8]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"skip": "down_porj"}, "'down_porj' matches no module .* did you mean 'down_proj'"),
        ({"skip": ["o_proj", "layers.7"]}, "'layers.7' matches no module"),
        ({"skip": "re:("}, "is no regular expression"),
        ({"filter": lambda name, module: "porj" in name}, "filter selects no layer"),
        ({"filter": lambda a, b: isinstance(a, nn.Linear)}, "filter selects no layer"),
        ({"filter": lambda module, name: name != "lm_head"}, r"expected \(name, module\)"),
    ],
)
def test_a_choice_that_selects_nothing_is_an_error(keywords, message):
    model = make_model("llama")
    with pytest.raises(ValueError, match=message):
        fp8blk.convert(model, **keywords)
    assert not fp8_layers(model)


def test_skip_takes_commas():
    names = fp8_layers(fp8blk.convert(make_model("llama"), skip="down_proj,o_proj"))
    assert {name.split(".")[-1] for name in names} == {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"}


def test_a_second_call_with_another_recipe_needs_layers_to_apply_it_to():
    model = fp8blk.convert(make_model("llama"), skip="mlp")
    fp8blk.convert(model, block_size=(1, -1))
    assert {layer.block_size for layer in fp8_layers(model).values()} == {(128, 128), (1, -1)}
    for recipe in ({"block_size": (1, 32)}, {"scale_format": "ue8m0"}):
        with pytest.raises(ValueError, match="is FP8 already"):
            fp8blk.convert(model, **recipe)


def test_a_second_recipe_is_not_spent_on_the_layers_that_the_defaults_leave():
    model = fp8blk.convert(small_configs.build("qwen3_5_moe", "whole"))
    with pytest.raises(ValueError, match="is FP8 already"):
        fp8blk.convert(model, block_size=(1, 32))


def test_the_report_gives_the_share_and_the_reasons(caplog):
    with caplog.at_level(logging.INFO):
        fp8blk.convert(make_model("llama"), skip="down_proj")
    assert "61% of the weights' 1.3 MB is in FP8: 12 layers in blocks of 128x128" in caplog.text
    assert "0.4 MB  model.layers.*.mlp.down_proj: it matches skip" in caplog.text
    assert "lm_head: it is an output head" in caplog.text


@torch.no_grad()
def test_hooks_are_kept_and_can_be_removed():
    model, x = nn.Sequential(nn.Linear(128, 128)), torch.randn(4, 128)
    plain = model(x)
    handles = [
        model[0].register_forward_pre_hook(
            lambda _, args, kwargs: ((args[0] * 4,), kwargs), with_kwargs=True
        ),
        model[0].register_forward_hook(lambda _, args, y: y - 1),
    ]
    hooked = model(x)
    assert list(fp8_layers(fp8blk.convert(model))) == ["0"]
    assert distance(model(x), hooked) < 0.05
    for handle in handles:
        handle.remove()
    assert distance(model(x), plain) < 0.05


def replace_forward(layer):
    layer.forward = lambda x: F.linear(x, layer.weight) * 2


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "change",
    [
        nn.utils.weight_norm,
        parametrizations.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        lambda layer: layer.register_forward_hook(lambda module, _, y: y / module.weight.norm()),
        replace_forward,
    ],
)
def test_a_layer_that_is_more_than_its_weight_stays(change):
    model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128))
    change(model[0])
    assert list(fp8_layers(fp8blk.convert(model))) == ["1"]


def project(layer, x):
    return x @ layer.weight.T


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("called", "read", "typed", "aliased", "passed", "placed", "rare", "written"):
            setattr(self, name, nn.Linear(128, 128, bias=False))
        self.listed = nn.ModuleList([nn.Linear(128, 128)])
        self.blocks = nn.ModuleList([nn.ModuleDict({"inner": nn.Linear(128, 128)})])

    def forward(self, x):
        aliased = self.aliased
        self.written.weight.data.clamp_(-1, 1)
        parts = [self.called(x), F.linear(x, self.read.weight), self.typed(x.to(self.typed.weight.dtype))]
        parts += [x @ aliased.weight, project(self.passed, x), self.placed(x.to(self.placed.weight.device))]
        parts += [x @ layer.weight for layer in self.listed] + [x @ self.blocks[0].inner.weight]
        if self.training:
            parts.append(x @ self.rare.weight)
        return sum(parts) + self.written(x)


@pytest.mark.parametrize("takes_all", [False, True])
@torch.no_grad()
def test_a_parent_that_reads_a_weight_never_gets_codes(takes_all):
    model, x = Reader(), torch.randn(4, 128)
    expected = model(x)
    fp8blk.convert(model, filter=(lambda *_: True) if takes_all else None)
    left = {name for name, module in model.named_modules() if type(module) is nn.Linear}
    readers = {"read", "typed", "aliased", "passed", "listed.0", "blocks.0.inner"}
    assert left == {"written"} | (set() if takes_all else readers)
    assert distance(copy.deepcopy(model)(x), expected) < 0.05
    assert model.state_dict()["rare.weight"].dtype == torch.float8_e4m3fn


def test_a_weight_that_is_read_by_its_name_or_as_a_parameter_stays():
    class Indirect(nn.ModuleDict):
        def forward(self, x):
            return self.called(x) @ self.get_parameter("named.weight") @ next(self.listed.parameters())

    model = Indirect({name: nn.Linear(8, 8) for name in ("called", "named", "listed")})
    assert list(fp8_layers(fp8blk.convert(model))) == ["called"]


class Spelled(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class Capped(nn.Linear):
    def forward(self, x):
        return super().forward(x).clamp(max=1000)


def test_a_subclass_is_converted_only_if_it_computes_the_same():
    state = torch.get_rng_state()
    model = fp8blk.convert(nn.Sequential(Spelled(8, 8, device="meta"), Capped(8, 8, device="meta")))
    assert list(fp8_layers(model)) == ["0"]
    assert torch.equal(torch.get_rng_state(), state)


class OwnExperts(nn.Module):
    """Its flags and `act_fn` are false leads."""

    is_transposed, is_concatenated = False, True

    def __init__(self, gate, transposed=False):
        super().__init__()
        self.gate, self.act_fn, self.flip = gate, nn.SiLU(), transposed
        for name, shape in (("gate_up_proj", (3, 256, 128)), ("down_proj", (3, 128, 128))):
            setattr(self, name, nn.Parameter(torch.randn(shape).mT if transposed else torch.randn(shape)))
            setattr(self, f"{name}_bias", nn.Parameter(torch.randn(shape[:2])))

    def forward(self, x, ids, weights):
        w13, w2 = (w.mT if self.flip else w for w in (self.gate_up_proj, self.down_proj))
        h = self.gate(torch.einsum("th,tknh->tkn", x, w13[ids]) + self.gate_up_proj_bias[ids])
        y = torch.einsum("tki,tkhi->tkh", h, w2[ids]) + self.down_proj_bias[ids]
        return (y * weights[..., None]).sum(1)


def shifted_swiglu(h):
    gate, up = h[..., ::2].clamp(max=3.5), h[..., 1::2].clamp(-3.5, 3.5)
    return gate * torch.sigmoid(1.25 * gate) * (up + 0.5)


@pytest.mark.parametrize(
    ("gate", "transposed", "found"),
    [
        (lambda h: F.gelu(h.chunk(2, -1)[0]) * h.chunk(2, -1)[1], False, ("gelu", None, 1, 0)),
        (shifted_swiglu, True, ("silu", 3.5, 1.25, 0.5)),
        (lambda h: F.silu(h.chunk(2, -1)[1]) * h.chunk(2, -1)[0], False, None),
        (lambda h: F.silu(h.chunk(2, -1)[0]).clamp(max=50) * h.chunk(2, -1)[1], False, None),
    ],
)
@torch.no_grad()
def test_experts_are_established_from_their_own_forward_pass(gate, transposed, found):
    model = nn.ModuleList([OwnExperts(gate, transposed)])
    inputs = torch.randn(9, 128) / 4, torch.rand(9, 3).topk(2).indices, torch.rand(9, 2)
    expected, layer = model[0](*inputs), fp8blk.convert(model)[0]
    if found is None:
        assert type(layer) is OwnExperts
    else:
        assert (layer.activation, layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta) == found
        assert distance(layer(*inputs), expected) < 0.09


def test_a_model_converted_under_inference_mode_can_be_moved(device):
    with torch.inference_mode():
        model = fp8blk.convert(nn.Sequential(nn.Linear(128, 128, device=device)))
    x = torch.randn(4, 128)
    assert distance(model.to("cpu")(x), model.to(device)(x.to(device))) < 1e-2


def test_a_model_whose_loader_knows_no_fp8_keeps_its_dtype_and_refuses_to_save():
    class Pipeline(nn.Sequential):
        dtype = property(lambda self: next(self.parameters()).dtype)

        def save_pretrained(self, folder):
            raise AssertionError

    model = fp8blk.convert(Pipeline(nn.Linear(8, 8), nn.Linear(8, 8)))
    assert (model.dtype, list(fp8_layers(model))) == (torch.float32, ["1"])
    with pytest.raises(ValueError, match="would read FP8 codes as values"):
        model.save_pretrained("nowhere")


@pytest.mark.parametrize(
    ("model_type", "first_weight", "activation"),
    [
        ("gpt_oss", (True, "interleaved"), ("silu", 7, 1.702, 1)),
        ("deepseek_v4", (False, "stacked"), ("silu", 10, 1, 0)),
        ("llama4_text", (True, "stacked"), ("silu", None, 1, 0)),
        ("nemotron_h", (False, None), ("relu2", None, 1, 0)),
    ],
)
def test_the_experts_of_newer_models_reach_moe(model_type, first_weight, activation):
    model = fp8blk.convert(small_configs.build(model_type, "whole"))
    layer = next(module for module in model.modules() if isinstance(module, fp8blk.nn.Experts))
    assert next(iter(layer.form.weights.values())) == first_weight
    assert (layer.activation, layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta) == activation


@pytest.mark.parametrize("model_type", ["llama4_text", "deepseek_v4", "ergo"])
@torch.no_grad()
def test_the_rarer_layers_are_one_graph(device, model_type, fresh_compiler):
    if model_type not in small_configs.CLASSES:
        pytest.skip(f"this version of transformers has no {model_type}")
    model = fp8blk.convert(small_configs.build(model_type, "whole").to(device), block_size=(128, 128))
    calls = {}
    for layer in fp8_layers(model).values():
        layer.register_forward_hook(lambda own, args, y: calls.update({type(own): (own, args, y.clone())}))
    logits(model)
    for layer, args, expected in calls.values():
        assert_same_bits(torch.compile(layer.forward, backend="aot_eager", fullgraph=True)(*args), expected)
