"""The plugin in the released vLLM, on its CPU platform. `make test-hosts` installs it and runs this."""

import dataclasses
import sys

from support.vllm_worker import engine  # isort: skip

import pytest
import torch
import torch.nn.functional as F
from vllm import envs
from vllm.forward_context import set_forward_context
from vllm.model_executor.kernels.linear import init_mxfp8_linear_kernel
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoEKernelOracle
from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.linear import (
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.quantization import get_quantization_config, mxfp4
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.modelopt import ModelOptMxFp8Config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config, Mxfp4Config
from vllm.model_executor.layers.quantization.utils import w8a8_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    get_and_maybe_dequant_weights,
    kFp8Dynamic128Sym,
    kFp8Static128BlockSym,
    kMxfp4Static,
    kMxfp8Dynamic,
)
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload import inplace
from vllm.model_inspection import collect_layer_backends
from vllm.models.deepseek_v4.common.grouped_wo_a import DeepseekV4GroupedWoA
from vllm.models.deepseek_v41 import DeepseekV4FP8Config
from vllm.platforms import current_platform

import fp8blk
from fp8blk.hosts._prepared import all_prepared
from support import oracle, tiny_models
from support.checkpoint_weights import (
    MX,
    assert_linear,
    compressed_tensors_config,
    experts_result,
    held_bytes,
    stored,
    swiglu,
    tokens,
    values,
)
from support.mxfp4_weights import random_mxfp4
from support.processes import run_ranks, start

