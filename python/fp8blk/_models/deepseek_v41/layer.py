"""A decoder layer. Its residual is `hc_mult` streams, `[B, T, streams, H]`, which hyper-connections mix."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..tables import Table
from .attention import Attention
from .compression import Shared
from .config import TextConfig
from .experts import Mixture
from .history import Step


def collapsed(streams: Tensor, shares: Tensor) -> Tensor:
    return (shares[..., None] * streams).sum(2).to(streams.dtype)


def _expanded(streams: Tensor, result: Tensor, result_shares: Tensor, mixing: Tensor) -> Tensor:
    return (result_shares[..., None] * result[:, :, None] + mixing.mT @ streams.float()).to(streams.dtype)


class Engram(nn.Module):
    """Adds what a table holds for the token's n-grams to each stream, as far as its key matches that."""

    def __init__(self, config: TextConfig, layer: int) -> None:
        super().__init__()
        looked_up = (config.engram_max_ngram_size - 1) * config.engram_n_heads * config.engram_head_dim
        rows = config.engram_num_embeddings[config.engram_layer_ids.index(layer)]
        self.eps = config.rms_norm_eps
        self.embed = Table(rows, config.engram_head_dim)
        self.wkv = nn.Linear(looked_up, (config.hc_mult + 1) * config.hidden_size, bias=False)
        self.q_weight = nn.Parameter(torch.ones(config.hc_mult, config.hidden_size))
        self.k_weight = nn.Parameter(torch.ones(config.hc_mult, config.hidden_size))

    def forward(self, streams: Tensor, rows: Tensor) -> Tensor:
        width = streams.shape[3]
        found = self.wkv(self.embed(rows).flatten(2).to(streams.dtype)).float().unflatten(2, (-1, width))
        queries = F.rms_norm(streams.float(), [width], eps=self.eps) * self.q_weight
        keys = F.rms_norm(found[:, :, :-1], [width], eps=self.eps) * self.k_weight
        match = (queries * keys).sum(3, keepdim=True) * width**-0.5
        gates = match.abs().clamp(min=1e-6).sqrt().copysign(match).sigmoid()
        return (streams + gates * found[:, :, -1:]).to(streams.dtype)


class DeepseekV41Layer(GradientCheckpointingLayer):
    def __init__(self, config: TextConfig, layer: int) -> None:
        super().__init__()
        self.config = config
        self.engram = Engram(config, layer) if layer in config.engram_layer_ids else None
        self.attn_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.attn = Attention(config, layer)
        self.ffn_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.ffn = Mixture(config)
        count = (2 + config.hc_mult) * config.hc_mult
        shapes = {"fn": (count, config.hc_mult * config.hidden_size), "base": (count,), "scale": (3,)}
        for part in ("attn", "ffn"):
            for name, shape in shapes.items():
                setattr(self, f"hc_{part}_{name}", nn.Parameter(torch.zeros(shape, dtype=torch.float32)))

    def _connections(self, part: str, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each stream's share in the next part's input and of this part's result, and how the streams mix."""
        count, eps = self.config.hc_mult, self.config.hc_eps
        weight, base, scale = (getattr(self, f"hc_{part}_{name}").float() for name in ("fn", "base", "scale"))
        flat = F.rms_norm(streams.flatten(2).float(), weight.shape[1:], eps=self.config.rms_norm_eps)
        sizes = [count, count, count * count]
        parts = zip(F.linear(flat, weight).float().split(sizes, 2), scale, base.split(sizes), strict=True)
        next_shares, result_shares, mixing = (logits * factor + bias for logits, factor, bias in parts)
        mixing = mixing.unflatten(2, (count, count)).softmax(3) + eps
        for turn in range(2 * self.config.hc_sinkhorn_iters - 1):  # Sinkhorn: columns, rows, ..., columns
            mixing = mixing / (mixing.sum(2 + turn % 2, keepdim=True) + eps)
        return next_shares.sigmoid() + eps, 2 * result_shares.sigmoid(), mixing

    def forward(
        self, streams: Tensor, shares: Tensor, shared: Shared, step: Step, rows: Tensor | None
    ) -> tuple[Tensor, Tensor, Shared]:
        """`shares` make the first part's input from the streams, and `rows` are those of the n-gram table."""
        if self.engram is not None:
            streams = self.engram(streams, rows)
        next_shares, *onward = self._connections("attn", streams)
        result, shared = self.attn(self.attn_norm(collapsed(streams, shares)), step, shared)
        streams, shares = _expanded(streams, result, *onward), next_shares

        next_shares, *onward = self._connections("ffn", streams)
        result = self.ffn(self.ffn_norm(collapsed(streams, shares)))
        return _expanded(streams, result, *onward), next_shares, shared
