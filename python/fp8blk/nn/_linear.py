from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._ops import expectations as expect
from .._ops.gemm import linear
from ._layer import QuantizedLayer, frozen, quantize_for_storage, refusing_as


class Linear(QuantizedLayer):
    """`torch.nn.Linear` with an FP8 weight, for inference. It quantizes its input and gives the same dtype.

    A new layer holds zeros: fill it with `load_state_dict`, or make one with `from_float` or
    `from_quantized`. Casts such as `.half()` change only the bias.

    Args:
        device, dtype: as for `torch.nn.Linear`. The dtype is the bias's.
        block_size, scale_format: as for `fp8blk.linear`.

    Attributes:
        weight: codes `[out_features, in_features]`.
        weight_scale_inv: one scale a block. Despite the usual name, it multiplies.
        input_scale: a static scale for the input, or None.
    """

    _WEIGHTS = ("weight",)
    _INPUT_SCALES = ("input_scale",)

    weight: Tensor
    weight_scale_inv: Tensor
    bias: Tensor | None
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
        self._add_zero_weight("weight", (out_features, in_features), block_size, device)
        zeros = frozen(torch.zeros(out_features, device=device, dtype=dtype)) if bias else None
        self.register_parameter("bias", zeros)

    @classmethod
    def from_float(
        cls, layer: nn.Linear, *, block_size: Sequence[int] = (128, 128), scale_format: str = "fp32"
    ) -> "Linear":
        """Quantize a layer's weight on its device. The bias is shared with it."""
        codes, scales = quantize_for_storage(layer.weight, block_size, scale_format)
        return cls.from_quantized(codes, scales, layer.bias, block_size=block_size, scale_format=scale_format)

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
        """Wrap the arguments of `fp8blk.linear`, without a copy. The scales are not packed."""
        with refusing_as("fp8blk.nn.Linear"):
            expect.codes("w", w, "quantize_weight")
            expect.dims("w", w, "[N, K]")
            layer = cls(w.shape[1], len(w), False, "meta", block_size=block_size, scale_format=scale_format)
            expect.unpacked_weight_scales("w_scales", w_scales)
            expect.weight_scales("w_scales", w_scales, "w", w, block_size)
        layer.weight, layer.weight_scale_inv = frozen(w), frozen(w_scales)
        layer.bias = None if bias is None else frozen(bias)
        layer.input_scale = None if input_scale is None else frozen(input_scale)
        return layer

    def forward(self, x: Tensor) -> Tensor:
        return linear(
            x,
            self.weight,
            self.weight_scale_inv,
            self.bias,
            block_size=self.block_size,
            scale_format=self.scale_format if self.input_scale is None else "fp32",
            input_scale=self.input_scale,
        )

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, block_size={self.block_size}, scale_format={self.scale_format!r}"
        )
