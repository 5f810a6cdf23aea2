"""The network of csrc/sm90/fp8_gemm/plan/cost_correction.cpp, and its training."""

import fp8blk_host as host
import numpy as np
import torch
from measurements import Sample
from torch.nn import functional

STEPS = 6000
WEIGHT_DECAY = 0.1
RANKING = 1.0
TIE = 0.015  # plans whose estimates are this close may each be chosen


def _inputs(sample: Sample) -> tuple[torch.Tensor, torch.Tensor]:
    features = torch.tensor([request.features(plan) for request, plan in sample.cases])
    return features, torch.tensor([host.swept_variant(plan.variant) for _, plan in sample.cases])


class Correction(torch.nn.Module):
    """Gives the factor's logarithm. It learns on standardized features, which `weights` undoes."""

    def __init__(self, features: torch.Tensor) -> None:
        super().__init__()
        self.mean, self.deviation = features.mean(0), features.std(0).clamp(min=0.05)
        self.of_feature = torch.nn.Linear(features.shape[1], host.hidden_units)
        self.of_variant = torch.nn.Parameter(torch.zeros(len(host.variants), host.hidden_units))
        self.of_unit = torch.nn.Parameter(torch.zeros(host.hidden_units))

    def forward(self, features: torch.Tensor, variants: torch.Tensor) -> torch.Tensor:
        units = self.of_feature((features - self.mean) / self.deviation) + self.of_variant[variants]
        return host.largest_exponent * torch.tanh(functional.silu(units) @ self.of_unit / 5)

    def of(self, sample: Sample) -> np.ndarray:
        return self(*_inputs(sample)).detach().numpy()

    def weights(self) -> dict[str, list]:
        """The members of `CorrectionWeights`."""
        of_feature = (self.of_feature.weight / self.deviation).T
        of_variant = self.of_variant + self.of_feature.bias - self.mean @ of_feature
        return {
            "of_feature": of_feature.tolist(),
            "of_variant": of_variant.tolist(),
            "of_unit": (self.of_unit / 5).tolist(),
        }


def _loss(sample: Sample, estimated: torch.Tensor) -> torch.Tensor:
    group, importance = torch.from_numpy(sample.group), torch.from_numpy(sample.importance)

    def in_problem(values: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(values).index_add(0, group, values)[group]

    behind = torch.from_numpy(sample.behind_best(sample.measured))
    looks_behind = torch.from_numpy(sample.behind_best(estimated.detach().numpy()))
    # The plans that count are the fastest, and those that are mistaken for them.
    weights = importance * (0.1 + torch.exp(-20 * behind) + torch.exp(-20 * looks_behind))
    # An error that all of a problem's plans share matters less.
    error = estimated - torch.from_numpy(sample.measured)
    error = error - 0.6 * in_problem(weights * error) / in_problem(weights)
    misfit = weights * functional.smooth_l1_loss(error, torch.zeros_like(error), reduction="none", beta=0.02)

    odds = torch.exp((estimated.detach() - estimated - looks_behind) / TIE)
    chance = importance * odds / in_problem(odds)
    return misfit.sum() / weights.sum() + RANKING * (chance * behind).sum() / chance.sum()


def train(sample: Sample, formula: np.ndarray, seed: int) -> Correction:
    torch.manual_seed(seed)
    features, variants = _inputs(sample)
    network = Correction(features)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-2, total_steps=STEPS)
    for _ in range(STEPS):
        optimizer.zero_grad()
        _loss(sample, torch.from_numpy(formula) + network(features, variants)).backward()
        optimizer.step()
        schedule.step()
    return network
