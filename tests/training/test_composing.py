"""`training.convert`, and training together with the rest of PyTorch."""

import copy
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import fp8blk
from fp8blk import training
from support import sharded_training
from support.gradients import error, moe_case, normal, result_and_gradients
from support.oracle import assert_same_bits
from support.processes import run_ranks
from support.tiny_models import TOKENS, logits, make_model


def gradients_of(model):
    tokens = TOKENS.to(model.device)
    model.zero_grad()
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def gpt_oss():
    """Its experts are transposed and interleaved, and have biases and a clamp."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = AutoConfig.for_model(
        "gpt_oss", vocab_size=96, num_hidden_layers=1, num_local_experts=2, num_experts_per_tok=2, **sizes
    )
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


@pytest.mark.filterwarnings("error:fp8blk")
@pytest.mark.parametrize("kind", ["ragged", "moe", "gpt_oss"])
def test_convert_keeps_the_parameters_and_their_gradients(device, kind):
    # Every expert takes every token, so that rounding cannot change the routing.
    changes = {"num_hidden_layers": 1} | ({"num_experts": 2} if kind == "moe" else {})
    model = (gpt_oss() if kind == "gpt_oss" else make_model(kind, **changes)).to(device)
    parameters, expected = dict(model.named_parameters()), gradients_of(model)
    assert training.convert(model, skip="k_proj") is model
    assert all(parameter is parameters[name] for name, parameter in model.named_parameters())
    layer = model.model.layers[0]
    assert type(layer.self_attn.q_proj) is training.Linear
    assert type(layer.self_attn.k_proj) is type(model.lm_head) is nn.Linear
    assert kind == "ragged" or type(layer.mlp.experts) is training.Experts
    got = gradients_of(model)
    errors = {name: error(got[name], expected[name]) for name in expected if "proj" in name}
    assert 0.02 < max(errors.values()) < 0.16, errors


@pytest.mark.parametrize("kind", ["llama", "moe"])
def test_training_and_serving_give_the_same_logits(device, kind):
    model = training.convert(make_model(kind).to(device))
    with fp8blk.config(batch_invariant=True):
        trained = model(TOKENS.to(device), use_cache=False).logits.detach().cpu()
        assert_same_bits(trained, logits(fp8blk.convert(copy.deepcopy(model))))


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