HIDDEN, INNER, EXPERTS = 256, 384, 4


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A Qwen3 with one dense layer and one of experts."""
    folder = tmp_path_factory.mktemp("qwen3")
    sizes = {"mlp_only_layers": [0], "moe_intermediate_size": INNER, "intermediate_size": 512}
    fp8blk.convert(tiny_models.make_model("moe", **sizes)).save_pretrained(folder)
    return folder


@pytest.fixture
def config(folder):
    with engine(folder) as config:
        yield config


def block_config(block_size=(128, 128), scale_dtype=torch.float32):
    recipe = Fp8Config(weight_block_size=list(block_size))
    recipe.is_scale_e8m0 = scale_dtype == torch.float8_e8m0fnu  # as DeepSeek V4's config has it
    return recipe


def deepseek_v41_config():
    recipe = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
    return DeepseekV4FP8Config.from_config(recipe | {"scale_fmt": "ue8m0", "expert_dtype": "fp4"})


def mxfp8_config():
    return ModelOptMxFp8Config.from_config({"quant_method": "modelopt", "quant_algo": "MXFP8"})


def load(layer, weights, shard_ids=None):
    scales = layer.weight_scale_inv if hasattr(layer, "weight_scale_inv") else layer.weight_scale
    for index, weight in enumerate(weights):
        for parameter, tensor in zip((layer.weight, scales), weight, strict=True):
            parameter.weight_loader(parameter, tensor, *([shard_ids[index]] if shard_ids else []))
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def kernel_of(layer):
    return getattr(layer.quant_method, "fp8_linear", None) or layer.quant_method.kernel


def experts_of(runner):
    return runner.routed_experts.quant_method.moe_kernel.fused_experts


def assert_same_layers(config, folder, tolerance):
    """The model that vLLM loads against the one that fp8blk does, but for attention, which needs a GPU."""
    theirs, ours = get_model(vllm_config=config).model.layers, fp8blk.from_pretrained(folder).model.layers
    assert type(kernel_of(theirs[0].self_attn.qkv_proj)).__name__ == "Fp8blkBlockScaledLinearKernel"
    assert type(experts_of(theirs[1].mlp.experts)).__name__ == "Fp8blkExperts"
    assert "Fp8blkBlockScaledLinearKernel" in [row.backend for row in collect_layer_backends(theirs)]
    torch.manual_seed(0)
    x = tokens(9, HIDDEN)
    for index in (0, 1):
        with set_forward_context(None, config, num_tokens=len(x)):
            y = theirs[index].mlp(x.clone())
        assert tiny_models.distance(y, ours[index].mlp(x[None])[0]) < tolerance
    return theirs


def test_a_checkpoint_through_the_model_loader(config, folder):
    assert_same_layers(config, folder, tolerance=0.01)


@pytest.mark.parametrize("how", ["tensor", "expert"])
def test_two_ranks(folder, tmp_path, how):
    assert run_ranks(2, __file__, folder, tmp_path / "store", how) == [0, 0]


def one_of_two_ranks(folder, store, how, rank):
    by_expert = how == "expert"
    with engine(folder, store, int(rank), tensor_parallel_size=2, enable_expert_parallel=by_expert) as config:
        # Halves of 384 cut blocks, so vLLM repeats the scales and activations get narrower groups.
        layers = assert_same_layers(config, folder, tolerance=0.01 if by_expert else 0.05)
        weights, x = [stored(384, 256), stored(384, 256), stored(256, 384)], tokens(5, 384)
        for recipe in (
            block_config(),
            get_quantization_config("compressed-tensors").from_config(compressed_tensors_config()),
        ):
            settings = {"bias": False, "quant_config": recipe, "prefix": "proj"}
            gate_up = load(MergedColumnParallelLinear(256, [384, 384], **settings), weights[:2], (0, 1))
            down = load(RowParallelLinear(384, 256, reduce_results=False, **settings), weights[2:])
            own = slice(192 * int(rank), 192 * int(rank) + 192)
            a = values(*fp8blk.quantize(x[:, :256]), (1, 128))
            w = torch.cat([values(*weight, (128, 128))[own] for weight in weights[:2]])
            oracle.assert_product(gate_up(x[:, :256])[0], a, w)
            a = values(*fp8blk.quantize(x[:, own], 64), (1, 64))
            oracle.assert_product(down(x[:, own])[0], a, values(*weights[2], (128, 128))[:, own])
        w2 = layers[1].mlp.experts.routed_experts.w2_weight
        assert w2.shape == ((EXPERTS // 2, HIDDEN, INNER) if by_expert else (EXPERTS, HIDDEN, INNER // 2))
        assert experts_of(layers[1].mlp.experts).block_shape == ([128, 128] if by_expert else [64, 64])


@pytest.mark.parametrize(
    ("n", "k", "block_size", "scale_dtype"),
    [
        (576, 256, (128, 128), torch.float32),
        (2112, 384, (128, 128), torch.bfloat16),
        (192, 192, (128, 128), torch.float32),
        (576, 256, (128, 128), torch.float8_e8m0fnu),
        (96, 160, (32, 32), torch.float8_e8m0fnu),
    ],
)
def test_block_linear_keeps_the_loaded_weight(config, n, k, block_size, scale_dtype):
    weight, x = stored(n, k, block_size, scale_dtype), tokens(2, 5, k)
    layer = ReplicatedLinear(k, n, quant_config=block_config(block_size, scale_dtype))
    address = layer.weight.data_ptr()
    load(layer, [weight]).bias.normal_()
    assert_linear(layer(x)[0], x, [weight], block_size, scale_dtype.itemsize == 1, layer.bias, group_size=128)
    assert layer.weight.data_ptr() == address
    assert held_bytes(layer, layer.quant_method, kernel_of(layer)) < 1.05 * n * k
    assert layer(x[0, :0])[0].shape == (0, n)


def test_a_compressed_tensors_layer(config):
    recipe = get_quantization_config("compressed-tensors").from_config(compressed_tensors_config())
    weight, x = stored(576, 256), tokens(5, 256)
    layer = load(ReplicatedLinear(256, 576, bias=False, quant_config=recipe, prefix="proj"), [weight])
    assert_linear(layer(x)[0], x, [weight], (128, 128), power_of_two=False)


def scaled_config(strategy):
    """compressed-tensors' recipes without blocks: static scales for tensors, or dynamic ones for tokens."""
    recipe, is_static = compressed_tensors_config(), strategy == "tensor"
    group = recipe["config_groups"]["0"]
    group["weights"] |= {"strategy": strategy, "block_structure": None}
    group["input_activations"] |= {
        "strategy": "tensor" if is_static else "token",
        "group_size": None,
        "dynamic": not is_static,
    }
    return get_quantization_config("compressed-tensors").from_config(recipe)


