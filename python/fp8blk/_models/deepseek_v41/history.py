"""What the model keeps of earlier tokens, and how one forward pass reads that and adds to it.

Everything goes by a token's position among its own sequence's tokens, so padding may be anywhere.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer


def rows_at(states: Tensor, places: Tensor) -> Tensor:
    """`[B, ..., D]`, from `states` `[B, L, D]` and each sequence's own `places` `[B, ...]`."""
    sequences = torch.arange(len(states), device=states.device).view(-1, *[1] * (places.dim() - 1))
    return states[sequences, places.to(states.device)]


class History(DynamicLayer):
    """The one layer of the model's cache.

    Attributes:
        columns: how long the batch is so far, with its padding.
        lengths: each sequence's tokens so far.
        recent: states `[B, L, D]` of each sequence's last tokens, and how many of them the next token needs.
        entries: states `[B, L, D]` from each sequence's start.
        record_past: whether `recent` keeps enough for `crop`. transformers sets it.
    """

    def __init__(self, record_past: bool = False) -> None:
        super().__init__()
        self.record_past = record_past
        self.reset()

    @classmethod
    def of(cls, cache: Any) -> "History":
        """An empty `DynamicCache`, as `generate` makes it, gets one in the place of its layers."""
        if cache.layers and isinstance(cache.layers[0], cls):
            return cache.layers[0]
        if not isinstance(cache, DynamicCache) or cache.offloading or cache.get_seq_length():
            raise ValueError(
                "fp8blk: DeepSeek V4.1 takes its own cache or an empty DynamicCache, got "
                f"{'an offloaded ' if cache.offloading else 'another '}{type(cache).__name__}; "
                "leave out cache_implementation"
            )
        history = cls(any(getattr(layer, "record_past", False) for layer in cache.layers))
        cache.layers[:] = [history]
        return history

    def reset(self) -> None:
        self.columns, self.lengths = 0, torch.zeros(0, dtype=torch.int64, device="cpu")
        self.recent: dict[Hashable, tuple[Tensor, int]] = {}
        self.entries: dict[Hashable, Tensor] = {}

    def get_seq_length(self) -> int:
        return self.columns

    def activate_past_recording(self, **_: Any) -> None:
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        """Entries stay, since no token sees those past its position, and new ones overwrite them."""
        count = -int(tokens_to_remove)
        if count < 0 or any(states.shape[1] - count < needed for states, needed in self.recent.values()):
            raise ValueError(
                f"fp8blk: cannot crop DeepSeek V4.1's cache by {tokens_to_remove}, expected minus a number "
                "of tokens that it has seen since activate_past_recording or the last crop"
            )
        for key, (states, needed) in self.recent.items():
            self.recent[key] = states.narrow(1, states.shape[1] - count - needed, needed), needed
        self.columns, self.lengths = self.columns - count, self.lengths - count

    def _rearrange(self, change: Callable[[Tensor], Tensor]) -> None:
        if self.columns:
            self.lengths = change(self.lengths)
            self.recent = {key: (change(states), needed) for key, (states, needed) in self.recent.items()}
            self.entries = {key: change(states) for key, states in self.entries.items()}

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._rearrange(lambda states: states.repeat_interleave(repeats, 0))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._rearrange(lambda states: states[torch.as_tensor(indices, device=states.device)])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)


class Step(NamedTuple):
    """One forward pass, in which each sequence's tokens come before its padding.

    Attributes:
        positions: `[B, T]`. They count on through the padding.
        counts: `[B, 1]`, the tokens that are not padding.
        longest: no sequence was longer than this before the pass.
    """

    positions: Tensor
    counts: Tensor
    longest: int
    history: History | None

    def after_recent(self, key: Hashable, new: Tensor, needed: int, fill: int = 0) -> Tensor:
        """`[B, needed + T, D]`: the states of the tokens before these, or `fill`, and then `new`."""
        if self.history is None:
            return F.pad(new, (0, 0, needed, 0), value=fill)
        if key in self.history.recent:
            joined = torch.cat([self.history.recent[key][0], new], 1)
        else:
            joined = F.pad(new, (0, 0, needed, 0), value=fill)
        kept = joined.shape[1] if self.history.record_past else needed
        ends = self.counts.to(new.device) + joined.shape[1] - new.shape[1]
        places = ends + torch.arange(-kept, 0, device=new.device)
        self.history.recent[key] = rows_at(joined, places.clamp(min=0)), needed
        return joined[:, -needed - new.shape[1] :]

    def all_entries(self, key: Hashable, new: Tensor, ratio: int) -> Tensor:
        """The entries so far, with `new` from the first that was incomplete."""
        if self.history is None:
            return new
        old = self.history.entries.get(key, new[:, :0])
        places = self.positions[:, :1] // ratio + torch.arange(new.shape[1], device=new.device)
        room = F.pad(old, (0, 0, 0, self.longest // ratio + new.shape[1] - old.shape[1]))
        self.history.entries[key] = room.scatter_(1, places[..., None].expand_as(new), new)
        return room
