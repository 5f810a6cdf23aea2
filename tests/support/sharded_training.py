"""One of two gloo ranks, whose gradients under FSDP2 and DDP must be those of one process."""

import copy
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import fp8blk
from fp8blk import training


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Parameter(torch.randn(3, 128) / 11)
        self.w13 = nn.Parameter(torch.randn(3, 256, 128) / 11)
        self.w2 = nn.Parameter(torch.randn(3, 128, 128) / 11)

    def forward(self, x):
        weights, ids = (x @ self.router.T).softmax(1).topk(2)
        return training.moe(x, self.w13, self.w2, ids, weights, keep_weight_codes=False)


def backward(model, x):
    model(x).float().square().mean().backward()


def assert_same_gradients(model, expected, tolerance):
    for (name, parameter), wanted in zip(model.named_parameters(), expected.parameters(), strict=True):
        if not parameter.requires_grad:
            continue
        got = parameter.grad.full_tensor() if hasattr(parameter.grad, "full_tensor") else parameter.grad
        assert (2 * got - wanted.grad).norm() <= tolerance * wanted.grad.float().norm(), name


def check_frozen_base(batches, rank, mesh):
    """As docs/training.md has it."""
    base = fp8blk.nn.Linear.from_float(nn.Linear(128, 200, bias=False))
    model = nn.Sequential(nn.Linear(136, 128), base).bfloat16()
    alone, sharded = copy.deepcopy(model), copy.deepcopy(model).float()
    for x in batches:
        backward(alone, x)
    backward(replicated := DistributedDataParallel(model, init_sync=False), batches[rank])
    assert_same_gradients(replicated, alone, 1e-2)
    fully_shard(sharded[1], mesh=mesh)
    fully_shard(sharded, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    backward(sharded, batches[rank])
    assert_same_gradients(sharded, alone, 1e-2)


def main(folder, rank):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    # The shards of these weights cut their blocks.
    model = training.convert(nn.Sequential(nn.Linear(136, 128), Mixture(), nn.Linear(128, 200)))
    batches, mesh = torch.randn(2, 70, 136), DeviceMesh.from_group(dist.group.WORLD, "cpu")

    for dtype, tolerance in ((torch.float32, 1e-6), (torch.bfloat16, 1e-2)):
        alone, sharded = copy.deepcopy(model).to(dtype), copy.deepcopy(model)
        for x in batches:
            backward(alone, x.to(dtype))
        for module in (*sharded, sharded):
            policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
            fully_shard(module, mesh=mesh, mp_policy=policy)
        backward(sharded, batches[rank])
        assert_same_gradients(sharded, alone, tolerance)
        if dtype == torch.float32:
            backward(replicated := DistributedDataParallel(copy.deepcopy(model)), batches[rank])
            assert_same_gradients(replicated, alone, tolerance)
    check_frozen_base(batches.bfloat16(), rank, mesh)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
