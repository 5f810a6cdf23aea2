"""What each rank checks for test_parallel.py. As a script it runs every case and reports them as JSON."""

import copy
import faulthandler
import json
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module

import fp8blk
from fp8blk.nn import Experts, Linear
from fp8blk.parallel import ColwiseParallel, ExpertParallel, RowwiseParallel
from support.oracle import assert_same_bits, relative_error

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def make_linear(mesh, k, n, **recipe):
    layer = torch.nn.Linear(k, n)
    # Every block has a scale of its own, so that one taken from a neighbour shows.
    layer.weight.data *= torch.outer(torch.logspace(0, 1, n), torch.logspace(0, 1, k))
    return Linear.from_float(layer, **recipe).to(mesh.device_type)


def make_experts(mesh, **recipe):
    w13, w2 = torch.randn(8, 192, 128) / 8, torch.randn(8, 128, 96) / 8
    return Experts.from_float(w13, w2, **recipe).to(mesh.device_type)


def randn(mesh, *shape):
    return torch.randn(shape).to(mesh.device_type)


def routing(mesh):
    ids = torch.rand(9, 8).topk(3).indices
    ids[0, 0], ids[1, 1] = -1, 8
    return randn(mesh, 9, 128), ids.to(mesh.device_type), randn(mesh, 9, 3)


def split(layer, mesh, style, **keywords):
    return parallelize_module(copy.deepcopy(layer), mesh, style, **keywords)


def own(tensor, mesh, dim=-1):
    return tensor.chunk(mesh.size(), dim)[mesh.get_local_rank()]


def assert_matches(got, expected):
    """Equal but for the order of fp32 sums, and on a GPU for the tensor cores' rounding."""
    assert got.shape == expected.shape
    assert relative_error(got, expected.double()) < (1e-3 if got.is_cuda else 1e-6)


@case
def columns(mesh):
    for n, recipe in [
        (512, {}),
        (576, {}),
        (2112, {}),
        (192, {"scale_format": "ue8m0"}),
        (192, {"block_size": (1, 32), "scale_format": "ue8m0"}),
        (192, {"block_size": (-1, -1)}),
    ]:
        layer, x = make_linear(mesh, 256, n, **recipe), randn(mesh, 2, 3, 256)
        shard = split(layer, mesh, ColwiseParallel())
        assert_matches(shard(x), own(layer(x), mesh))
        assert shard.weight.untyped_storage().nbytes() == n * 256 // mesh.size()
        assert len({one.state_dict()["weight_scale_inv"].dtype for one in (shard, layer)}) == 1


@case
def rows(mesh):
    for recipe in [{}, {"scale_format": "ue8m0"}, {"block_size": (1, 32), "scale_format": "ue8m0"}]:
        layer, x = make_linear(mesh, 512, 576, **recipe), randn(mesh, 2, 3, 512)
        assert_matches(split(layer, mesh, RowwiseParallel())(x=own(x, mesh)), layer(x))


@case
def rows_with_a_static_scale(mesh):
    layer, x = make_linear(mesh, 384, 64, block_size=(-1, -1)), randn(mesh, 5, 384)
    layer.load_state_dict({"input_scale": torch.tensor(0.01)}, strict=False)
    assert_matches(split(layer, mesh, RowwiseParallel())(own(x, mesh)), layer(x))


@case
def k_384_by_hand(mesh):
    ones = torch.ones(128, 384, device=mesh.device_type)
    scales = torch.tensor([[1.0, 2.0, 4.0]], device=mesh.device_type)
    layer = Linear.from_quantized(ones.to(torch.float8_e4m3fn), scales, ones[:, 0].clone())
    y = split(layer, mesh, RowwiseParallel())(own(ones[:4], mesh))
    assert_matches(y, torch.full_like(y, 128 * (1 + 2 + 4) + 1))


