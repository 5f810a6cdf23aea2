"""A host's weights in fine blocks, shifted to the wide blocks that multiply faster.

The codes are shifted where they lie, and the host's scales are overwritten with the shared ones, repeated. So
the layer still holds a right weight in the checkpoint's recipe, for whatever else in the host reads it. What
gives the checkpoint's own bytes back is kept in host memory.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _preparation
from .._scales import EXPONENT_BYTES
from ._plugins import PREPARE_SWITCH, is_on

PLAIN_LOAD_FORMATS = (
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"),
    *("pt", "npcache", "mistral", "dummy"),
)
"""Other loaders may process a layer first and fill its memory afterwards, unseen."""

_ATTRIBUTE = "fp8blk_prepared"


def scales_name(layer: Any, name: str) -> str:
    """That of the scales of the layer's weight `name`."""
    return f"{name}_scale" if getattr(layer, f"{name}_scale_inv", None) is None else f"{name}_scale_inv"


def _weights(layer: Any, names: Sequence[str]) -> list[tuple[Tensor, Tensor]]:
    return [(getattr(layer, name).data, getattr(layer, scales_name(layer, name)).data) for name in names]


def _repeat_into(fine: Tensor, wide: Tensor, repeats: Sequence[int]) -> None:
    if fine.dtype in EXPONENT_BYTES:
        fine, wide = fine.view(torch.uint8), (wide.view(torch.int32) >> 23).to(torch.uint8)
    repeated = wide.repeat_interleave(repeats[0], -2).repeat_interleave(repeats[1], -1)
    fine.copy_(repeated[..., : fine.shape[-2], : fine.shape[-1]])


class Prepared:
    """The wide blocks of a layer's weights. Their size and their scales' addresses last as CUDA graphs do."""

    _is_stale: bool
    """Whether the layer holds loaded bytes that are yet to be shifted."""

    def __init__(
        self, layer: Any, names: Sequence[str], given_block_size: Sequence[int], block_size: tuple[int, int]
    ) -> None:
        self._layer, self._names = layer, names
        self._given_block_size, self.block_size = given_block_size, block_size
        with torch.inference_mode(False):  # a reload writes into them
            self._scales = [_preparation.empty_scales(q, block_size) for q, _ in _weights(layer, names)]
        self._shift()
        for name in names:
            self._watch(getattr(layer, name))
            self._watch(getattr(layer, scales_name(layer, name)))
        layer.register_state_dict_post_hook(_give_originals)
        layer.register_load_state_dict_pre_hook(_before_loading)
        layer.register_load_state_dict_post_hook(_after_loading)

    def _watch(self, parameter: Any) -> None:
        name = "_weight_loader" if hasattr(parameter, "_weight_loader") else "weight_loader"
        load: Callable[..., Any] | None = getattr(parameter, name, None)
        if load is None:
            return

        @functools.wraps(load)
        def load_and_mark(*args: Any, **kwargs: Any) -> Any:
            self._mark_stale()
            return load(*args, **kwargs)

        setattr(parameter, name, load_and_mark)

    def _mark_stale(self) -> None:
        if not self._is_stale:
            self._is_stale = True
            for scales in self._scales:  # a graph that is replayed meanwhile must not seem to work
                scales.fill_(torch.nan)

    def _shift(self) -> None:
        sizes = (self._given_block_size, self.block_size)
        self._originals = []
        for (codes, fine), wide in zip(_weights(self._layer, self._names), self._scales, strict=True):
            changes = _preparation.shift(codes, fine, *sizes, out=(codes, wide)).changes
            kept = _preparation.Changes(changes.places.cpu(), changes.codes.cpu())
            self._originals.append((fine.to("cpu", copy=True), kept))
            _repeat_into(fine, wide, [new // old for old, new in zip(*sizes, strict=True)])
        self._is_stale = False

    def originals(self, *, in_place: bool = False) -> Iterator[tuple[str, Tensor]]:
        """The codes and scales that were loaded, by name. Copies are in host memory, as the GPU's is full."""
        if self._is_stale:
            return
        weights = _weights(self._layer, self._names)
        for name, (codes, fine), wide, (old, changes) in zip(
            self._names, weights, self._scales, self._originals, strict=True
        ):
            out = codes if in_place else torch.empty_like(codes, device="cpu")
            old_weight = old.to(codes.device), self._given_block_size, changes
            yield name, _preparation.unshift(codes, wide, self.block_size, *old_weight, out=out)
            yield scales_name(self._layer, name), fine.copy_(old) if in_place else old.clone()

    def restore(self) -> None:
        """Puts the loaded bytes back, so that a reload may write only some of them."""
        list(self.originals(in_place=True))
        self._mark_stale()

    def refresh(self) -> None:
        sizes = (self._given_block_size, self.block_size)
        if not all(
            _preparation.keeps_bound(*weight, *sizes) for weight in _weights(self._layer, self._names)
        ):
            raise ValueError(
                f"fp8blk: this layer's first weights were prepared in blocks of {self.block_size}, in which "
                "the reloaded ones would lose precision; "
                f"restart on the new checkpoint, or with {PREPARE_SWITCH}=0"
            )
        self._shift()

    def scales(self) -> list[Tensor]:
        if self._is_stale:
            self.refresh()
        return self._scales


def _give_originals(layer: Any, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    state.update({prefix + name: tensor for name, tensor in getattr(layer, _ATTRIBUTE).originals()})


def _before_loading(layer: Any, *_: Any) -> None:
    getattr(layer, _ATTRIBUTE).restore()


def _after_loading(layer: Any, _: Any) -> None:
    getattr(layer, _ATTRIBUTE).refresh()


def _wide_blocks(weights: list[tuple[Tensor, Tensor]], block_size: Sequence[int]) -> tuple[int, int] | None:
    # float16 could not hold every shared scale.
    if not all(_preparation.are_powers_of_two(s) and s.dtype != torch.float16 for _, s in weights):
        return None
    to = _preparation.choose_block_size(weights, block_size, keeps_changes=True)
    return to if to and to[0] % block_size[0] == 0 else None


def prepare(
    layer: Any, names: Sequence[str], block_size: Sequence[int], is_allowed: Callable[[], bool]
) -> Prepared | None:
    """Call it after each load, with the names of the codes. The first decides whether they are prepared."""
    if not hasattr(layer, _ATTRIBUTE):
        is_wanted = is_on(PREPARE_SWITCH, default=True) and is_allowed()
        to = _wide_blocks(_weights(layer, names), block_size) if is_wanted else None
        setattr(layer, _ATTRIBUTE, to and Prepared(layer, names, block_size, to))
    elif prepared := prepared_of(layer):
        prepared.refresh()
    return prepared_of(layer)


def prepared_of(layer: Any) -> Prepared | None:
    return getattr(layer, _ATTRIBUTE, None)


def all_prepared(model: Any) -> list[Prepared]:
    return [prepared for layer in model.modules() if (prepared := vars(layer).get(_ATTRIBUTE))]
