"""The plugin in the released SGLang, on CPU tensors. `make test-hosts` installs it and runs this."""

# ruff: noqa: E402

import collections
import importlib
import itertools
import json
import os
from types import SimpleNamespace

os.environ |= {"FP8BLK_ENABLE": "1", "CUDA_VISIBLE_DEVICES": "", "SGLANG_HOST_IP": "127.0.0.1"}

import pytest
import torch
from sglang.srt.plugins import load_plugins

load_plugins()  # first, as in each of SGLang's processes

from sglang.kernels.fused_op import BaseFusedOp
from sglang.srt.arg_groups import model_override_base, overrides, serving_hook
from sglang.srt.batch_overlap.single_batch_overlap import DownGemmOverlapArgs
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed.parallel_state import init_distributed_environment, initialize_model_parallel
from sglang.srt.environ import envs
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.cp.cp_decode_attn_tp import CpDecodeAttnTpContext
from sglang.srt.layers.deep_gemm_wrapper import compile_utils
from sglang.srt.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization import fp8, fp8_utils
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_loader import get_model
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.models.deepseek_common.deepseek_weight_loader import _resolve_layer_weight_block_size
from sglang.srt.runtime_context import SpawnRanks, get_exec, publish
from sglang.srt.server_args import ServerArgs
from transformers import AutoConfig, AutoModelForCausalLM, OPTConfig, OPTForCausalLM

import fp8blk
from fp8blk.hosts._sglang.deepseek_v4 import before_making
from support import oracle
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
from support.deepseek_v41 import publish_v41
from support.mxfp4_weights import random_mxfp4
from support.processes import start
from support.tiny_models import assert_same_tensors, read_config, write_checkpoint


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """An OPT, since without a GPU SGLang's rotary embeddings need vLLM."""
    folder = tmp_path_factory.mktemp("opt")
    sizes = {"hidden_size": 256, "word_embed_proj_dim": 256, "ffn_dim": 576, "num_attention_heads": 2}
    config = OPTConfig(vocab_size=128, num_hidden_layers=2, **sizes)
    fp8blk.convert(OPTForCausalLM(config).to(torch.bfloat16)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session", autouse=True)
def worker(folder):
    """What a scheduler has set up when it makes a model."""
    publish(ServerArgs(model_path="dummy", device="cpu"), role="test", ranks=SpawnRanks(world_rank=0))
    init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
    initialize_model_parallel(backend="gloo")
    with torch.no_grad():
        yield


def recipe(block_size=(128, 128), **more):
    method = "mxfp8" if block_size == MX else "fp8"
    config = {"quant_method": method, "activation_scheme": "dynamic", "weight_block_size": list(block_size)}
    return {"quant_config": fp8.Fp8Config.from_config(config | more), "params_dtype": torch.bfloat16}


def load(layer, weights, shard_ids=None):
    scales = layer.weight_scale_inv if hasattr(layer, "weight_scale_inv") else layer.weight_scale
    for index, weight in enumerate(weights):
        for parameter, tensor in zip((layer.weight, scales), weight, strict=True):
            parameter.weight_loader(parameter, tensor, *([shard_ids[index]] if shard_ids else []))
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def test_a_checkpoint_through_the_model_loader(folder):
    theirs = get_model(
        model_config=ModelConfig(str(folder)), load_config=LoadConfig(), device_config=DeviceConfig("cpu")
    )
    ours, x = fp8blk.from_pretrained(folder), tokens(9, 256)
    for their_layer, our_layer in zip(theirs.model.decoder.layers, ours.model.decoder.layers, strict=True):
        attention = our_layer.self_attn
        qkv = torch.cat([attention.q_proj(x), attention.k_proj(x), attention.v_proj(x)], 1)
        oracle.assert_same_bits(their_layer.self_attn.qkv_proj(x)[0], qkv)
        oracle.assert_same_bits(their_layer.self_attn.out_proj(x)[0], attention.out_proj(x))
        oracle.assert_same_bits(their_layer.fc2(their_layer.fc1(x)[0])[0], our_layer.fc2(our_layer.fc1(x)))


@pytest.mark.parametrize(
    ("n", "k", "block_size", "scale_fmt"),
    [
        (576, 256, (128, 128), None),
        (2112, 384, (128, 128), None),
        (192, 192, (128, 128), None),
        (576, 256, (128, 128), "ue8m0"),  # whose weight scales are not powers of two, and stay so
        (96, 160, (32, 32), "ue8m0"),
        (72, 576, MX, None),
    ],
)
def test_linear_keeps_the_loaded_weight(n, k, block_size, scale_fmt):
    weight = stored(n, k, block_size, torch.float32 if block_size[1] == 128 else torch.uint8)
    weight = weight if block_size != (32, 32) else (weight[0], weight[1].view(torch.float8_e8m0fnu).float())
    layer, x = ReplicatedLinear(k, n, **recipe(block_size, scale_fmt=scale_fmt)), tokens(2, 5, k)
    address = layer.weight.data_ptr()
    load(layer, [weight]).bias.normal_()
    power_of_two = block_size == MX or scale_fmt == "ue8m0"
    y = layer(x)[0]
    assert_linear(y, x, [weight], block_size, power_of_two, layer.bias, group_size=128)
    assert layer.weight.data_ptr() == address and held_bytes(layer, layer.quant_method) < 1.05 * n * k
    assert layer(x[0, :0])[0].shape == (0, n)

    for rows in (x, x[0]):
        pair = fp8blk.quantize(rows, block_size[1], scale_format="pow2" if power_of_two else "fp32")
        y = layer.quant_method.apply(layer, pair, layer.bias)
        assert_linear(y, rows, [weight], block_size, power_of_two, layer.bias)


@pytest.mark.parametrize("block_size", [(128, 128), MX])
def test_fused_weights_eager_and_compiled(fresh_compiler, block_size):
    scale_dtype = torch.uint8 if block_size == MX else torch.float32
    for layer, sizes, shard_ids in [
        (QKVParallelLinear(256, 128, 4, 1, bias=False, **recipe(block_size)), (512, 128, 128), "qkv"),
        (MergedColumnParallelLinear(256, [384, 384], False, **recipe(block_size)), (384, 384), (0, 1)),
        (RowParallelLinear(256, 192, bias=False, **recipe(block_size)), (192,), None),
    ]:
        weights = [stored(n, 256, block_size, scale_dtype) for n in sizes]
        load(layer, weights, shard_ids)
        for run in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)):
            for x in (tokens(5, 256), tokens(33, 256)):
                assert_linear(
                    run(x)[0], x, weights, block_size, power_of_two=block_size == MX, group_size=128
                )