@pytest.mark.parametrize("strategy", ["tensor", "channel"])
def test_per_tensor_and_per_channel_linear(folder, monkeypatch, strategy):
    # vLLM would quantize the weight again to the same scale, with a CUDA kernel.
    monkeypatch.setattr(
        w8a8_utils, "requantize_with_max_scale", lambda weight, weight_scale, **_: (weight_scale, weight)
    )
    block_size = (-1 if strategy == "tensor" else 1, -1)
    with engine(folder, compilation_config={"custom_ops": ["none", "-quant_fp8"]}):
        weight, x = stored(72, 200, block_size), tokens(5, 200)
        layer = ReplicatedLinear(200, 72, bias=False, quant_config=scaled_config(strategy), prefix="proj")
        if strategy == "tensor":
            layer.input_scale.fill_(2**-6)
        y = load(layer, [(weight[0], weight[1].view(layer.weight_scale.shape))])(x)[0]
        if strategy == "tensor":
            a = (x * 2**6).to(torch.float8_e4m3fn).double() / 2**6
            oracle.assert_product(y, a, values(*weight, block_size))
        else:  # vLLM's quantizer rounds a few codes otherwise
            a = values(*fp8blk.quantize(x, -1), (1, -1))
            assert oracle.relative_error(y, a @ values(*weight, block_size).T) < 0.01
        assert [row.backend for row in collect_layer_backends(layer)] == ["Fp8blkScaledLinearKernel"]


def test_fused_parts_that_end_inside_a_block(config):
    layer, x = QKVParallelLinear(256, 64, 9, 3, bias=False, quant_config=block_config()), tokens(5, 256)
    weights = [stored(n, 256) for n in (576, 192, 192)]
    assert_linear(load(layer, weights, "qkv")(x)[0], x, weights, (128, 128), power_of_two=False)


@pytest.mark.parametrize("is_processed_again", [False, True])
def test_a_prepared_weight_is_reloaded_at_the_same_addresses(config, is_processed_again):
    layer, x = ReplicatedLinear(256, 192, bias=False, quant_config=mxfp8_config()), tokens(5, 256)
    load(layer, [stored(192, 256, MX, torch.uint8)])
    addresses = layer.weight.data_ptr(), layer.fp8blk_prepared.scales()[0].data_ptr()
    weight = stored(192, 256, MX, torch.uint8)
    for parameter, tensor in zip((layer.weight, layer.weight_scale), weight, strict=True):
        parameter.weight_loader(parameter, tensor)
    if is_processed_again:
        layer.quant_method.process_weights_after_loading(layer)
    assert_linear(layer(x)[0], x, [weight], MX, power_of_two=True, group_size=128)
    assert addresses == (layer.weight.data_ptr(), layer.fp8blk_prepared.scales()[0].data_ptr())
    assert oracle.relative_error(values(layer.weight, layer.weight_scale, MX), values(*weight, MX)) < 1e-4


