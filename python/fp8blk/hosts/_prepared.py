"""A host's weights in fine blocks, shifted to the wide blocks that multiply faster.

The codes are shifted where they lie, and the host's scales are overwritten with the shared ones, repeated. So
the layer still holds a right weight in the checkpoint's recipe, for whatever else in the host reads it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _preparation
from .._scales import EXPONENT_BYTES
from ._plugins import PREPARE_SWITCH, is_on

Weights = Sequence[tuple[Tensor, Tensor]]
_ATTRIBUTE = "fp8blk_prepared"
NO_ONLINE_UPDATES = (
    "fp8blk has prepared this model's weights, and an update that comes in parts would leave them "
    f"inconsistent; restart with {PREPARE_SWITCH}=0"
)


def _repeat_into(fine: Tensor, wide: Tensor, repeats: Sequence[int]) -> None:
    if fine.dtype in EXPONENT_BYTES:
        fine, wide = fine.view(torch.uint8), (wide.view(torch.int32) >> 23).to(torch.uint8)
    repeated = wide.repeat_interleave(repeats[0], -2).repeat_interleave(repeats[1], -1)
    fine.copy_(repeated[..., : fine.shape[-2], : fine.shape[-1]])


class Prepared:
    """The wide blocks of a layer's weights. Their size and their scales' addresses last as CUDA graphs do."""

    def __init__(
        self, weights: Weights, given_block_size: Sequence[int], block_size: tuple[int, int]
    ) -> None:
        self._weights, self._given_block_size, self.block_size = weights, given_block_size, block_size
        self._scales: list[Tensor] = []
        self._is_stale = False
        self._shift(weights)
        for parameter in (tensor for weight in weights for tensor in weight):
            self._watch(parameter)

    def _watch(self, parameter: Any) -> None:
        name = "_weight_loader" if hasattr(parameter, "_weight_loader") else "weight_loader"
        load: Callable[..., Any] | None = getattr(parameter, name, None)
        if load is None:
            return

        @functools.wraps(load)
        def load_and_mark(*args: Any, **kwargs: Any) -> Any:
            if not self._is_stale:
                self._is_stale = True
                for scales in self._scales:  # a graph that is replayed meanwhile must not seem to work
                    scales.fill_(torch.nan)
            return load(*args, **kwargs)

        setattr(parameter, name, load_and_mark)

    @torch.no_grad()
    def _shift(self, weights: Weights) -> None:
        sizes = (self._given_block_size, self.block_size)
        for index, (codes, fine) in enumerate((codes.data, fine.data) for codes, fine in weights):
            if index == len(self._scales):
                with torch.inference_mode(False):  # a reload writes into it
                    self._scales.append(_preparation.empty_scales(codes, self.block_size))
            _preparation.shift(codes, fine, *sizes, out=(codes, self._scales[index]))
            _repeat_into(fine, self._scales[index], [new // old for old, new in zip(*sizes, strict=True)])

    def refresh(self, weights: Weights | None = None) -> None:
        weights = weights or self._weights
        if not all(
            _preparation.keeps_bound(*weight, self._given_block_size, self.block_size) for weight in weights
        ):
            raise ValueError(
                f"fp8blk: this layer's first weights were prepared in blocks of {self.block_size}, in which "
                "the reloaded ones would lose precision; "
                f"restart on the new checkpoint, or with {PREPARE_SWITCH}=0"
            )
        self._shift(weights)
        self._is_stale = False

    def scales(self) -> list[Tensor]:
        if self._is_stale:
            self.refresh()
        return self._scales


def _are_powers_of_two(scales: Tensor) -> bool:
    """And in a dtype that holds any other, as it will have to hold the shared ones."""
    if scales.dtype in (torch.float32, torch.bfloat16):
        return bool((scales.float().frexp().mantissa == 0.5).all())
    return scales.dtype in EXPONENT_BYTES


def _wide_blocks(weights: Weights, block_size: Sequence[int]) -> tuple[int, int] | None:
    # Other scales can be shared only by chance, on which a reload could not count.
    if not all(_are_powers_of_two(scales.data) for _, scales in weights):
        return None
    to = _preparation.choose_block_size([(codes.data, scales.data) for codes, scales in weights], block_size)
    return to if to and to[0] % block_size[0] == 0 else None


def prepare(layer: Any, weights: Weights, block_size: Sequence[int]) -> Prepared | None:
    """Call it after each load, with the layer's parameters. The first decides whether they are prepared."""
    if not hasattr(layer, _ATTRIBUTE):
        to = _wide_blocks(weights, block_size) if is_on(PREPARE_SWITCH, default=True) else None
        setattr(layer, _ATTRIBUTE, to and Prepared(weights, block_size, to))
    elif prepared := prepared_of(layer):
        prepared.refresh(weights)
    return prepared_of(layer)


def prepared_of(layer: Any) -> Prepared | None:
    return getattr(layer, _ATTRIBUTE, None)