def test_fused_parts_that_end_inside_a_block():
    layer, x = QKVParallelLinear(256, 64, 9, 3, bias=False, **recipe()), tokens(5, 256)
    weights = [stored(n, 256) for n in (576, 192, 192)]
    assert_linear(load(layer, weights, "qkv")(x)[0], x, weights, (128, 128), power_of_two=False)


@pytest.mark.parametrize("block_size", [(1, -1), (-1, -1)])
def test_per_channel_and_per_tensor_weights(block_size):
    (codes, scales), x = stored(72, 200, block_size), tokens(2, 5, 200)
    y = fp8_utils.apply_fp8_linear(
        input=x, weight=codes.T, weight_scale=scales, use_per_token_if_dynamic=True
    )
    assert_linear(y, x, [(codes, scales)], block_size, power_of_two=False)
    a, a_scales = fp8blk.quantize(x, -1)
    oracle.assert_same_bits(fp8_utils.apply_fp8_linear(a, codes.T, scales, input_scale=a_scales), y)


def compressed_recipe(monkeypatch, block_size):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    config = compressed_tensors_config()
    if block_size == MX:
        config["format"] = "mxfp8-quantized"
        for side in ("weights", "input_activations"):
            config["config_groups"]["0"][side] |= {
                "strategy": "group",
                "group_size": 32,
                "block_structure": None,
            }
    return {"quant_config": CompressedTensorsConfig.from_config(config), "params_dtype": torch.bfloat16}


