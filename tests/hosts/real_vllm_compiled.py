"""The plugin's rewrites, on vLLM's own models and through vLLM's own compiler."""

from support.vllm_worker import engine  # isort: skip

import collections

import pytest
import torch
import torch.nn.functional as F
from vllm.compilation.backends import VllmBackend
from vllm.compilation.passes import pass_manager
from vllm.compilation.passes.fusion import add_rms_fusion
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.compilation.passes.utility.noop_elimination import NoOpEliminationPass
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader import get_model

import fp8blk
from fp8blk._fusion.inductor_pass import rewrites_id
from support import tiny_models

BLOCK_SLOTS = 4


class FlashAttentionImpl:
    """Stands in for the GPU's backend of that name: one sequence, read back from a cache of that layout."""

    def do_kv_cache_update(self, layer, key, value, cache, slots):
        cache[slots // BLOCK_SLOTS, :, slots % BLOCK_SLOTS] = torch.cat([key, value], -1)

    def forward(self, layer, query, key, value, cache, metadata, output, **_):
        k, v = cache.transpose(0, 1).flatten(1, 2)[:, : len(query)].chunk(2, -1)
        heads = F.scaled_dot_product_attention(query.transpose(0, 1), k, v, is_causal=True, enable_gqa=True)
        output.copy_(heads.transpose(0, 1))


class OtherImpl(FlashAttentionImpl):
    def do_kv_cache_update(self, *arguments):
        super().do_kv_cache_update(*arguments)


def is_ours(event):
    return event.name.startswith("fp8blk::")


def is_in_ours(event):
    parent = event.cpu_parent
    return parent is not None and (is_ours(parent) or is_in_ours(parent))


def hidden_states(config, forward, tokens, impl):
    """Also gives how often the graph called each of our ops."""
    layers = {
        name: x for name, x in config.compilation_config.static_forward_context.items() if "attn" in name
    }
    for layer in layers.values():
        layer.impl = impl()
        layer.kv_cache = torch.zeros(8, layer.num_kv_heads, BLOCK_SLOTS, 2 * layer.head_size)
    ids, positions = torch.arange(3, 3 + tokens), torch.arange(tokens)
    for tensor in (ids, positions):
        torch._dynamo.mark_dynamic(tensor, 0)
    slots = dict.fromkeys(layers, torch.arange(tokens))
    with (
        set_forward_context(None, config, tokens, slot_mapping=slots),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        result = forward(ids, positions)
    names = (event.name for event in profile.events() if is_ours(event) and not is_in_ours(event))
    return result, collections.Counter(name.removeprefix("fp8blk::") for name in names)


@pytest.mark.parametrize("chains", [False, True], ids=["apart", "chained"])
@pytest.mark.parametrize(
    ("kind", "changes", "mlps", "rotations"),
    [
        ("moe", {"mlp_only_layers": [0], "num_experts_per_tok": 4}, 1, 2),
        ("llama", {"attention_bias": False}, 2, 0),
    ],
    ids=["qwen3", "llama"],
)
def test_a_model_through_the_compiler(
    tmp_path, monkeypatch, fresh_compiler, kind, changes, mlps, rotations, chains
):
    """vLLM runs Llama on transformers' own code, whose rotary embedding is not one op."""
    monkeypatch.setattr("fp8blk._fusion.layer_chain.has_chain_kernel", lambda *_: chains)
    # Or Inductor's cache would give one case the other's graph.
    monkeypatch.setattr("fp8blk.hosts._vllm.fusion.rewrites_id", lambda: (rewrites_id(), chains))
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setattr(FixFunctionalizationPass, "__call__", lambda *_: None)  # it needs the CUDA library
    # So does this pass. Under its switch vLLM also joins and reshapes the norms of transformers' code.
    monkeypatch.setattr(pass_manager, "RMSNormQuantFusionPass", NoOpEliminationPass, raising=False)
    for own in (add_rms_fusion.AddRMSNormFusionPass, add_rms_fusion.RMSNormReshapeFusionPass):
        monkeypatch.setattr(pass_manager, own.__name__, own, raising=False)
    source = tiny_models.make_model(kind, **changes)
    for name, parameter in source.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 2)
    unquantized = source.model(torch.arange(3, 12)[None]).last_hidden_state[0].detach()
    fp8blk.convert(source).save_pretrained(tmp_path)
    with engine(tmp_path, compilation_config={"custom_ops": ["none"]}) as config:
        model = get_model(vllm_config=config)
        # vLLM's CPU platform turns its compiler off, so this is what it sets for a GPU.
        compilation = config.compilation_config
        compilation.mode, compilation.backend = CompilationMode.VLLM_COMPILE, "inductor"
        compilation.cudagraph_mode, compilation.splitting_ops = CUDAGraphMode.NONE, None
        compilation.compile_sizes = []
        compilation.set_splitting_ops_for_v1("allgather_reducescatter")
        compilation.pass_config.fuse_norm_quant, compilation.pass_config.fuse_act_quant = True, False
        config.kernel_config.ir_op_priority.set_default()
        for module in model.modules():
            if isinstance(module, MoERunner):
                module._forward_entry = torch.ops.vllm.moe_forward
        compiled = torch.compile(model.forward, backend=VllmBackend(config), fullgraph=True)

        hidden_states(config, compiled, 5, FlashAttentionImpl)
        for tokens, impl in [(9, FlashAttentionImpl), (6, OtherImpl)]:
            eager, _ = hidden_states(config, model.forward, tokens, impl)
            result, calls = hidden_states(config, compiled, tokens, impl)
            # A code that rounds otherwise changes those after it, so only the size of the error stays.
            errors = [tiny_models.distance(states, unquantized[:tokens]) for states in (result, eager)]
            assert errors[0] < 1.2 * errors[1] < 0.2
            # Of the two layers, the first is dense. Its chain ends with the second one's QKV projection.
            apart = {"linear": 2, "rms_norm_quantize": 2 + mlps, "gemm_silu_mul_quantize": mlps}
            chained = {"linear": 1, "rms_norm_quantize": mlps, "gemm_silu_mul_quantize": mlps - 1}
            expected = (chained if chains else apart) | {"_layer_chain": int(chains)}
            expected |= {"_rotate_and_cache": rotations, "_rms_norm": 2 - mlps}
            assert {name: calls[name] for name in expected} == expected