@pytest.mark.parametrize("how", ["direct", "layerwise", "kernel format", "load_state_dict"])
def test_a_prepared_model_gives_and_takes_the_checkpoints_bytes(tmp_path, monkeypatch, how):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise" if how == "layerwise" else "auto")
    for seed in (0, 1):
        source = tiny_models.make_model("moe", mlp_only_layers=[0])
        for parameter in source.parameters():
            parameter.data *= torch.logspace(seed, 1 - seed, parameter.shape[-1])
        fp8blk.convert(source, block_size=(32, 32), scale_format="ue8m0").save_pretrained(
            tmp_path / str(seed)
        )

    def results(config, model):
        torch.manual_seed(0)
        x = tokens(9, HIDDEN)
        with set_forward_context(None, config, num_tokens=len(x)):
            return torch.cat([layer.mlp(x.clone()) for layer in model.model.layers])

    with engine(tmp_path / "1") as config:
        expected = results(config, get_model(vllm_config=config))
    with monkeypatch.context() as patch, engine(tmp_path / "1") as config:
        patch.setenv("FP8BLK_PREPARE", "0")
        plain = get_model(vllm_config=config)
    with engine(tmp_path / "0") as config:
        model = get_model(vllm_config=config)
        prepared = all_prepared(model)
        addresses = [scales.data_ptr() for each in prepared for scales in each.scales()]
        if how == "load_state_dict":
            model.load_state_dict(plain.state_dict())
        elif how == "kernel format":
            inplace.reload_weights(config, model, plain.named_parameters(), None, False)
        else:
            inplace.reload_weights(config, model, None, str(tmp_path / "1"), True)
        assert len(prepared) == 7 and not any(each._is_stale for each in prepared)
        assert addresses == [scales.data_ptr() for each in prepared for scales in each.scales()]
        oracle.assert_same_bits(results(config, model), expected)
        tiny_models.assert_same_tensors(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("block_size", [(128, 128), (32, 32)])
@pytest.mark.parametrize("has_deep_gemm", [False, True])
def test_mla_reads_and_calls_kv_b_proj(config, block_size, has_deep_gemm):
    weight = stored(512, 256, block_size, torch.float8_e8m0fnu)
    weight = weight[0], weight[1].float()
    layer = load(ReplicatedLinear(256, 512, bias=False, quant_config=block_config(block_size)), [weight])
    layer.quant_method.use_deep_gemm = has_deep_gemm
    w = values(*weight, block_size)
    assert oracle.relative_error(get_and_maybe_dequant_weights(layer, torch.bfloat16), w) < 1e-4
    cached = tokens(5, 256).to(torch.float8_e4m3fn)
    oracle.assert_product(layer(cached)[0], cached.double(), w)


def test_block_linear_takes_quantized_input(config):
    weight, a = stored(576, 256), fp8blk.quantize(tokens(5, 256))
    layer = load(ReplicatedLinear(256, 576, bias=False, quant_config=block_config()), [weight])
    y = kernel_of(layer).apply_block_scaled_mm(a[0], layer.weight, a[1], layer.weight_scale_inv)
    oracle.assert_product(y, values(*a, (1, 128)), values(*weight, (128, 128)))


@pytest.mark.parametrize("recipe", ["block", "mxfp8"])
def test_fused_weights_eager_and_compiled(config, fresh_compiler, recipe):
    is_mx = recipe == "mxfp8"
    quant_config = mxfp8_config() if is_mx else block_config()
    block_size, scale_dtype = (MX, torch.uint8) if is_mx else ((128, 128), torch.float32)
    for layer, sizes, shard_ids in [
        (QKVParallelLinear(256, 128, 4, 1, bias=False, quant_config=quant_config), (512, 128, 128), "qkv"),
        (MergedColumnParallelLinear(256, [1536, 576], False, quant_config=quant_config), (1536, 576), (0, 1)),
    ]:
        weights = [stored(n, 256, block_size, scale_dtype) for n in sizes]
        load(layer, weights, shard_ids)
        assert type(kernel_of(layer)).__name__.startswith("Fp8blk")
        assert held_bytes(layer, layer.quant_method, kernel_of(layer)) < 1.05 * layer.weight.numel()
        for run in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)):
            for x in (tokens(5, 256), tokens(33, 256)):
                assert_linear(run(x)[0], x, weights, block_size, power_of_two=is_mx, group_size=128)


def test_a_ue8m0_checkpoint_rounds_activation_scales_and_no_weight(folder):
    recipe = tiny_models.read_config(folder)["quantization_config"] | {"scale_fmt": "ue8m0"}
    with engine(folder, hf_overrides={"quantization_config": recipe}) as config:
        weight, x = stored(576, 256), tokens(5, 256)
        layer = load(ReplicatedLinear(256, 576, bias=False, quant_config=config.quant_config), [weight])
        assert_linear(layer(x)[0], x, [weight], (128, 128), power_of_two=True)


def test_deepseek_v41s_linear_layers_on_several_hopper_gpus(config, monkeypatch):
    from vllm.models.deepseek_v41.nvidia import quantization

    with monkeypatch.context() as patch:
        patch.setattr(quantization, "get_tensor_model_parallel_world_size", lambda: 8)
        patch.setattr(current_platform, "is_cuda", lambda: True)
        patch.setattr(current_platform, "is_device_capability", lambda capability, *_: capability == 90)
        assert quantization.mxfp8_linear_as_bf16()
        layer = ReplicatedLinear(256, 192, bias=False, quant_config=deepseek_v41_config())
    weight, x = stored(192, 256, (32, 32), torch.float8_e8m0fnu), tokens(5, 256)
    load(layer, [weight])
    assert type(kernel_of(layer)).__name__ == "Fp8blkMxfp8LinearKernel"
    assert layer.weight.dtype == torch.float8_e4m3fn
    assert oracle.relative_error(layer(x)[0], x.double() @ values(*weight, (32, 32)).T) < 0.04