@pytest.mark.parametrize("block_size", [(128, 128), MX])
def test_compressed_tensors_parts_that_end_inside_a_block(monkeypatch, block_size):
    settings = compressed_recipe(monkeypatch, block_size)
    layer, x = QKVParallelLinear(256, 64, 9, 3, bias=False, prefix="proj", **settings), tokens(5, 256)
    is_mx = block_size == MX
    weights = [stored(n, 256, block_size, torch.uint8 if is_mx else torch.float32) for n in (576, 192, 192)]
    assert_linear(load(layer, weights, "qkv")(x)[0], x, weights, block_size, is_mx, group_size=128)
    if not is_mx:  # as MLA reads `kv_b_proj`
        blocks = _resolve_layer_weight_block_size(layer, settings["quant_config"])
        read = fp8_utils.block_quant_dequant(layer.weight, layer.weight_scale, blocks, torch.float32)
        assert oracle.relative_error(read, torch.cat([values(*w, block_size) for w in weights])) < 1e-6


def mxfp8_layer():
    weight = stored(192, 256, MX, torch.uint8)
    return load(ReplicatedLinear(256, 192, bias=False, **recipe(MX)), [weight]), weight


def test_an_online_update_may_bring_the_codes_without_their_scales():
    (layer, (codes, scales)), x = mxfp8_layer(), tokens(5, 256)
    address, new = (
        layer.fp8blk_prepared.scales()[0].data_ptr(),
        codes.view(torch.uint8).roll(1, 1).view(codes.dtype),
    )
    assert not torch.equal(layer.weight_scale_inv, scales)
    assert_same_tensors(layer.state_dict(), {"weight": codes, "weight_scale_inv": scales})
    DefaultModelLoader.restore_weights_before_loading(layer, layer.weight.device)
    layer.weight.weight_loader(layer.weight, new)
    DefaultModelLoader.postprocess_weights(layer, layer.weight.device)
    assert layer.fp8blk_prepared.scales()[0].data_ptr() == address
    assert_linear(layer(x)[0], x, [(new, scales)], MX, power_of_two=True, group_size=128)
    assert_same_tensors(layer.state_dict(), {"weight": new, "weight_scale_inv": scales})


@pytest.mark.parametrize("settings", [{"load_format": "sharded_state"}, {"cpu_offload_gb": 1}], ids=str)
def test_weights_that_sglang_writes_through_state_dict_are_not_prepared(monkeypatch, settings):
    given = ServerArgs(model_path="dummy", device="cpu", **settings)
    monkeypatch.setattr("fp8blk.hosts._sglang.reloading.get_server_args", lambda: given)
    (layer, _), weight, x = mxfp8_layer(), stored(192, 256, MX, torch.uint8), tokens(5, 256)
    for held, new in zip(layer.state_dict().values(), weight, strict=True):
        held.copy_(new)
    assert_linear(layer(x)[0], x, [weight], MX, power_of_two=True)


def test_weights_that_sglang_slices_for_decoding_are_not_prepared(monkeypatch):
    given = ServerArgs(model_path="dummy", device="cpu", enable_cp_decode_attn_tp=True)
    monkeypatch.setattr("fp8blk.hosts._sglang.reloading.get_server_args", lambda: given)
    weight, x = stored(192, 256, (32, 32), torch.float8_e8m0fnu), tokens(5, 256)
    layer = load(ColumnParallelLinear(256, 192, bias=False, **recipe((32, 32), scale_fmt="ue8m0")), [weight])
    context = CpDecodeAttnTpContext()
    context.decode_tp_rank, context.decode_tp_size = 1, 2
    for part in context._get_linear_attrs(layer):
        context._activate(*part)
    assert_linear(layer(x)[0], x, [[part.chunk(2)[1] for part in weight]], (32, 32), power_of_two=True)


