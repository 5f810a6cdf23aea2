"""A transformer layer with fused QKV, a gated MLP and experts, split over the ranks of `torchrun`.

    torchrun --standalone --nproc-per-node 2 examples/parallel.py

It runs on NCCL if there is a GPU for each rank, and otherwise on gloo and the CPU.
"""

import copy
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module

import fp8blk
from fp8blk.parallel import ColwiseParallel, ExpertParallel, RowwiseParallel

HIDDEN, HEAD_DIM, HEADS, KV_HEADS, INNER, EXPERTS, TOP_K = 512, 128, 8, 2, 768, 8, 2
QKV = [HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM]

PLAN = {
    "qkv_proj": ColwiseParallel(parts=QKV, head_dim=HEAD_DIM),
    "o_proj": RowwiseParallel(),
    "gate_up_proj": ColwiseParallel(parts=2),
    "down_proj": RowwiseParallel(),
    "experts": ExpertParallel(),
}


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv_proj = nn.Linear(HIDDEN, sum(QKV))
        self.o_proj = nn.Linear(QKV[0], HIDDEN)
        self.gate_up_proj = nn.Linear(HIDDEN, 2 * INNER)
        self.down_proj = nn.Linear(INNER, HIDDEN)
        self.router = nn.Linear(HIDDEN, EXPERTS)
        self.experts = fp8blk.nn.Experts.from_float(
            torch.randn(EXPERTS, 2 * INNER, HIDDEN) / 32, torch.randn(EXPERTS, HIDDEN, INNER) / 32
        )

    def attention(self, x: Tensor) -> Tensor:
        heads = self.qkv_proj(x).unflatten(1, (-1, HEAD_DIM)).transpose(0, 1)
        own_heads = self.o_proj.in_features // HEAD_DIM
        k, v = heads[own_heads:].chunk(2)
        mixed = F.scaled_dot_product_attention(heads[:own_heads], k, v, is_causal=True, enable_gqa=True)
        return self.o_proj(mixed.transpose(0, 1).flatten(1))

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, dim=1)
        weights, ids = self.router(x).softmax(1).topk(TOP_K)
        return self.attention(x) + self.down_proj(F.silu(gate) * up) + self.experts(x, ids, weights)


def megabytes(module: nn.Module) -> float:
    return sum(parameter.nbytes for parameter in module.parameters()) / 1e6


@torch.no_grad()
def main() -> None:
    if "LOCAL_WORLD_SIZE" not in os.environ:
        raise SystemExit(f"Start this with torchrun --standalone --nproc-per-node 2 {__file__}")
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device, backend = ("cuda", "nccl") if on_gpus else ("cpu", "gloo")
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(backend)
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    torch.manual_seed(0)
    whole = fp8blk.convert(Layer().to(device, torch.bfloat16))
    split = parallelize_module(copy.deepcopy(whole), mesh, PLAN)
    x = torch.randn(16, HIDDEN).to(device, torch.bfloat16)
    expected = whole(x).float()
    difference = (split(x) - expected).norm() / expected.norm()

    if dist.get_rank() == 0:
        print(f"ranks: {mesh.size()}, on {backend}")
        print(f"weights: {megabytes(split):.1f} MB a rank, of {megabytes(whole):.1f} MB")
        print(f"difference from one process: {difference:.2%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
