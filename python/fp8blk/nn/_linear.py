from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _formats
from .._ops import expectations as expect
from .._ops.gemm import linear
from ._layer import QuantizedLayer, in_plain_dtype, quantize_for_storage, refusing_as


def autocast(x: Tensor) -> Tensor:
    """`x` as `torch.autocast` hands it to a matrix product."""
    device_type = "cuda" if x.is_cuda else "cpu"
    return x.to(torch.get_autocast_dtype(device_type)) if torch.is_autocast_enabled(device_type) else x


class Linear(QuantizedLayer, nn.Linear):
    """`torch.nn.Linear` with a frozen FP8 or MXFP4 weight. It quantizes its input, and follows autocast.

    A new layer holds zeros: fill it with `load_state_dict`, or make one with `from_float` or
    `from_quantized`. Casts such as `.half()` change only the bias.

    Args:
        device, dtype: as for `torch.nn.Linear`. The dtype is the bias's.
        block_size, scale_format: as for `fp8blk.linear`.

    Attributes:
        weight: codes `[out_features, in_features]`, or for MXFP4 half as many bytes.
        weight_scale_inv: one scale a block. Despite the usual name, it multiplies.
        input_scale: a static scale for the input, or None.
    """

    _WEIGHTS = ("weight",)
    _INPUT_SCALES = ("input_scale",)
    _BIASES = ("bias",)

    weight_scale_inv: Tensor
    input_scale: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        block_size: Sequence[int] = (128, 128),
        scale_format: str = "fp32",
    ) -> None:
        super().__init__(block_size, scale_format)
        self.in_features, self.out_features = in_features, out_features
        self._add_zero_weight("weight", (out_features, in_features), device)
        self._hold("bias", torch.zeros(out_features, device=device, dtype=dtype) if bias else None)
        self.compute_dtype = dtype or self.compute_dtype

    @classmethod
    def from_float(
        cls, layer: nn.Linear, *, block_size: Sequence[int] = (128, 128), scale_format: str = "fp32"
    ) -> "Linear":
        """Quantize a layer's weight on its device. The bias is shared with it."""
        codes, scales = quantize_for_storage(layer.weight, block_size, scale_format)
        new = cls.from_quantized(codes, scales, layer.bias, block_size=block_size, scale_format=scale_format)
        new.compute_dtype = layer.weight.dtype
        return new

    @classmethod
    def from_quantized(
        cls,
        w: Tensor,
        w_scales: Tensor,
        bias: Tensor | None = None,
        *,
        block_size: Sequence[int] = (128, 128),
        scale_format: str = "fp32",
        input_scale: Tensor | None = None,
    ) -> "Linear":
        """Wrap the arguments of `fp8blk.linear`, with unpacked scales. Only preparing copies them."""
        with refusing_as("fp8blk.nn.Linear"):
            expect.weight_codes("w", w)
            expect.dims("w", w, "[N, K]")
            n, k = _formats.weight_shape(w)
            layer = cls(k, n, False, "meta", block_size=block_size, scale_format=scale_format)
            expect.unpacked_weight_scales("w_scales", w_scales)
            expect.weight_scales("w_scales", w_scales, "w", w, block_size)
        layer._hold("bias", bias)
        layer._hold("input_scale", input_scale)
        layer._assign({"weight": in_plain_dtype(w), "weight_scale_inv": w_scales})
        return layer

    def reset_parameters(self) -> None:
        """Does nothing: codes are loaded, and never drawn at random."""

    def forward(self, x: Tensor) -> Tensor:
        return self._multiply(x, self.weight, self.weight_scale_inv, self.bias)

    def _multiply(self, x: Tensor, w: Tensor, w_scales: Tensor, bias: Tensor | None) -> Tensor:
        if x.is_cuda:
            self._note_capture()
        input_scale = self.input_scale
        return linear(
            autocast(x),
            w,
            w_scales,
            bias,
            block_size=self._shifted_block or self.block_size,
            scale_format=self.scale_format if input_scale is None else "fp32",
            input_scale=input_scale,
        )

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, block_size={self.block_size}, scale_format={self.scale_format!r}"
        )


class GroupedLinear(Linear):
    """Equal runs of the weight's rows have inputs of their own: `[..., G, K]` gives `[..., G, N / G]`."""

    def forward(self, x: Tensor) -> Tensor:
        groups, scales = x.shape[-2], self.weight_scale_inv
        rows, bn = self.out_features // groups, (self._shifted_block or self.block_size)[0]
        if bn == -1:
            scales = scales.expand(groups, 1, -1)
        elif rows % bn == 0:
            scales = scales.unflatten(0, (groups, -1))
        else:  # blocks lie across the groups, so each input meets the whole weight
            y = super().forward(x).unflatten(-1, (groups, rows))
            return y.diagonal(dim1=-3, dim2=-2).movedim(-1, -2)
        bias = None if self.bias is None else self.bias.view(groups, rows)
        w = self.weight.unflatten(0, (groups, rows))
        return self._multiply(x.reshape(-1, *x.shape[-2:]), w, scales, bias).view(*x.shape[:-1], rows)


class ReadLinear(Linear):
    """For a parent that reads `weight` itself: that gives the dequantized values, made anew each time."""

    shows_transposed = False

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        held = self._held("weight")
        if held.dtype not in _formats.DTYPES:  # peft is working on the values
            return held
        values = self._dequantized("weight", self.compute_dtype)
        return values.T if self.shows_transposed else values

    def forward(self, x: Tensor) -> Tensor:
        return self._multiply(x, self._held("weight"), self.weight_scale_inv, self.bias)

    def __setattr__(self, name: str, value: Any) -> None:
        # peft gives a layer its own weight back when it unloads an adapter.
        if name != "weight" or isinstance(value, nn.Parameter) or not torch.equal(value, self.weight):
            super().__setattr__(name, value)