@pytest.mark.parametrize(
    ("architecture", "declared", "settings", "is_withdrawn"),
    [
        ("GptOssForCausalLM", {"moe_runner_backend": "marlin"}, {}, True),
        ("GptOssForCausalLM", {"moe_runner_backend": "marlin"}, {"enable_lora": True}, False),
        ("MiMoV2ForCausalLM", {"moe_runner_backend": "marlin"}, {"moe_a2a_backend": "deepep"}, False),
        ("NemotronHForCausalLM", {"moe_runner_backend": "flashinfer_cutlass"}, {}, False),
        (
            "NemotronHForCausalLM",
            {"moe_runner_backend": "flashinfer_cutlass", "quantization": "modelopt_fp8"},
            {},
            True,
        ),
    ],
)
def test_a_models_default_runner(monkeypatch, architecture, declared, settings, is_withdrawn):
    """These are what SGLang declares on Hopper."""
    monkeypatch.setitem(model_override_base._MODEL_OVERRIDE_FNS, architecture, [lambda *_: declared])
    monkeypatch.setattr(model_override_base, "_PREDICATE_OVERRIDE_FNS", [])
    given = ServerArgs(model_path="dummy", device="cpu", **settings)
    [(_, kept)] = overrides.collect_model_override_declarations(architecture, given, None)
    assert ("moe_runner_backend" not in kept) == is_withdrawn


@pytest.mark.parametrize(
    ("dtype", "given", "is_kept"),
    [(torch.float8_e4m3fn, None, True), (torch.bfloat16, None, False), (torch.float8_e4m3fn, "0", False)],
)
def test_deepseek_v4s_stack_of_weights_is_kept_in_fp8(monkeypatch, tmp_path, dtype, given, is_kept):
    switch = envs.SGLANG_OPT_FP8_WO_A_GEMM
    monkeypatch.setattr(os, "environ", os.environ | ({switch.name: given} if given else {}))
    name = "layers.0.attn.wo_a.weight"
    write_checkpoint(tmp_path, read_config(publish_v41(tmp_path)), {name: torch.zeros(64, 128, dtype=dtype)})
    (tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {name: "model.safetensors"}})
    )
    settings = ServerArgs(model_path=str(tmp_path), device="cpu")
    serving_hook.handle_environment_variables(settings)
    assert switch.is_set() and switch.get() == is_kept


@pytest.mark.parametrize("block_size", [(128, 128), (32, 32)])
def test_deepseek_v4s_stack_of_weights(monkeypatch, tmp_path, block_size):
    from sglang.srt.models import deepseek_v4

    def negate(q, k, freqs_cis, positions, inverse=False):
        q.mul_(-1 if inverse else torch.nan)

    monkeypatch.setattr(deepseek_v4, "fused_rope_inplace", negate)  # which needs a GPU
    before_making(ModelConfig(str(publish_v41(tmp_path))))
    settings, weight = (
        recipe(block_size, scale_fmt="ue8m0"),
        stored(256, 512, block_size, torch.float8_e8m0fnu),
    )
    assert deepseek_v4.wo_a_fp8_gemm_enabled(settings["quant_config"])
    wo_a = load(ColumnParallelLinear(512, 256, bias=False, **settings), [weight])
    layer = SimpleNamespace(wo_a=wo_a, wo_a_fp8=True, n_local_groups=2, qk_rope_head_dim=64, freqs_cis=None)
    heads = tokens(5, 8, 256)[:, :4]  # a rank's heads are padded
    x = torch.cat([heads[..., :-64], -heads[..., -64:]], -1).view(5, 2, 512)
    y = deepseek_v4.MQALayer._project_wo_a(layer, heads, positions=None)
    for g in range(2):
        part = [stack.chunk(2)[g] for stack in weight]
        assert_linear(y[:, g], x[:, g], [part], block_size, power_of_two=True, group_size=128)


class Attention(torch.nn.Module):
    def __init__(self, *_, **__):
        super().__init__()

    def forward(self, q, k, v, *_, **__):
        return q + v