@pytest.mark.parametrize("recipe", ["block", "mxfp8"])
def test_deepseek_v4s_stack_of_weights(config, recipe):
    groups, n, k = 3, 128, 512
    quant_config, block_size, scale_dtype = {
        "block": (block_config(scale_dtype=torch.float8_e8m0fnu), (128, 128), torch.float8_e8m0fnu),
        "mxfp8": (mxfp8_config(), MX, torch.uint8),
    }[recipe]
    layer = DeepseekV4GroupedWoA(k, groups * n, n_groups=groups, bias=False, quant_config=quant_config)
    layer.is_bmm, layer.bmm_batch_size = True, groups  # as its attention marks it
    weight, x = stored(groups * n, k, block_size, scale_dtype), tokens(5, groups, k)
    load(layer, [weight])
    assert recipe == "block" or type(kernel_of(layer)).__name__ == "Fp8blkMxfp8BmmLinearKernel"
    assert recipe == "block" or layer.fp8blk_prepared.block_size[1] == 128

    y = layer.quant_method.apply(layer, x)
    for g in range(groups):
        assert_linear(y[:, g], x[:, g], [[part.chunk(groups)[g] for part in weight]], block_size, True)
    for scale_format in ("pow2", "ue8m0"):
        pair = fp8blk.quantize(x, block_size[1], scale_format=scale_format)
        oracle.assert_same_bits(kernel_of(layer).apply_weights(layer, pair), y)
    bias = tokens(groups * n)
    assert (
        tiny_models.distance(kernel_of(layer).apply_weights(layer, x, bias), y + bias.view(groups, n)) < 0.01
    )

    padded = fp8blk.quantize(torch.cat([x, x], 1), block_size[1], scale_format="ue8m0")
    from_attention = QuantizedActivation(*padded, x.dtype, padded[0].shape, kMxfp8Dynamic)
    sizes = {"n_groups": groups, "heads_per_group": 1, "nope_dim": 448, "rope_dim": 64, "o_lora_rank": n}
    sizes |= {"einsum_recipe": (1, 128, 128), "tma_aligned_scales": False}
    oracle.assert_same_bits(layer.grouped_forward(from_attention, None, None, **sizes), y)
    no_rotation = torch.zeros(len(x), dtype=torch.int64), torch.tensor([[1.0] * 32 + [0.0] * 32]).float()
    oracle.assert_same_bits(layer.grouped_forward(x, *no_rotation, **sizes), y)


def make_experts(quant_config, top_k=2, **arguments):
    return FusedMoEFactory(
        EXPERTS, top_k, HIDDEN, INNER, quant_config=quant_config, prefix="experts", **arguments
    ).routed_experts


def load_experts(layer, block_size=(128, 128), scale_dtype=torch.float32):
    """Returns the float64 values of `w13` and `w2`."""
    scale_name = "weight_scale" if block_size == MX else "weight_scale_inv"
    loaded = {"w1": [], "w3": [], "w2": []}
    for expert in range(EXPERTS):
        for shard, matrices in loaded.items():
            stack, shape = ("w2", (HIDDEN, INNER)) if shard == "w2" else ("w13", (INNER, HIDDEN))
            weight = stored(*shape, block_size, scale_dtype)
            for name, tensor in zip((f"{stack}_weight", f"{stack}_{scale_name}"), weight, strict=True):
                layer.weight_loader(getattr(layer, name), tensor, name, shard, expert)
            matrices.append(values(*weight, block_size))
    layer.quant_method.process_weights_after_loading(layer)
    gate, up, down = map(torch.stack, loaded.values())
    return torch.cat([gate, up], 1), down


def routing(top_k):
    return (
        tokens(9, HIDDEN),
        torch.rand(9, EXPERTS).float().topk(top_k).indices.int(),
        torch.rand(9, top_k).float(),
    )


@pytest.mark.parametrize(
    ("block_size", "top_k", "activation", "on_input"),
    [((128, 128), 2, "silu", False), ((128, 128), 1, "gelu", True), (MX, 2, "silu", False)],
)
def test_experts(config, block_size, top_k, activation, on_input):
    is_mx = block_size == MX
    quant_config = mxfp8_config() if is_mx else block_config()
    layer = make_experts(quant_config, top_k, activation=activation, apply_router_weight_on_input=on_input)
    w13, w2 = load_experts(layer, block_size, torch.uint8 if is_mx else torch.float32)
    x, ids, weights = routing(top_k)
    ids[0, 0] = -1
    y = layer.quant_method.apply(layer, x, weights, ids, None, None)
    expected = oracle.moe(x, w13, w2, ids, weights, 128, activation, on_input=on_input).sum(1)
    assert oracle.relative_error(y, expected) < 0.01
    experts = layer.quant_method.moe_kernel.fused_experts
    assert type(experts).__name__ == "Fp8blkExperts"
    assert held_bytes(layer, layer.quant_method, experts) < 1.05 * (w13.numel() + w2.numel())


