"""The plugin in the released vLLM, on its CPU platform. `make test-hosts` installs it and runs this."""

import contextlib
import dataclasses
import os
import sys

os.environ |= {
    "FP8BLK_ENABLE": "1",
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",  # else vLLM turns Triton off for lack of a GPU, and its CPU platform refuses
    "TRITON_INTERPRET": "1",  # for vLLM's own quantizer and rotation
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}

import pytest
import torch
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.kernels.linear import init_mxfp8_linear_kernel
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoEKernelOracle
from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.linear import (
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
)
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.modelopt import ModelOptMxFp8Config
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kFp8Dynamic128Sym,
    kFp8Static128BlockSym,
    kMxfp8Dynamic,
)
from vllm.model_executor.model_loader import get_model
from vllm.models.deepseek_v4.common.grouped_wo_a import DeepseekV4GroupedWoA
from vllm.utils.torch_utils import set_default_torch_dtype

import fp8blk
from support import oracle, tiny_models
from support.checkpoint_weights import (
    MX,
    assert_linear,
    compressed_tensors_config,
    held_bytes,
    stored,
    tokens,
    values,
)
from support.processes import run_ranks, start

HIDDEN, INNER, EXPERTS = 256, 384, 4


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A Qwen3 with one dense layer and one of experts."""
    folder = tmp_path_factory.mktemp("qwen3")
    sizes = {"mlp_only_layers": [0], "moe_intermediate_size": INNER, "intermediate_size": 512}
    fp8blk.convert(tiny_models.make_model("moe", **sizes)).save_pretrained(folder)
    return folder


@contextlib.contextmanager
def engine(folder, store=None, rank=0, **arguments):
    """What a worker has set up when it makes a model. EngineArgs loads the plugins."""
    config = EngineArgs(
        model=str(folder), skip_tokenizer_init=True, enforce_eager=True, max_model_len=64, **arguments
    ).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), torch.no_grad():
        ranks = config.parallel_config.tensor_parallel_size
        init_distributed_environment(ranks, rank, f"file://{store or folder / 'store'}", rank, "gloo")
        ensure_model_parallel_initialized(ranks, 1)
        yield config


@pytest.fixture
def config(folder):
    with engine(folder) as config:
        yield config


def block_config(block_size=(128, 128), scale_dtype=torch.float32):
    recipe = Fp8Config(weight_block_size=list(block_size))
    recipe.is_scale_e8m0 = scale_dtype == torch.float8_e8m0fnu  # as DeepSeek V4's config has it
    return recipe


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
    assert_linear(layer(x)[0], x, [weight], block_size, scale_dtype.itemsize == 1, layer.bias)
    assert layer.weight.data_ptr() == address
    assert held_bytes(layer, layer.quant_method, kernel_of(layer)) < 1.05 * n * k
    assert layer(x[0, :0])[0].shape == (0, n)


def test_a_compressed_tensors_layer(config):
    recipe = get_quantization_config("compressed-tensors").from_config(compressed_tensors_config())
    weight, x = stored(576, 256), tokens(5, 256)
    layer = load(ReplicatedLinear(256, 576, bias=False, quant_config=recipe, prefix="proj"), [weight])
    assert_linear(layer(x)[0], x, [weight], (128, 128), power_of_two=False)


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
                assert_linear(run(x)[0], x, weights, block_size, power_of_two=is_mx)


def test_a_ue8m0_checkpoint_rounds_activation_scales_and_no_weight(folder):
    recipe = tiny_models.read_config(folder)["quantization_config"] | {"scale_fmt": "ue8m0"}
    with engine(folder, hf_overrides={"quantization_config": recipe}) as config:
        weight, x = stored(576, 256), tokens(5, 256)
        layer = load(ReplicatedLinear(256, 576, bias=False, quant_config=config.quant_config), [weight])
        assert_linear(layer(x)[0], x, [weight], (128, 128), power_of_two=True)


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
    expected = oracle.moe(x, w13, w2, ids, weights, block_size[1], activation, on_input=on_input).sum(1)
    assert oracle.relative_error(y, expected) < 0.01
    experts = layer.quant_method.moe_kernel.fused_experts
    assert type(experts).__name__ == "Fp8blkExperts"
    assert held_bytes(layer, layer.quant_method, experts) < 1.05 * (w13.numel() + w2.numel())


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
    "arguments", [{"swiglu_limit": 10.0}, {"has_bias": True}, {"activation": "gelu_tanh"}], ids=str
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
from vllm.plugins import load_general_plugins
load_general_plugins()
from vllm.model_executor.kernels.linear import _POSSIBLE_FP8_BLOCK_KERNELS as kernels
from vllm.platforms import PlatformEnum
print("first:", kernels[PlatformEnum.CUDA][0].__name__)
"""


@pytest.mark.parametrize(
    ("switch", "version", "words"),
    [
        ("0", "", []),
        (" True ", "", ["takes over the block-scaled FP8 layers of vLLM 0.3"]),
        ("1", "0.9.2", ["does not fit vLLM 0.9.2, which keeps its own kernels; install vLLM 0.35.x"]),
    ],
)
def test_start_of_a_process(switch, version, words):
    output = start(START.format(version=version), switch, words)
    assert ("first: Fp8blk" in output) == (switch == " True ")


if __name__ == "__main__":
    one_of_two_ranks(*sys.argv[1:])