@pytest.mark.parametrize("model_type", ["qwen3", "qwen2", "llama"])
def test_norms_and_swiglu_are_fused_in_a_model(tmp_path, monkeypatch, model_type):
    """Attention needs a GPU, so it is replaced, in the fused model and the plain one alike."""
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = AutoConfig.for_model(model_type, vocab_size=128, num_hidden_layers=3, head_dim=128, **sizes)
    source = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in source.named_parameters():
        if "norm" in name or "bias" in name:
            parameter.uniform_(0.5, 2)
    fp8blk.convert(source).save_pretrained(tmp_path)
    monkeypatch.setattr("fp8blk._fusion.layer_chain.architecture", lambda device: "sm90")
    module = importlib.import_module(f"sglang.srt.models.{model_type}")
    monkeypatch.setattr(module, "get_rope", lambda *_, **__: Rotation())
    monkeypatch.setattr(module, "RadixAttention", Attention)
    model = get_model(
        model_config=ModelConfig(str(tmp_path)), load_config=LoadConfig(), device_config=DeviceConfig("cpu")
    ).model
    for theirs, ours in zip(model.layers, source.model.layers, strict=True):
        scales = torch.cat([ours.mlp.gate_proj.weight_scale_inv, ours.mlp.up_proj.weight_scale_inv])
        oracle.assert_same_bits(theirs.mlp.gate_up_proj.weight_scale_inv.data, scales)
    for layer in model.modules():
        if isinstance(layer, BaseFusedOp):
            layer._forward_method = layer.forward_native

    def run(mode=ForwardMode.EXTEND):
        ids = torch.arange(9)
        batch = ForwardBatch(mode, 1, ids, ids[:1], ids[-1:], ids, 9)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            states = model(ids, ids, batch)
        return states, collections.Counter(event.name for event in profile.events())

    fused, calls = run()
    assert (calls["fp8blk::rms_norm_quantize"], calls["fp8blk::gemm_silu_mul_quantize"]) == (6, 3)
    decoded, calls = run(ForwardMode.DECODE)
    assert calls["fp8blk::_layer_chain"] == 2
    oracle.assert_same_bits(decoded, fused)  # on the CPU the chain is the same ops
    for layer in model.modules():
        vars(layer).pop("forward", None)
    plain, calls = run()
    assert calls["fp8blk::linear"] == 12 and oracle.relative_error(fused, plain.double()) < 0.07


class Rotation(torch.nn.Module):
    def forward(self, positions, q, k, **_):
        return q, k


def run_experts(layer, w13, w2, activate, group_size=128, biases=(0, 0), factor=1):
    layer.quant_method.process_weights_after_loading(layer)
    x, ids, weights = tokens(9, 256), torch.rand(9, 4).topk(2).indices.int(), torch.rand(9, 2)
    ids[0, 0] = -1
    expected = factor * experts_result(x, w13, w2, ids, weights, group_size, activate, biases)
    routing, given = StandardTopKOutput(weights, ids, None), x.clone()
    assert oracle.relative_error(layer(x, routing), expected) < 0.02
    oracle.assert_same_bits(x, given)  # shared experts read it on another stream

    padded = fp8blk.quantize(torch.cat([x, x[:3]]))  # as context parallelism gathers them, without values
    result = layer(torch.full_like(x, torch.nan), routing, pre_quant_input=padded)
    assert oracle.relative_error(result, expected) < (0.02 if group_size == 128 else 0.08)


@pytest.mark.parametrize(
    ("block_size", "settings", "activate"),
    [
        ((128, 128), {"routed_scaling_factor": 2.5}, swiglu()),
        ((128, 128), {"swiglu_limit": 1.5}, swiglu(1.5)),
        (
            (128, 128),
            {"gemm1_alpha": 1.7, "gemm1_clamp_limit": 2.0, "gate_up_interleaved": False},
            swiglu(2, 1.7, 1),
        ),
        (MX, {}, swiglu()),
    ],
)
def test_experts_with_no_runner_named(block_size, settings, activate):
    layer, loaded = (
        FusedMoE(4, 256, 384, 0, 2, **recipe(block_size), **settings),
        {"w1": [], "w3": [], "w2": []},
    )
    for expert, (shard, matrices) in itertools.product(range(4), loaded.items()):
        stack, shape = ("w2", (256, 384)) if shard == "w2" else ("w13", (384, 256))
        weight = stored(*shape, block_size, torch.uint8 if block_size == MX else torch.float32)
        for name, tensor in zip((f"{stack}_weight", f"{stack}_weight_scale_inv"), weight, strict=True):
            layer.weight_loader(getattr(layer, name), tensor, name, shard, expert)
        matrices.append(values(*weight, block_size))
    gate, up, down = map(torch.stack, loaded.values())
    run_experts(
        layer, torch.cat([gate, up], 1), down, activate, factor=settings.get("routed_scaling_factor", 1)
    )


