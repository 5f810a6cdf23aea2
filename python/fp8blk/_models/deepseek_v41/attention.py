"""Attention to a window of recent tokens and to chosen entries. One state is every head's key and value."""

import torch
from torch import Tensor, nn
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4GroupedLinear

from . import rotary, rounding
from .compression import Compressor, Indexer, Shared, query_pieces
from .config import TextConfig
from .history import Step, rows_at
from .rotary import rotated


class Attention(nn.Module):
    def __init__(self, config: TextConfig, layer: int) -> None:
        super().__init__()
        self.config, self.layer, self.ratio = config, layer, config.compress_ratios[layer]
        width, groups = config.num_attention_heads * config.head_dim, config.o_groups
        self.wq_a = nn.Linear(config.hidden_size, config.q_lora_rank, bias=False)
        self.q_norm = nn.RMSNorm(config.q_lora_rank, config.rms_norm_eps)
        self.wq_b = nn.Linear(config.q_lora_rank, width, bias=False)
        self.wkv = nn.Linear(config.hidden_size, config.head_dim, bias=False)
        self.kv_norm = nn.RMSNorm(config.head_dim, config.rms_norm_eps)
        self.wo_a = DeepseekV4GroupedLinear(width // groups, groups * config.o_lora_rank, groups)
        self.wo_b = nn.Linear(groups * config.o_lora_rank, config.hidden_size, bias=False)
        self.attn_sink = nn.Parameter(torch.zeros(config.num_attention_heads, dtype=torch.float32))
        self.compressor = Compressor(config, layer) if layer in config.kv_source_layer_ids else None
        self.indexer = Indexer(config, layer) if layer in config.index_source_layer_ids else None

    def _compressed(self, x: Tensor, step: Step) -> Shared:
        assert self.compressor is not None
        assert self.indexer is not None
        new, positions = self.compressor(x, step)
        turns = rotary.turns(self.config, positions, is_compressed=True)
        return Shared(
            step.all_entries(("entries", self.layer), rounding.to_nvfp4(rotated(new, turns)), self.ratio),
            step.all_entries(("keys", self.layer), self.indexer.keys_of(new, turns), self.ratio),
        )

    def _attend(self, queries: Tensor, recent: Tensor, positions: Tensor, shared: Shared) -> Tensor:
        """`recent` has the states of the queries' own tokens, after the rest of the first one's window."""
        window, results = self.config.sliding_window, []
        back = torch.arange(1 - window, 1, device=queries.device)
        for piece in query_pieces(queries, (window + self.config.index_topk) * self.config.head_dim):
            states = recent[:, piece.start : piece.stop + window - 1].unfold(1, window, 1).mT
            is_absent = positions[:, piece, None] + back < 0
            if shared.entries is not None and shared.chosen is not None:
                states = torch.cat([states, rows_at(shared.entries, shared.chosen[:, piece])], 2)
                is_absent = torch.cat([is_absent, shared.chosen[:, piece] < 0], 2)
            states = states.masked_fill(is_absent[..., None], 0).float()
            logits = queries[:, piece].float() @ states.mT * self.config.head_dim**-0.5
            logits = logits.float().masked_fill(is_absent[:, :, None], -torch.inf)
            sinks = self.attn_sink.float()[:, None].expand(*logits.shape[:3], 1)
            results.append((torch.cat([logits, sinks], 3).softmax(3)[..., :-1] @ states).to(queries.dtype))
        return torch.cat(results, 1)

    def forward(self, x: Tensor, step: Step, shared: Shared) -> tuple[Tensor, Shared]:
        config = self.config
        turns = rotary.turns(config, step.positions, is_compressed=self.ratio > 0)
        latent = self.q_norm(self.wq_a(x))
        queries = rotated(self.wq_b(latent).unflatten(2, (-1, config.head_dim)), turns)
        own = rounding.to_mxfp8(rotated(self.kv_norm(self.wkv(x)), turns))
        recent = step.after_recent(("window", self.layer), own, config.sliding_window - 1)
        if self.compressor is not None:
            shared = self._compressed(x, step)
        if self.indexer is not None:
            shared = self.indexer(x, latent, turns, step, shared)
        heads = self._attend(queries, recent, step.positions, shared if self.ratio else Shared())
        # The values were turned along with the keys, which this undoes.
        groups = rotated(heads, turns.conj()).view(*x.shape[:2], config.o_groups, -1)
        return self.wo_b(self.wo_a(groups).flatten(2)), shared