@case
def k_384_cuts_blocks(mesh):
    layer, x = make_linear(mesh, 384, 576), randn(mesh, 33, 384)
    shard = split(layer, mesh, RowwiseParallel())
    bk = {1: 128, 2: 64, 4: 32}[mesh.size()]
    assert shard.block_size == (128, bk)
    y = shard(own(x, mesh))

    # One process that quantizes x in the same narrower groups gives the same result.
    scales = layer.weight_scale_inv.repeat_interleave(128 // bk, dim=1)
    assert_matches(y, fp8blk.linear(x, layer.weight, scales, layer.bias, block_size=(128, bk)))
    exact = x @ fp8blk.dequantize_weight(layer.weight, layer.weight_scale_inv, dtype=x.dtype).T + layer.bias
    assert relative_error(y, exact) <= relative_error(layer(x), exact) * 1.001

    # So does the layer itself, where both widths of group have the same largest value.
    x[:, ::32] = 6
    assert_matches(shard(own(x, mesh)), layer(x))


@case
def fused_parts(mesh):
    for parts, sizes, recipe in [
        (2, [384, 384], {}),
        (2, [320, 320], {"scale_format": "ue8m0"}),
        ((512, 128, 128), [512, 128, 128], {}),
        ([1536, 576], [1536, 576], {}),
        (2, [96, 96], {"block_size": (-1, -1)}),
    ]:
        layer, x = make_linear(mesh, 128, sum(sizes), **recipe), randn(mesh, 5, 128)
        expected = torch.cat([own(part, mesh) for part in layer(x).split(sizes, 1)], 1)
        assert_matches(split(layer, mesh, ColwiseParallel(parts=parts))(x), expected)


@case
def fewer_kv_heads_than_ranks(mesh):
    layer, x = make_linear(mesh, 128, (8 + 2 + 1) * 96), randn(mesh, 5, 128)
    q, k, v = layer(x).split([768, 192, 96], 1)
    k = k if mesh.size() == 1 else k.chunk(2, 1)[2 * mesh.get_local_rank() // mesh.size()]
    shard = split(layer, mesh, ColwiseParallel(parts=(768, 192, 96), head_dim=96))
    assert_matches(shard(x), torch.cat([own(q, mesh), k, v], 1))


@case
def experts(mesh):
    static = {f"{name}_activation_scale": torch.linspace(0.02, 0.09, 8) for name in Experts._WEIGHTS}
    for recipe, extra in [({}, {}), ({"scale_format": "ue8m0"}, {}), ({"block_size": (-1, -1)}, static)]:
        layer, (x, ids, weights) = make_experts(mesh, **recipe), routing(mesh)
        layer.load_state_dict(extra, strict=False)
        shard = split(layer, mesh, ExpertParallel())
        assert shard.down_proj.untyped_storage().nbytes() == layer.down_proj.nbytes // mesh.size()
        assert_matches(shard(x, top_k_index=ids, top_k_weights=weights), layer(x, ids, weights))
        assert shard(x[:0], ids[:0], weights[:0]).shape == (0, 128)


@case
def weights_come_from_the_source_rank(mesh):
    layers = [make_linear(mesh, 128, 512) for _ in range(mesh.size())]
    mine, x = layers[mesh.get_local_rank()], randn(mesh, 5, 128)
    for source, origin in [(0, layers[0]), (mesh.size() - 1, layers[-1]), (None, mine)]:
        assert_matches(split(mine, mesh, ColwiseParallel(), src_data_rank=source)(x), own(origin(x), mesh))


@case
def a_meta_layer_loads_a_saved_shard(mesh):
    x = own(randn(mesh, 5, 384), mesh)
    shard = split(make_linear(mesh, 384, 192), mesh, RowwiseParallel())
    empty = parallelize_module(Linear(384, 192, device="meta"), mesh, RowwiseParallel())
    empty.load_state_dict(shard.state_dict(), assign=True)
    assert_same_bits(empty(x), shard(x))


@case
def a_transformers_model(mesh):
    from support.tiny_models import distance, logits, make_model

    whole = fp8blk.convert(
        make_model("moe", num_attention_heads=4, num_key_value_heads=4, num_hidden_layers=1)
    )
    plan = {
        "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(head_dim=128),
        "model.layers.*.self_attn.o_proj": RowwiseParallel(),
        "model.layers.*.mlp.experts": ExpertParallel(),
    }
    shard = split(whole.float(), mesh, plan).to(mesh.device_type)
    assert shard.model.layers[0].self_attn.k_proj.out_features == 512 // mesh.size()
    assert distance(logits(shard), logits(whole.to(mesh.device_type))) < 0.02


class Block(torch.nn.Module):
    def __init__(self, mesh):
        super().__init__()
        self.up, self.down = make_linear(mesh, 128, 512), make_linear(mesh, 512, 128)
        self.experts = make_experts(mesh)

    def forward(self, x, ids, weights):
        return self.down(self.up(x).relu()) + self.experts(x, ids, weights)


@case
def one_compiled_graph(mesh):
    block, inputs = Block(mesh), routing(mesh)
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel(), "experts": ExpertParallel()}
    shard = split(block, mesh, plan)
    assert_matches(torch.compile(shard, backend="aot_eager", fullgraph=True)(*inputs), shard(*inputs))
    assert relative_error(shard(*inputs), block(*inputs)) < (0.01 if inputs[0].is_cuda else 1e-6)


@case
def unquantized_layers_share_a_plan(mesh):
    last = torch.nn.Linear(256, 8).to(mesh.device_type)
    model, x = torch.nn.Sequential(make_linear(mesh, 128, 256), last), randn(mesh, 5, 128)
    assert_matches(split(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})(x) + 0, model(x))


@case
def layouts(mesh):
    layer, x = make_linear(mesh, 512, 256), randn(mesh, 8, 512)
    y = layer(x)
    assert_matches(split(layer, mesh, ColwiseParallel(output_layouts=Replicate()))(x), y)
    assert_matches(split(layer, mesh, RowwiseParallel(input_layouts=Replicate()))(x), y)
    assert_matches(split(layer, mesh, ColwiseParallel(input_layouts=Shard(0)))(own(x, mesh, 0)), own(y, mesh))
    assert_matches(
        split(layer, mesh, RowwiseParallel(output_layouts=Shard(0)))(own(x, mesh)), own(y, mesh, 0)
    )
    for style in (ColwiseParallel, RowwiseParallel):
        result = split(layer, mesh, style(use_local_output=False))(DTensor.from_local(x, mesh, [Replicate()]))
        assert_matches(result.full_tensor(), y)


def cases_for(backend, device):
    # These use torch's functional collectives, whose all-gather crashes on gloo with CUDA tensors (2.11).
    functional = {"one_compiled_graph", "unquantized_layers_share_a_plan", "layouts"}
    return [name for name in CASES if (backend, device) != ("gloo", "cuda") or name not in functional]


def main(backend, device, folder, world_size, rank):
    faulthandler.enable()
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(int(rank) % torch.cuda.device_count())
    dist.init_process_group(backend, f"file://{folder}/store", rank=int(rank), world_size=int(world_size))
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    failures = {}
    for name in cases_for(backend, device):
        torch.manual_seed(0)
        try:
            with torch.no_grad():
                CASES[name](mesh)
            failures[name] = ""
        except Exception:
            failures[name] = traceback.format_exc()
        Path(folder, f"{rank}.json").write_text(json.dumps(failures))
        if failures[name]:
            return  # the ranks' collectives no longer pair up
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