@pytest.mark.parametrize("is_gpt_oss", [False, True])
def test_mxfp4_experts(is_gpt_oss):
    if is_gpt_oss:
        settings = {
            "gemm1_alpha": 1.702,
            "gemm1_clamp_limit": 7.0,
            "with_bias": True,
            "params_dtype": torch.bfloat16,
        }
        settings["quant_config"] = Mxfp4Config.from_config({"quant_method": "mxfp4"})
    else:
        settings = recipe() | {"swiglu_limit": 2.0}
        settings["quant_config"].is_fp4_experts = True
    layer, matrices = FusedMoE(4, 256, 384, 0, 2, **settings), []
    for stack, shape in [("w13", (768, 256)), ("w2", (256, 384))]:
        codes, scales, matrix = random_mxfp4(4, *shape, device="cpu")
        getattr(layer, f"{stack}_weight").view(torch.uint8).copy_(codes)
        if is_gpt_oss:
            getattr(layer, f"{stack}_weight_scale").copy_(scales)
        else:
            getattr(layer, f"{stack}_weight_scale_inv").copy_(scales.view(torch.float8_e8m0fnu))
        matrices.append(matrix)
    biases = (
        (layer.w13_weight_bias.normal_().clone(), layer.w2_weight_bias.normal_()) if is_gpt_oss else (0, 0)
    )
    activate = swiglu(7, 1.702, 1, interleaved=True) if is_gpt_oss else swiglu(2)
    run_experts(layer, *matrices, activate, biases=biases)
    assert layer.w13_weight.nbytes == 4 * 768 * 128


def test_a_weight_that_a_model_requantized_for_deepgemm():
    layer, x = load(ReplicatedLinear(256, 192, bias=False, **recipe()), [stored(192, 256)]), tokens(5, 256)
    codes, packed = fp8blk.requantize_weight_ue8m0(layer.weight, layer.weight_scale_inv)
    layer.weight.data, layer.weight_scale_inv.data = codes, fp8blk.tma_layout(packed)
    assert_linear(layer(x)[0], x, [(codes, fp8blk.unpack_weight_scales(codes, packed))], (128, 128), False)


def test_sglangs_copies_and_side_paths_are_off_while_it_processes_our_weights(monkeypatch):
    """They need a GPU, so this reads their switches at a call that SGLang makes in between."""
    switches, seen = (envs.SGLANG_OPT_HOPPER_BLOCK_FP8_BF16, envs.SGLANG_ENABLE_FP8_SMALL_M_W8A16), []
    monkeypatch.setattr(fp8, "fp8_small_m_eligible", lambda **_: seen.extend(s.get() for s in switches))
    load(ReplicatedLinear(64, 64, **recipe((32, 32), scale_fmt="ue8m0")), [stored(64, 64, (32, 32))])
    assert seen == [False, False] and all(switch.get() for switch in switches)


def test_a_named_backend_is_kept(monkeypatch, caplog):
    monkeypatch.setattr(fp8_utils, "FP8_GEMM_RUNNER_BACKEND", fp8_utils.Fp8GemmRunnerBackend.TRITON)
    assert fp8_utils.dispatch_w8a8_block_fp8_linear([128, 128]) is fp8_utils.triton_w8a8_block_fp8_linear
    assert fp8_utils.dispatch_w8a8_mxfp8_linear() is fp8_utils._unsupported_mxfp8_linear
    assert caplog.text.count("fp8blk leaves the linear layers to SGLang") == 1


