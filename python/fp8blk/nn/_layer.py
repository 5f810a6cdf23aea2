"""What the layers share: codes and scales that no cast and no `load_state_dict` can round."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .. import _scales
from .._ops import expectations as expect
from .._ops.weights import quantize_weight

CODES = torch.float8_e4m3fn

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor: Tensor) -> Tensor:
    """The same memory as integers, which every op takes and no cast of a module touches."""
    return tensor.detach().view(_INTEGERS[tensor.element_size()])


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach(), requires_grad=False)


@contextlib.contextmanager
def refusing_as(owner: str) -> Iterator[None]:
    try:
        yield
    except expect.Refusal as reason:
        raise ValueError(f"{owner}: {reason}") from None


def check_recipe(owner: str, block_size: Sequence[int], scale_format: str) -> None:
    with refusing_as(owner):
        expect.block_size(block_size)
        expect.choice("scale_format", scale_format, _scales.FORMATS)


def quantize_for_storage(w: Tensor, block_size: Sequence[int], scale_format: str) -> tuple[Tensor, Tensor]:
    """`quantize_weight`, but with UE8M0 scales as checkpoints hold them: one exponent byte a block."""
    if scale_format != "ue8m0":
        return quantize_weight(w.detach(), block_size, scale_format=scale_format)
    codes, scales = quantize_weight(w.detach(), block_size, scale_format="pow2")
    return codes, _scales.to_exponents(scales)


class QuantizedLayer(nn.Module):
    _WEIGHTS: ClassVar[tuple[str, ...]]
    """The names of the codes. Each has scales named `<name>_scale_inv`."""
    _INPUT_SCALES: ClassVar[tuple[str, ...]]
    """The names of the static activation scales, which are None in most layers."""
    _is_shard = False
    """Whether `fp8blk.parallel` has left this layer with one rank's share."""

    def __init__(self, block_size: Sequence[int], scale_format: str) -> None:
        super().__init__()
        check_recipe(f"fp8blk.nn.{type(self).__name__}", block_size, scale_format)
        self.block_size = (block_size[0], block_size[1])
        self.scale_format = scale_format
        for name in self._INPUT_SCALES:
            self.register_parameter(name, None)

    def _add_zero_weight(
        self, name: str, shape: Sequence[int], block_size: Sequence[int], device: torch.device | str | None
    ) -> None:
        ones = torch.ones(_scales.weight_shape(shape, block_size, False), dtype=torch.float32, device=device)
        setattr(self, name, frozen(torch.zeros(shape, dtype=CODES, device=device)))
        scales = _scales.to_exponents(ones) if self.scale_format == "ue8m0" else ones
        setattr(self, f"{name}_scale_inv", frozen(scales))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        exact = {id(parameter) for name, parameter in self._parameters.items() if name != "bias"}

        def without_casting(tensor: Tensor) -> Tensor:
            if id(tensor) not in exact:
                return fn(tensor)
            result = fn(bits(tensor))
            # Module.type() alone casts integers too.
            return (
                result.view(tensor.dtype) if result.dtype == bits(tensor).dtype else tensor.to(result.device)
            )

        return super()._apply(without_casting, recurse)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for name in self._WEIGHTS:
            key, own_scales = prefix + name, getattr(self, f"{name}_scale_inv")
            if f"{key}_scale" in state_dict and f"{key}_scale_inv" not in state_dict:
                state_dict[f"{key}_scale_inv"] = state_dict.pop(f"{key}_scale")
            codes, scales = state_dict.get(key), state_dict.get(f"{key}_scale_inv")
            try:
                if codes is not None:
                    remedy = "load unquantized weights first, and then call fp8blk.convert"
                    expect.dtype(key, codes, (CODES,), remedy)
                if scales is not None:
                    expect.unpacked_weight_scales(f"{key}_scale_inv", scales)
            except expect.Refusal as reason:
                error_msgs.append(str(reason))
                return
            # Copying into another dtype would round a scale, or read an exponent byte as a number.
            if scales is not None and scales.dtype != own_scales.dtype and scales.shape == own_scales.shape:
                setattr(self, f"{name}_scale_inv", frozen(torch.empty_like(own_scales, dtype=scales.dtype)))
        for name in self._INPUT_SCALES:
            if (scale := state_dict.get(prefix + name)) is not None:
                device = getattr(self, self._WEIGHTS[0]).device
                setattr(self, name, frozen(torch.empty_like(scale, device=device)))
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
