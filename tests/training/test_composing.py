"""`training.convert`, and training together with the rest of PyTorch."""

import copy
import os
import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM

import fp8blk
from fp8blk import training
from support import sharded_training
from support.gradients import ONE_PRODUCT, error, moe_case, normal, result_and_gradients
from support.oracle import assert_same_bits
from support.processes import run_ranks
from support.tiny_models import TOKENS, fp8_layers, logits, make_model


def gradients_of(model):
    tokens = TOKENS.to(model.device)
    model.zero_grad()
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


OTHER_KINDS = {
    "gpt_oss": {"intermediate_size": 72},  # transposed, interleaved and ragged experts, with biases
    "llama4_text": {"intermediate_size": 128, "intermediate_size_mlp": 128},  # called with every token
    "gpt2": {},  # Conv1D
    "falcon": {},  # a subclass of nn.Linear
}


def one_layer(kind):
    """Every expert takes every token, so that rounding cannot change the routing."""
    if kind not in OTHER_KINDS:
        return make_model(kind, num_hidden_layers=1, **{"num_experts": 2} if "moe" in kind else {})
    sizes = {"vocab_size": 96, "hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    if OTHER_KINDS[kind]:
        sizes |= {"num_key_value_heads": 1, "head_dim": 64, "num_local_experts": 2, "num_experts_per_tok": 2}
    config = AutoConfig.for_model(kind, **sizes | OTHER_KINDS[kind])
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@pytest.mark.filterwarnings("error:fp8blk")
@pytest.mark.parametrize("kind", ["ragged", "moe", "ragged_moe", *OTHER_KINDS])
def test_convert_keeps_the_parameters_and_their_gradients(device, kind):
    model = one_layer(kind).to(device)
    parameters, expected = dict(model.named_parameters()), gradients_of(model)
    classes = {name: type(module) for name, module in model.named_modules()}
    served = fp8_layers(fp8blk.convert(copy.deepcopy(model), block_size=(128, 128)))
    assert training.convert(model) is model
    assert all(parameter is parameters[name] for name, parameter in model.named_parameters())
    assert all(isinstance(model.get_submodule(name), own) for name, own in classes.items())
    changed = {name for name, module in model.named_modules() if type(module) is not classes[name]}
    assert changed >= served.keys() and served and "lm_head" not in changed
    got = gradients_of(pickle.loads(pickle.dumps(model)))
    matrices = [name for name in got if name.rpartition(".")[0] in changed and "bias" not in name]
    errors = {name: error(got[name], expected[name]) for name in matrices}
    assert min(errors.values()) > 0.02 and max(errors.values()) < 0.16, errors


@pytest.mark.parametrize("kind", ["llama", "moe", "ragged_moe", *OTHER_KINDS])
def test_training_and_serving_give_the_same_logits(device, kind):
    model = training.convert(one_layer(kind).to(device))
    trained = {name for name, module in model.named_modules() if hasattr(module, "scale_format")}
    served = fp8blk.convert(
        copy.deepcopy(model), block_size=(128, 128), filter=lambda name, _: name in trained
    )
    with fp8blk.config(batch_invariant=True):
        assert_same_bits(model(TOKENS.to(device), use_cache=False).logits.detach().cpu(), logits(served))


def test_a_model_converted_on_the_meta_device_is_initialized_as_usual():
    with torch.device("meta"):
        model = training.convert(one_layer("moe"), skip="k_proj")
    attention, experts = model.model.layers[0].self_attn, model.model.layers[0].mlp.experts
    assert type(attention.q_proj) is training.Linear and type(attention.k_proj) is nn.Linear
    assert isinstance(experts, training.Experts)
    model.to_empty(device="cpu")
    experts.down_proj.data.zero_()
    model.init_weights()
    assert experts.down_proj.std().item() == pytest.approx(model.config.initializer_range, rel=0.05)


def test_a_layer_under_accelerates_hooks_is_converted():
    hooks = pytest.importorskip("accelerate.hooks")
    layer, x = hooks.add_hook_to_module(nn.Linear(128, 128), hooks.ModelHook()), torch.randn(4, 128)
    assert_same_bits(
        training.convert(layer)(x).detach(), training.linear(x, layer.weight, layer.bias).detach()
    )


def test_a_grouped_linear_layer(device):
    class Grouped(nn.Linear):
        def __init__(self):
            super().__init__(128, 3 * 128, device=device)
            self.n_groups = 3

        def forward(self, x):
            w, bias = self.weight.unflatten(0, (self.n_groups, -1)), self.bias.view(self.n_groups, -1)
            return torch.einsum("...gk,gnk->...gn", x, w) + bias

    layer, x = Grouped(), torch.randn(2, 40, 3, 128, device=device)
    expected = layer(x)
    assert 0.02 < error(training.convert(layer)(x), expected) < ONE_PRODUCT


def test_a_layer_that_cannot_be_converted_is_named():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.ModuleDict({"plain": nn.Linear(128, 128), "doubled": Doubled(128, 128)})
    with pytest.warns(UserWarning, match="1 of the layers will not train in FP8, such as 'doubled'"):
        training.convert(model)
    assert type(model["plain"]) is training.Linear and type(model["doubled"]) is Doubled


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(device, reentrant):
    model = training.convert(make_model("moe", num_hidden_layers=1).to(device)).train()
    expected = gradients_of(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for name, got in gradients_of(model).items():
        assert_same_bits(got, expected[name])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_and_accumulation(device, dtype):
    layer, batches = (
        training.convert(nn.Linear(136, 72, device=device)),
        torch.randn(2, 50, 136, device=device),
    )
    expected = 0
    for x in batches:
        with torch.autocast(device, dtype):
            out = layer(x)
        assert_same_bits(out.detach(), layer(x.to(dtype)).detach())
        out.backward(grad := torch.randn_like(out))
        expected += training.weight_gradient(grad, x.to(dtype), out_dtype=torch.float32)
    assert_same_bits(layer.weight.grad, expected)


def test_a_loss_scaler_skips_a_step_that_overflows(device):
    model = training.convert(nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128)).to(device))
    before, optimizer = model[0].weight.clone(), torch.optim.SGD([model[0].weight], lr=1)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**17, backoff_factor=2.0**-10)
    for is_skipped in (True, False):
        with torch.autocast(device, torch.float16):
            loss = model(torch.randn(4, 128, device=device)).float().sum()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(model[0].weight, before) == is_skipped