def test_batch_invariance_reaches_the_op(fresh_compiler):
    with get_exec().deterministic.override(enable_deterministic_inference=True):
        layer = ReplicatedLinear(256, 128, bias=False, **recipe())
    graphs = []
    compiled = torch.compile(layer, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    load(layer, [stored(128, 256)])
    compiled(tokens(5, 256))
    with fp8blk.config(batch_invariant=True):
        assert f"options = {fp8blk._config.state.options}" in graphs[0].code


WRAPPER_RECIPES = {
    "hopper": ((128, 128), "fp32", {}),
    "blackwell": ((128, 128), "ue8m0", {}),
    "mxfp8": (MX, "ue8m0", {"recipe_a": MX, "recipe_b": MX}),
}


@pytest.fixture(params=WRAPPER_RECIPES)
def operands(request):
    """Makes the wrapper's `lhs` and `rhs`, their float64 values and its recipe arguments."""
    block_size, scale_format, recipes = WRAPPER_RECIPES[request.param]

    def make(*rows):
        lhs = fp8blk.quantize(tokens(*rows, 384), block_size[1], scale_format=scale_format)
        rhs = fp8blk.quantize_weight(torch.randn(3, 192, 384), block_size, scale_format=scale_format)
        a = fp8blk.dequantize(*lhs, block_size[1], dtype=torch.float32).double()
        return lhs, rhs, a, fp8blk.dequantize_weight(*rhs, block_size, dtype=torch.float32).double(), recipes

    yield make
    assert not compile_utils._INITIALIZATION_DICT  # where SGLang notes each warm-up that it starts


def test_masked_grouped_gemm(operands):
    lhs, rhs, a, w, recipes = operands(3, 8)
    out, counts = tokens(3, 8, 192), [3, 0, 8]
    masked_m = torch.tensor(counts, dtype=torch.int32)
    assert deep_gemm_wrapper.grouped_gemm_nt_f8f8bf16_masked(lhs, rhs, out, masked_m, 4, **recipes) is None
    for e, count in enumerate(counts):
        oracle.assert_product(out[e, :count], a[e, :count], w[e])


@pytest.mark.parametrize("alignment", [128, 32])
def test_contiguous_grouped_gemm(operands, alignment):
    lhs, rhs, a, w, recipes = operands(3 * alignment)
    ids = torch.full((3 * alignment,), -1, dtype=torch.int32)
    ids[:5], ids[alignment : 2 * alignment + 1] = 0, 2
    out = tokens(3 * alignment, 192)
    deep_gemm_wrapper.grouped_gemm_nt_f8f8bf16_contig(lhs, rhs, out, ids, **recipes)
    for e in (0, 2):
        oracle.assert_product(out[ids == e], a[ids == e], w[e])


def test_dense_gemm_under_a_limit_on_sms():
    lhs, rhs, out = fp8blk.quantize(tokens(5, 256)), stored(576, 256), tokens(5, 576)
    with deep_gemm_wrapper.configure_deep_gemm_num_sms(100):
        assert fp8blk._config.options_of(-1).num_sms == 100
        deep_gemm_wrapper.gemm_nt_f8f8bf16(lhs, rhs, out)
    assert fp8blk._config.options_of(-1).num_sms is None
    oracle.assert_product(out, values(*lhs, (1, 128)), values(*rhs, (128, 128)))


def test_fp4_weights_and_overlap_signals_go_to_deepgemm():
    """SGLang's own function is seen by its first step, which moves the operands to a GPU."""
    lhs, rhs = fp8blk.quantize(tokens(1, 8, 128)), fp8blk.quantize_weight(torch.randn(1, 64, 128))
    overlap = DownGemmOverlapArgs(num_sms=100, signal=torch.zeros(1), start_event=None)
    rest = tokens(1, 8, 64), torch.tensor([8], dtype=torch.int32), 8
    for weights, overlap_args in [((rhs[0].view(torch.int8), rhs[1]), None), (rhs, overlap)]:
        with pytest.raises((RuntimeError, AssertionError)) as failure:
            deep_gemm_wrapper.grouped_gemm_nt_f8f8bf16_masked(lhs, weights, *rest, overlap_args=overlap_args)
        assert "_ensure_cuda" in [frame.name for frame in failure.traceback]


START = """
import sglang
sglang.__version__ = {version!r} or sglang.__version__
from sglang.srt.plugins import HookRegistry, load_plugins
load_plugins()
assert set(HookRegistry._hooks) == HookRegistry._patched
print("hooked:", bool(HookRegistry._patched))
"""


@pytest.mark.parametrize(
    ("switch", "version", "words"),
    [
        ("off", "", []),
        ("ON", "", ["takes over the block-scaled FP8 layers of SGLang"]),
        ("1", "0.5.9", ["does not fit SGLang 0.5.9, which keeps its own kernels; install SGLang 1.0.x"]),
    ],
)
def test_start_of_a_process(switch, version, words):
    assert f"hooked: {switch == 'ON'}" in start(START.format(version=version), switch, words)