@pytest.mark.parametrize(
    ("arguments", "activate"),
    [
        ({"swiglu_limit": 1.5}, swiglu(1.5)),
        (
            {
                "activation": "swigluoai_uninterleave",
                "swiglu_limit": 2.0,
                "swiglu_alpha": 1.7,
                "swiglu_beta": 1.0,
            },
            swiglu(2, 1.7, 1),
        ),
        ({"activation": "gelu_tanh"}, lambda h: F.gelu(h[..., :INNER], approximate="tanh") * h[..., INNER:]),
        ({"has_bias": True}, swiglu()),
    ],
)
def test_the_activations_and_biases_of_experts(config, arguments, activate):
    layer = make_experts(block_config(), **arguments)
    biases = (layer.w13_bias.normal_(), layer.w2_bias.normal_(0, 9)) if "has_bias" in arguments else (0, 0)
    w13, w2 = load_experts(layer)
    x, ids, weights = routing(2)
    y = layer.quant_method.apply(layer, x, weights, ids, None, None)
    assert oracle.relative_error(y, experts_result(x, w13, w2, ids, weights, 128, activate, biases)) < 0.02


@pytest.mark.parametrize("strategy", ["tensor", "channel"])
def test_per_tensor_and_per_channel_experts_without_a_gate(config, monkeypatch, strategy):
    with monkeypatch.context() as patch:  # vLLM has such experts only on GPUs
        patch.setattr(current_platform, "is_cuda_alike", lambda: True)
        layer = make_experts(
            scaled_config(strategy), activation="relu2_no_mul", ckpt_names=("up_proj", "down_proj", None)
        )
    matrices, block_size = {}, (-1 if strategy == "tensor" else 1, -1)
    for stack, shard, shape in [("w13", "w1", (INNER, HIDDEN)), ("w2", "w2", (HIDDEN, INNER))]:
        weights = [stored(*shape, block_size) for _ in range(EXPERTS)]
        for expert, (codes, scales) in enumerate(weights):
            for name, tensor in [
                ("weight", codes),
                ("weight_scale", scales.squeeze() if scales.numel() == 1 else scales),
            ]:
                layer.weight_loader(
                    getattr(layer, f"{stack}_{name}"), tensor, f"{stack}_{name}", shard, expert
                )
        matrices[stack] = torch.stack([values(*weight, block_size) for weight in weights])
    layer.quant_method.process_weights_after_loading(layer)
    x, ids, weights = routing(2)
    y = layer.quant_method.apply(layer, x, weights, ids, None, None)
    expected = experts_result(x, *matrices.values(), ids, weights, -1, lambda h: h.relu().square())
    assert oracle.relative_error(y, expected) < 0.02