def two_layers(device):
    def model(x, w13, w2, topk_weights, weight, topk_ids):
        return training.linear(training.moe(x, w13, w2, topk_ids, topk_weights), weight)

    inputs, keywords, grad = moe_case(device)
    inputs["weight"] = normal(128, 128, device=device)
    return partial(model, **keywords), inputs, grad


@pytest.mark.usefixtures("fresh_compiler")
def test_checkpointing_and_autocast_inside_a_compiled_graph(device):
    model, inputs, grad = two_layers(device)

    def checkpointed(**inputs):
        with torch.autocast(device, torch.bfloat16):
            return checkpoint(model, **inputs, use_reentrant=False)

    compiled = torch.compile(checkpointed, fullgraph=True, backend="aot_eager")
    expected = result_and_gradients(model, inputs, grad)
    for name, got in result_and_gradients(compiled, inputs | {"x": inputs["x"].float()}, grad).items():
        assert torch.equal(got, expected[name]), name


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["native", "triton"])
def test_a_captured_step_follows_new_values_and_routing(backend):
    model, inputs, grad = two_layers("cuda")
    graph = torch.cuda.CUDAGraph()
    with fp8blk.config(backend):
        with torch.cuda.graph(graph):
            got = result_and_gradients(model, inputs, grad)
        for tensor in (*inputs.values(), grad):
            tensor.copy_(tensor.flip(0))
        model.keywords["topk_ids"].random_(1, 5)
        graph.replay()
        for name, expected in result_and_gradients(model, inputs, grad).items():
            assert_same_bits(got[name], expected)


def assert_gives_the_references_gradients(backend, device):
    case = two_layers(device)
    with fp8blk.config("reference"):
        expected = result_and_gradients(*case)
    with fp8blk.config(backend):
        errors = {name: error(got, expected[name]) for name, got in result_and_gradients(*case).items()}
    # A sum that differs in its last bits moves some values to the next code.
    assert max(errors.values()) < 0.02, errors


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["native", "triton"])
def test_backends_agree(backend):
    assert_gives_the_references_gradients(backend, "cuda")


@pytest.mark.slow
def test_triton_agrees_in_its_interpreter():
    pytest.importorskip("triton")
    environment = {
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    subprocess.run([sys.executable, __file__], env=os.environ | environment, check=True)


@pytest.mark.slow
def test_two_ranks_match_one_under_fsdp2_and_ddp(tmp_path):
    assert run_ranks(2, sharded_training.__file__, tmp_path) == [0, 0]


if __name__ == "__main__":
    assert_gives_the_references_gradients("triton", "cpu")
