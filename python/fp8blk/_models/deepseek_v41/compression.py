"""The compressed entries through which a token sees past its window, and the indexer that chooses some."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._backends.reference.pieces import spans
from . import rounding
from .config import TextConfig
from .history import Step, rows_at
from .rotary import rotated

_VALUES_PER_PIECE = 1 << 26


def query_pieces(queries: Tensor, values_each: int) -> list[slice]:
    """Runs of the tokens of `[B, T, ...]`, which bound the memory that a long prompt takes."""
    return list(spans(queries.shape[1], max(_VALUES_PER_PIECE // (len(queries) * values_each), 1)))


class Shared(NamedTuple):
    """What the last layer that made each hands to those after it.

    Attributes:
        entries, keys: `[B, N, D]`, for attention and for the indexer.
        chosen: `[B, T, index_topk]`, the entries that each token attends to, and -1 for none.
        candidates: `[B, T, N / candidate_block_size]`, the blocks that later indexers may choose from.
    """

    entries: Tensor | None = None
    keys: Tensor | None = None
    chosen: Tensor | None = None
    candidates: Tensor | None = None


class Float32Linear(nn.Linear):
    """It sums and returns float32, and so is never quantized."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.float(), self.weight.float())


class Compressor(nn.Module):
    """Makes one entry of each `ratio` tokens, as a mean with learned weights."""

    def __init__(self, config: TextConfig, layer: int) -> None:
        super().__init__()
        self.layer, self.ratio = layer, config.compress_ratios[layer]
        self.wkv = Float32Linear(config.hidden_size, config.head_dim)
        self.wgate = Float32Linear(config.hidden_size, config.head_dim) if self.ratio > 1 else None
        self.norm = nn.RMSNorm(config.head_dim, config.rms_norm_eps)

    def forward(self, x: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """The entries that these tokens could complete, and the position of each one's first token."""
        if self.wgate is None:
            return self.norm(self.wkv(x).to(x.dtype)), step.positions
        ratio, first = self.ratio, step.positions[:, :1]
        both = step.after_recent(("group", self.layer), torch.cat([self.wkv(x), self.wgate(x)], 2), ratio - 1)
        positions = first // ratio * ratio + torch.arange(-(-x.shape[1] // ratio) * ratio, device=x.device)
        places = (positions - first + ratio - 1).clamp(max=both.shape[1] - 1)
        values, gates = rows_at(both, places).unflatten(1, (-1, ratio)).chunk(2, 3)
        return self.norm((values * gates.softmax(2)).sum(2).to(x.dtype)), positions[:, ::ratio]


class Indexer(nn.Module):
    def __init__(self, config: TextConfig, layer: int) -> None:
        super().__init__()
        self.config, self.layer, self.ratio = config, layer, config.compress_ratios[layer]
        self.wq_b = nn.Linear(config.q_lora_rank, config.index_n_heads * config.index_head_dim, bias=False)
        self.weights_proj = Float32Linear(config.hidden_size, config.index_n_heads)
        if layer in config.kv_source_layer_ids:
            self.wk = Float32Linear(config.head_dim, config.index_head_dim)
            self.k_norm = nn.RMSNorm(config.index_head_dim, config.rms_norm_eps)

    @torch.no_grad()
    def keys_of(self, entries: Tensor, turns: Tensor) -> Tensor:
        return rounding.to_mxfp4(rotated(self.k_norm(self.wk(entries).to(entries.dtype)), turns))

    def _best_blocks(self, scores: Tensor, visible: Tensor) -> Tensor:
        """The newest block is always among them, though it is not full."""
        size = self.config.candidate_block_size
        best = F.pad(scores, (0, -scores.shape[2] % size), value=-torch.inf).unflatten(2, (-1, size)).amax(3)
        best.masked_fill_(torch.arange(best.shape[2], device=best.device) == (visible - 1) // size, torch.inf)
        blocks = best.topk(min(self.config.candidate_topk_blocks, best.shape[2])).indices
        return torch.zeros_like(best, dtype=torch.bool).scatter_(2, blocks, True)

    @torch.no_grad()
    def forward(self, x: Tensor, latent: Tensor, turns: Tensor, step: Step, shared: Shared) -> Shared:
        """`latent` is the queries' low-rank form."""
        config, source = self.config, self.config.candidate_source_layer_id
        assert shared.keys is not None
        queries = rounding.to_mxfp4(
            rotated(self.wq_b(latent).unflatten(2, (config.index_n_heads, -1)), turns)
        )
        weights, keys = self.weights_proj(x), shared.keys.float()
        places = torch.arange(keys.shape[1], device=x.device)
        chosen, candidates = [], []
        for piece in query_pieces(queries, config.index_n_heads * len(places)):
            scores = torch.einsum("bthd,bnd->bthn", queries[:, piece].float(), keys).relu_()
            scores = torch.einsum("bthn,bth->btn", scores, weights[:, piece])
            visible = (step.positions[:, piece, None] + 1) // self.ratio
            scores.masked_fill_(places >= visible, -torch.inf)
            if self.layer == source:
                candidates.append(self._best_blocks(scores, visible))
            elif shared.candidates is not None:
                is_candidate = shared.candidates[:, piece][..., places // config.candidate_block_size]
                scores.masked_fill_(~is_candidate, -torch.inf)
            best = scores.topk(min(config.index_topk, len(places)))
            chosen.append(best.indices.masked_fill(best.values == -torch.inf, -1))
        shared = shared._replace(chosen=torch.cat(chosen, 1))
        return shared._replace(candidates=torch.cat(candidates, 1)) if candidates else shared
