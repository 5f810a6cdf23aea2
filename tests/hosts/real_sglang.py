"""The plugin in the released SGLang, on CPU tensors. `make test-hosts` installs it and runs this."""

# ruff: noqa: E402

import os

os.environ |= {"FP8BLK_ENABLE": "1", "CUDA_VISIBLE_DEVICES": "", "SGLANG_HOST_IP": "127.0.0.1"}

import pytest
import torch
from sglang.srt.plugins import load_plugins

load_plugins()  # first, as in each of SGLang's processes

from sglang.srt.batch_overlap.single_batch_overlap import DownGemmOverlapArgs
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed.parallel_state import init_distributed_environment, initialize_model_parallel
from sglang.srt.environ import envs
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.deep_gemm_wrapper import compile_utils
from sglang.srt.layers.linear import (
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from sglang.srt.layers.quantization import fp8, fp8_utils
from sglang.srt.model_loader import get_model
from sglang.srt.runtime_context import SpawnRanks, get_exec, publish
from sglang.srt.server_args import ServerArgs
from transformers import OPTConfig, OPTForCausalLM

import fp8blk
from support import oracle
from support.checkpoint_weights import MX, assert_linear, held_bytes, stored, tokens, values
from support.processes import start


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
    for index, weight in enumerate(weights):
        for parameter, tensor in zip((layer.weight, layer.weight_scale_inv), weight, strict=True):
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
    weight = stored(n, k, block_size, torch.uint8 if block_size == MX else torch.float32)
    layer, x = ReplicatedLinear(k, n, **recipe(block_size, scale_fmt=scale_fmt)), tokens(2, 5, k)
    address = layer.weight.data_ptr()
    load(layer, [weight]).bias.normal_()
    power_of_two = block_size == MX or scale_fmt == "ue8m0"
    y = layer(x)[0]
    assert_linear(y, x, [weight], block_size, power_of_two, layer.bias)
    assert layer.weight.data_ptr() == address and held_bytes(layer, layer.quant_method) < 1.05 * n * k
    assert layer(x[0, :0])[0].shape == (0, n)

    for rows in (x, x[0]):
        pair = fp8blk.quantize(rows, block_size[1], scale_format="pow2" if power_of_two else "fp32")
        oracle.assert_same_bits(layer.quant_method.apply(layer, pair, layer.bias), layer(rows)[0])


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
                assert_linear(run(x)[0], x, weights, block_size, power_of_two=block_size == MX)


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
