"""The router, the routed experts and the shared one."""

import math
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Experts

from .config import TextConfig


class Router(nn.Module):
    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        self.config, self.score = config, ACT2FN[config.scoring_func]
        self.weight = nn.Parameter(torch.empty(config.n_routed_experts, config.hidden_size))
        self.bias = nn.Parameter(torch.zeros(config.n_routed_experts, dtype=torch.float32))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Ids and weights. The bias counts in the choice alone."""
        scores = self.score(F.linear(x.float(), self.weight.float()).float())
        ids = (scores + self.bias).topk(self.config.num_experts_per_tok).indices
        weights = scores.gather(1, ids)
        if self.config.norm_topk_prob and ids.shape[1] > 1:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return ids, weights * self.config.routed_scaling_factor


class SharedExpert(nn.Module):
    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        inner = config.n_shared_experts * config.moe_intermediate_size
        self.w1 = nn.Linear(config.hidden_size, inner, bias=False)
        self.w3 = nn.Linear(config.hidden_size, inner, bias=False)
        self.w2 = nn.Linear(inner, config.hidden_size, bias=False)
        self.activation, self.limit = ACT2FN[config.hidden_act], config.swiglu_limit or math.inf

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.w1(x).float().clamp(max=self.limit), self.w3(x).float().clamp(-self.limit, self.limit)
        return self.w2((self.activation(gate) * up).to(x.dtype))


class Mixture(nn.Module):
    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        self.gate, self.shared_experts = Router(config), SharedExpert(config)
        as_for_v4: Any = SimpleNamespace(
            num_local_experts=config.n_routed_experts,
            hidden_size=config.hidden_size,
            intermediate_size=config.moe_intermediate_size,
            hidden_act=config.hidden_act,
            swiglu_limit=self.shared_experts.limit,
            _experts_implementation="eager",
        )
        self.experts = DeepseekV4Experts(as_for_v4)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, 1)
        return (self.experts(rows, *self.gate(rows)) + self.shared_experts(rows)).view_as(x)