@pytest.mark.parametrize("recipe", [Mxfp4Config, GptOssMxfp4Config, deepseek_v41_config])
def test_mxfp4_experts(config, recipe):
    is_gpt_oss = recipe is GptOssMxfp4Config
    arguments = {"activation": "swigluoai", "has_bias": True} if is_gpt_oss else {"swiglu_limit": 2.0}
    layer = make_experts(recipe(), **arguments)
    matrices = []
    for stack, shape in [("w13", (2 * INNER, HIDDEN)), ("w2", (HIDDEN, INNER))]:
        codes, scales, matrix = random_mxfp4(EXPERTS, *shape, device="cpu")
        getattr(layer, f"{stack}_weight").copy_(codes), getattr(layer, f"{stack}_weight_scale").copy_(scales)
        matrices.append(matrix)
    biases = (layer.w13_bias.normal_().clone(), layer.w2_bias.normal_()) if is_gpt_oss else (0, 0)
    loaded = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    layer.quant_method.process_weights_after_loading(layer)
    tiny_models.assert_same_tensors(layer.state_dict(), loaded)
    layer.load_state_dict(loaded)
    x, ids, weights = routing(2)
    y = layer.quant_method.apply(layer, x, weights, ids, None, None)
    activate = swiglu(7, 1.702, 1, interleaved=True) if is_gpt_oss else swiglu(2)
    assert oracle.relative_error(y, experts_result(x, *matrices, ids, weights, 128, activate, biases)) < 0.02
    assert [row.backend for row in collect_layer_backends(layer)] == ["Fp8blkMxfp4Experts"]
    assert layer.w13_weight.shape == (EXPERTS, 2 * INNER, HIDDEN // 2)


def test_deepseek_v4s_activations_are_not_reported_as_bf16(config, monkeypatch):
    reports = []
    monkeypatch.setattr(mxfp4, "_log_bf16_fallback", lambda *said: reports.append(said), raising=False)
    method = make_experts(deepseek_v41_config()).quant_method
    assert method.experts_cls.__name__ == "Fp8blkMxfp4Experts" and not reports


def test_a_strict_scheme_leaves_mxfp4_experts_to_vllm(config, monkeypatch):
    method = make_experts(deepseek_v41_config()).quant_method
    scheme = (method.experts_cls, method.moe, kMxfp4Static, kFp8Dynamic128Sym, method.moe.activation_format)
    assert method.experts_cls.is_supported_config(*scheme)[0]
    monkeypatch.setattr(envs, "VLLM_STRICT_QUANT_SCHEME", True)
    assert not method.experts_cls.is_supported_config(*scheme)[0]


@pytest.mark.parametrize("count", [9, 300])
@pytest.mark.parametrize("kind", ["softmax", "biased", "grouped"])
def test_from_the_router_on(config, kind, count):
    gate, shared = GateLinear(HIDDEN, EXPERTS, out_dtype=torch.float32), torch.nn.Linear(HIDDEN, HIDDEN)
    gate.weight.normal_(0, 0.1)
    gate.cpu_linear = F.linear
    bias = torch.rand(EXPERTS).float() / 4
    settings = {"scoring_func": "sigmoid", "e_score_correction_bias": bias, "routed_scaling_factor": 2.5}
    runner = FusedMoEFactory(
        EXPERTS,
        2,
        HIDDEN,
        INNER,
        quant_config=block_config(),
        prefix="experts",
        gate=gate,
        shared_experts=shared if kind == "grouped" else None,
    )
    # The CPU platform has a router of its own.
    runner.router = {
        "softmax": FusedTopKRouter(2, EXPERTS),
        "biased": FusedTopKBiasRouter(2, EXPERTS, **settings),
        "grouped": GroupedTopKRouter(2, EXPERTS, 2, 1, **settings),
    }[kind]
    w13, w2 = load_experts(runner.routed_experts)
    x, is_padding = tokens(count, HIDDEN), torch.arange(count) >= count - 2
    with set_forward_context(None, config, num_tokens=count, is_padding=is_padding):
        y = runner(x, x)

    logits = gate(x)[0] if count > 128 else x.float() @ gate.weight.float().T
    scores = logits.softmax(1) if kind == "softmax" else logits.sigmoid()
    choice = scores if kind == "softmax" else scores + bias
    if kind == "grouped":
        sums = choice.view(count, 2, 2).sum(2)
        choice = choice.masked_fill((sums < sums.amax(1, keepdim=True)).repeat_interleave(2, 1), -1)
    ids = choice.topk(2).indices
    weights = (
        F.normalize(scores.gather(1, ids), p=1) * (1 if kind == "softmax" else 2.5) * ~is_padding[:, None]
    )
    expected = oracle.moe(x, w13, w2, ids, weights, 128).sum(1) + (shared(x) if kind == "grouped" else 0)
    assert oracle.relative_error(y, expected) < 0.01


def test_an_expert_map_is_followed_and_padding_is_not_looked_up_in_it(config):
    layer = make_experts(block_config())
    w13, w2 = load_experts(layer)
    x, ids, weights = routing(2)
    ids[0, 0], ids[1, 0] = -1, EXPERTS
    expert_map = torch.tensor([-1, 2, -1, 0], dtype=torch.int32)
    y = layer.quant_method.moe_kernel.apply(
        x, layer.w13_weight, layer.w2_weight, weights, ids, layer.activation, EXPERTS, expert_map, False
    )
    local = torch.where(ids == 1, 2, torch.where(ids == 3, 0, -1))
    assert oracle.relative_error(y, oracle.moe(x, w13, w2, local, weights, 128).sum(1)) < 0.01


def across_data_parallel_ranks(layer, all2all_backend):
    """The layer's config as it is with two such ranks, and the experts that vLLM picks for it."""
    parallel = dataclasses.replace(
        layer.moe_config.moe_parallel_config, dp_size=2, use_ep=True, all2all_backend=all2all_backend
    )
    moe_config = dataclasses.replace(layer.moe_config, moe_parallel_config=parallel)
    chooser = Fp8MoEKernelOracle(moe_config, kFp8Static128BlockSym, kFp8Dynamic128Sym)
    return moe_config, (chooser.select_oot_backend() or (None, None))[1]


def test_each_exchange_gets_the_experts_for_its_tokens(config):
    layer = make_experts(block_config())
    for all2all_backend, expected in {
        "allgather_reducescatter": "Fp8blkExperts",
        "deepep_high_throughput": "Fp8blkExperts",
        "deepep_low_latency": "Fp8blkBatchedExperts",
        "deepep_v2": None,
        "flashinfer_nvlink_one_sided": None,
    }.items():
        assert getattr(across_data_parallel_ranks(layer, all2all_backend)[1], "__name__", None) == expected


def test_batched_experts(config):
    layer = make_experts(block_config())
    w13, w2 = load_experts(layer)
    moe_config, experts_class = across_data_parallel_ranks(layer, "deepep_low_latency")
    experts = experts_class(moe_config, layer.quant_method.moe_quant_config, 16, num_dispatchers=1)
    # DeepEP needs GPUs. This is vLLM's own stand-in, which sorts and quantizes tokens into the same form.
    kernel = FusedMoEKernel(BatchedPrepareAndFinalize(16, EXPERTS, num_dispatchers=1, rank=0), experts)
    x, ids, weights = routing(2)
    # Triton's interpreter rounds to FP8 wrongly, so these need no rounding.
    x = fp8blk.quantize(x)[0].to(x.dtype)
    y = kernel.apply(
        x, layer.w13_weight, layer.w2_weight, weights, ids, layer.activation, EXPERTS, None, False
    )
    assert oracle.relative_error(y, oracle.moe(x, w13, w2, ids, weights, 128).sum(1)) < 0.01


@pytest.mark.parametrize(
    "arguments",
    [{"activation": "swiglustep"}, {"activation": "swigluoai"}, {"activation": "gelu", "swiglu_limit": 3.0}],
    ids=str,
)
def test_experts_that_moe_cannot_compute_are_refused(folder, arguments):
    with engine(folder, moe_backend="fp8blk"), pytest.raises(ValueError, match="'fp8blk' does not support"):
        make_experts(block_config(), **arguments)


def test_named_backends_are_kept(folder):
    """vLLM has none for these layers on a CPU, so it fails where it does not take ours."""
    with engine(folder, linear_backend="deep_gemm", moe_backend="deep_gemm"):
        with pytest.raises(ValueError, match="Failed to find a kernel"):
            init_mxfp8_linear_kernel(weight_shape=(256, 128), bmm_batch_size=2)
        with pytest.raises(ValueError, match="'DEEPGEMM' does not support"):
            make_experts(block_config())


def test_batch_invariance_reaches_the_op(config, fresh_compiler, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    layer = load(ReplicatedLinear(256, 128, bias=False, quant_config=block_config()), [stored(128, 256)])
    graphs = []
    torch.compile(layer, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(
        tokens(5, 256)
    )
    with fp8blk.config(batch_invariant=True):
        assert f"options = {fp8blk._config.state.options}" in graphs[0].code


def test_the_switch_is_in_the_key_of_compiled_graphs(config):
    assert envs.compile_factors()["FP8BLK_ENABLE"] == fp8blk.__version__


START = """
import vllm
vllm.__version__ = {version!r} or vllm.__version__
{change}
from vllm.plugins import load_general_plugins
load_general_plugins()
import sys; assert "vllm.compilation.passes.pass_manager" not in sys.modules  # it can start CUDA
from vllm.model_executor.kernels.linear import _POSSIBLE_FP8_BLOCK_KERNELS as kernels
from vllm.model_executor.layers.quantization.utils import w8a8_utils
from vllm.platforms import PlatformEnum
print("first:", kernels[PlatformEnum.CUDA][0].__name__)
"""


@pytest.mark.parametrize(
    ("switch", "version", "change", "words"),
    [
        ("0", "", "", []),
        (
            " True ",
            "0.99.0",
            "",
            ["layers of vLLM 0.99.0 (FP8BLK_ENABLE); its hooks fit, but only 0.35.x or 0.36.x was tested"],
        ),
        ("1", "0.9.2", "", ["does not fit vLLM 0.9.2, which keeps its own kernels; install vLLM 0.35.x"]),
        (
            "1",
            "0.99.0",
            "from vllm import model_inspection; model_inspection._describe_kernel = lambda method, layer: 0",
            ["The reason: vllm.model_inspection:_describe_kernel takes (method, layer), not (method)"],
        ),
    ],
)
def test_start_of_a_process(switch, version, change, words):
    output = start(START.format(version=version, change=change), switch, words)
    assert ("first: Fp8blk" in output) == (switch == " True ")


if __name__ == "__main__":
    one_of_two_ranks(*sys.argv[1:])
