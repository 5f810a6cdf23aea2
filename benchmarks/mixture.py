"""A mixture of experts' random weights and routing, and its reference result."""

from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8blk._command.bench.operands import (
    Weight,
    copies_to_rotate,
    dequantize,
    quantize,
    random_codes,
    random_scales,
)


@dataclass(frozen=True)
class Mixture:
    codes: Tensor
    """Both weights' codes, flat."""
    w13: Weight
    w2: Weight

    def operands(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.w13.codes, self.w13.scales, self.w2.codes, self.w2.scales

    def reference(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        activations = dequantize(*quantize(x))
        out = torch.zeros_like(activations)
        for expert in ids.unique().tolist():
            tokens, choices = (ids == expert).nonzero(as_tuple=True)
            w13, w2 = (Weight(w.codes[expert], w.scales[expert]).dequantized() for w in (self.w13, self.w2))
            outputs = silu_mul(activations[tokens] @ w13.T) @ w2.T
            out.index_add_(0, tokens, outputs * weights[tokens, choices, None])
        return out


@lru_cache(maxsize=1)
def random_mixture(experts: int, hidden: int, intermediate: int) -> Mixture:
    size = experts * hidden * intermediate
    codes = random_codes(3 * size)
    w13 = codes[: 2 * size].view(experts, 2 * intermediate, hidden)
    w2 = codes[2 * size :].view(experts, hidden, intermediate)
    return Mixture(codes, Weight(w13, random_scales(w13)), Weight(w2, random_scales(w2)))


def random_routing(x: Tensor, experts: int, top_k: int, skewed: bool = False) -> tuple[Tensor, Tensor]:
    """Distinct int32 ids and their weights. With `skewed`, the experts' popularity follows Zipf's law."""
    generator = torch.Generator().manual_seed(len(x))
    popularity = 1 / (1 + torch.randperm(experts, generator=generator)) if skewed else torch.ones(experts)
    ids = torch.multinomial(popularity.expand(len(x), -1), top_k, generator=generator)
    weights = torch.randn(ids.shape, generator=generator).softmax(-1)
    return ids.to(x.device, torch.int32), weights.to(x.device)


def rotated_routings(ids: Tensor, experts: int, expert_bytes: int) -> list[Tensor]:
    """The few experts of a small batch fit in L2, so successive calls move the routing to other experts."""
    chosen, places = ids.unique(return_inverse=True)
    copies = min(copies_to_rotate(len(chosen) * expert_bytes), experts // len(chosen))
    shuffled = torch.randperm(experts, dtype=torch.int32, device=ids.device)
    return [shuffled[places + copy * len(chosen)] for copy in range(copies)]


@lru_cache(maxsize=1)
def rotating_experts(experts: int, n: int, k: int) -> list[Weight]:
    stack = random_codes(copies_to_rotate(experts * n * k), experts, n, k)
    return [Weight(codes, random_scales(codes)) for codes in stack]


def silu_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    return F.silu(gate) * up
