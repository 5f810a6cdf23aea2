"""Rotary positions. transformers' own would follow a cast of the model, and round their frequencies."""

import math

import torch
from torch import Tensor

from .config import TextConfig


def turns(config: TextConfig, positions: Tensor, is_compressed: bool) -> Tensor:
    """Complex `[..., qk_rope_head_dim / 2]`. Layers with compressed entries have their own base, and YaRN."""
    size, base = config.qk_rope_head_dim, config.compress_rope_theta if is_compressed else config.rope_theta
    pairs = torch.arange(size // 2, dtype=torch.float32, device=positions.device)
    frequencies = 1 / base ** (2 * pairs / size)
    if is_compressed and config.rope_kind == "yarn":
        yarn = config.rope_scaling or {}
        fast, slow = (
            size / 2 * math.log(yarn["original_max_position_embeddings"] / (math.tau * rounds), base)
            for rounds in (yarn.get("beta_fast", 32), yarn.get("beta_slow", 1))
        )
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), size - 1)
        share = ((pairs - first) / max(last - first, 1e-3)).clamp(0, 1)
        frequencies = frequencies / yarn["factor"] * share + frequencies * (1 - share)
    angles = positions[..., None] * frequencies
    return torch.polar(torch.ones_like(angles), angles)


def rotated(x: Tensor, by: Tensor) -> Tensor:
    """Turns the last pairs of neighbours in `[B, T, D]` or `[B, T, heads, D]`."""
    plain, pairs = x.split([x.shape[-1] - 2 * by.shape[-1], 2 * by.shape[-1]], -1)
    numbers = torch.view_as_complex(pairs.float().unflatten(-1, (-1, 2)).contiguous())
    numbers = numbers * (by[:, :, None] if x.dim() == 4 else by)
    return torch.cat([plain, torch.view_as_real(numbers).flatten(-2).to(x.dtype)], -1)
