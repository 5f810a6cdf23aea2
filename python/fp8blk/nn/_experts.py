from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _activation, _formats
from .._backends.reference.fused_quantizers import activate
from .._ops import expectations as expect
from .._ops.activation import check_activation
from .._ops.moe import moe
from . import _expert_scales, _expert_steps
from ._layer import QuantizedLayer, in_plain_dtype, quantize_for_storage, refusing_as
from ._linear import autocast

Activation = str | Callable[[Tensor], Tensor]

FUSED_GROUP_SIZES = (32, 64, 128, -1)
"""What `moe` takes on CUDA."""


class Experts(QuantizedLayer):
    """The MLPs of a mixture of experts, with frozen FP8 or MXFP4 weights.

    It is called as transformers calls its experts, and runs `fp8blk.moe`. Recipes and activations that `moe`
    lacks run as two `grouped_gemm`s. A new layer holds zeros. Casts such as `.half()` change only the biases.

    Args:
        block_size, scale_format: as for `fp8blk.linear`. Gate and up are quantized apart, so the scales are
            held for blocks of `gcd(bn, intermediate_size)` rows.
        activation: one of `fp8blk.moe`'s, or a function from `[..., gate | up]` to `[..., I]`.
        swiglu_limit, swiglu_alpha, swiglu_beta: as for `fp8blk.moe`.
        gated: whether there is a gate beside the up projection. By default there is, except with "relu2".
        bias, dtype: whether both projections have a bias, and its dtype.

    Attributes:
        gate_up_proj, gate_up_proj_scale_inv: codes `[E, 2I, H]`, gate first, and their scales. Without a gate
            they are `[E, I, H]`, and every name has `up_proj` in place of `gate_up_proj`.
        down_proj, down_proj_scale_inv: codes `[E, H, I]` and their scales.
        gate_up_proj_bias, down_proj_bias: `[E, 2I]` and `[E, H]`, or None.
        gate_up_proj_activation_scale, down_proj_activation_scale: static input scales `[E]`, or None.
    """

    _WEIGHTS: tuple[str, ...] = ("gate_up_proj", "down_proj")
    _INPUT_SCALES: tuple[str, ...] = ("gate_up_proj_activation_scale", "down_proj_activation_scale")
    _BIASES: tuple[str, ...] = ("gate_up_proj_bias", "down_proj_bias")

    gate_up_proj: Tensor
    gate_up_proj_scale_inv: Tensor
    gate_up_proj_activation_scale: Tensor | None
    down_proj: Tensor
    down_proj_scale_inv: Tensor
    down_proj_activation_scale: Tensor | None

    after_down: Callable[[Tensor, Tensor], Tensor] | None = None
    """Maps each slot's output, with its expert's id, before the routing weight. Some models norm it there."""

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        device: torch.device | str | None = None,
        *,
        block_size: Sequence[int] = (128, 128),
        scale_format: str = "fp32",
        activation: Activation = "silu",
        swiglu_limit: float | None = None,
        swiglu_alpha: float = 1.0,
        swiglu_beta: float = 0.0,
        gated: bool | None = None,
        bias: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.gated = _is_gated(activation, gated, swiglu_limit, swiglu_alpha, swiglu_beta)
        if not self.gated:
            self._WEIGHTS, self._INPUT_SCALES, self._BIASES = (
                tuple(name.removeprefix("gate_") for name in names)
                for names in (self._WEIGHTS, self._INPUT_SCALES, self._BIASES)
            )
        super().__init__(block_size, scale_format)
        self.num_experts, self.hidden_size = num_experts, hidden_size
        self.intermediate_size, self.activation = intermediate_size, activation
        self.swiglu_limit, self.swiglu_alpha, self.swiglu_beta = swiglu_limit, swiglu_alpha, swiglu_beta
        self.compute_dtype = dtype or self.compute_dtype
        rows = 2 * intermediate_size if self.gated else intermediate_size
        shapes = (num_experts, rows, hidden_size), (num_experts, hidden_size, intermediate_size)
        for name, shape in zip(self._WEIGHTS, shapes, strict=True):
            self._add_zero_weight(name, shape, device)
            self._hold(f"{name}_bias", torch.zeros(shape[:2], device=device, dtype=dtype) if bias else None)

    @property
    def _block(self) -> tuple[int, int]:
        bn, bk = self.block_size
        return _expert_scales.common_height(self.intermediate_size, bn) if self.gated else bn, bk

    @classmethod
    def from_float(
        cls,
        w13: Tensor,
        w2: Tensor,
        *,
        block_size: Sequence[int] = (128, 128),
        scale_format: str = "fp32",
        **keywords: Any,
    ) -> "Experts":
        """Quantize `w13` `[E, 2I, H]`, gate first, and `w2` `[E, H, I]` on their device.

        The other keywords are those of `from_quantized`.
        """
        gated = _is_gated(keywords.get("activation", "silu"), keywords.get("gated"))
        with refusing_as("fp8blk.nn.Experts"):
            expect.dims("w2", w2, "[E, H, I]")
            expect.shape("w13", w13, *_first_shape(w2.shape, gated), w2=w2.shape)
        quantize_first = _expert_scales.quantize_gate_up if gated else quantize_for_storage
        layer = cls.from_quantized(
            *quantize_first(w13, block_size, scale_format),
            *quantize_for_storage(w2, block_size, scale_format),
            block_size=block_size,
            scale_format=scale_format,
            **keywords,
        )
        layer.compute_dtype = w2.dtype
        return layer

    @classmethod
    def from_quantized(
        cls,
        w13: Tensor,
        w13_scales: Tensor,
        w2: Tensor,
        w2_scales: Tensor,
        *,
        block_size: Sequence[int] = (128, 128),
        w13_bias: Tensor | None = None,
        w2_bias: Tensor | None = None,
        **keywords: Any,
    ) -> "Experts":
        """Wrap the weights of `fp8blk.moe`, with unpacked scales. Only codes that are prepared are copied.

        The other keywords are the constructor's, from `scale_format` to `gated`.
        """
        with refusing_as("fp8blk.nn.Experts"):
            expect.weight_codes("w2", w2)
            expect.dims("w2", w2, "[E, H, I]")
            expect.same_format("w13", w13, "w2", w2)
            experts, hidden, inner = shape = _formats.weight_shape(w2)
            layer = cls(experts, hidden, inner, "meta", block_size=block_size, **keywords)
            expect.weight_shape("w13", w13, *_first_shape(shape, layer.gated), w2=shape)
            operands = ("w13", w13, w13_scales, w13_bias), ("w2", w2, w2_scales, w2_bias)
            tensors: dict[str, Tensor] = {}
            for name, (argument, codes, scales, bias) in zip(layer._WEIGHTS, operands, strict=True):
                expect.unpacked_weight_scales(f"{argument}_scales", scales)
                expect.dims(f"{argument}_scales", scales, "[E, blocks, G]")
                fitted = layer._fitted(name, scales)
                is_fp8 = _formats.format_of(codes) is _formats.E4M3
                if not is_fp8 or fitted.shape != layer._held(f"{name}_scale_inv").shape:
                    expect.weight_scales(f"{argument}_scales", scales, argument, codes, block_size)
                if bias is not None:
                    expect.floats(f"{argument}_bias", bias)
                    remedy = f"pass one value for each row of {argument}"
                    expect.shape(f"{argument}_bias", bias, codes.shape[:2], remedy, **{argument: codes.shape})
                layer._hold(f"{name}_bias", bias)
                tensors |= {name: in_plain_dtype(codes), f"{name}_scale_inv": fitted}
        layer._assign(tensors)
        return layer

    def _fitted(self, name: str, scales: Tensor) -> Tensor:
        if not self.gated:
            return scales
        if name == "down_proj":
            return _expert_scales.fit_down(
                scales, self.hidden_size, self.intermediate_size, self.block_size[0]
            )
        return _expert_scales.fit_gate_up(scales, self.intermediate_size, self.block_size[0])

    def _quantize_to_fp8(self, name: str, values: Tensor) -> tuple[Tensor, Tensor]:
        quantize = _expert_scales.quantize_gate_up if name == "gate_up_proj" else quantize_for_storage
        codes, scales = quantize(values, self.block_size, self.scale_format)
        return codes, self._fitted(name, scales)

    def _projection(self, name: str) -> _expert_steps.Projection:
        return _expert_steps.Projection(
            getattr(self, name),
            getattr(self, f"{name}_scale_inv"),
            getattr(self, f"{name}_bias"),
            getattr(self, f"{name}_activation_scale"),
            self._shifted_block or self._block,
            self.scale_format,
        )

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """`[T, H]`, from `[T, H]` and two of `[T, top_k]`. An index outside `[0, E)` contributes zero."""
        if hidden_states.is_cuda:
            self._note_capture()
        up, down = self._projection(self._WEIGHTS[0]), self._projection("down_proj")
        if not (
            isinstance(self.activation, str)
            and self.after_down is None
            and up.block_size[1] in FUSED_GROUP_SIZES
            and up.input_scales is None
            and down.input_scales is None
        ):
            routed = hidden_states, top_k_index, top_k_weights
            return _expert_steps.run(*routed, up, down, self._activate, self.after_down)
        swiglu: dict[str, Any] = {}
        if self.swiglu_alpha != 1 or self.swiglu_beta != 0:
            swiglu = {"swiglu_alpha": self.swiglu_alpha, "swiglu_beta": self.swiglu_beta}
        return moe(
            hidden_states,
            up.codes,
            up.scales,
            down.codes,
            down.scales,
            top_k_index,
            top_k_weights,
            block_size=up.block_size,
            activation=self.activation,
            w13_bias=up.bias,
            w2_bias=down.bias,
            swiglu_limit=self.swiglu_limit,
            scale_format=self.scale_format,
            **swiglu,
        )

    def _activate(self, h: Tensor) -> Tensor:
        if not isinstance(self.activation, str):
            return self.activation(h)
        swiglu = self.swiglu_limit, self.swiglu_alpha, self.swiglu_beta
        return activate(h, _activation.Activation(self.activation, *swiglu))

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, block_size={self.block_size}, "
            f"scale_format={self.scale_format!r}"
        )


class BatchedExperts(Experts):
    """Called as Llama 4 calls its experts: with `[E * T, H]`, an equal run of rows for each expert."""

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        x = autocast(hidden_states).reshape(-1, self.hidden_size)
        ids = torch.arange(self.num_experts, device=x.device, dtype=torch.int32)
        ids = ids[:, None].expand(-1, x.shape[0] // self.num_experts).reshape(-1, 1)
        if isinstance(self.activation, str) and all(getattr(self, name) is None for name in self._BIASES):
            # The model routes by zeroing rows, which is most of them, and zeros give zeros.
            ids = torch.where((x != 0).any(1, keepdim=True), ids, -1)
        return super().forward(x, ids, torch.ones_like(ids, dtype=torch.float32))


def _is_gated(
    activation: Activation,
    gated: bool | None,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> bool:
    with refusing_as("fp8blk.nn.Experts"):
        if callable(activation):
            if (limit, alpha, beta) != (None, 1, 0):
                raise expect.Refusal(
                    "activation is a function, expected 'silu' with swiglu_limit, swiglu_alpha or "
                    "swiglu_beta; leave those out"
                )
            return gated is not False
        check_activation(activation, limit, alpha, beta)
        has_gate = activation in _activation.GATED
        if gated not in (None, has_gate):
            raise expect.Refusal(
                f"gated is {gated}, expected {has_gate} for {activation!r}; pass the activation as a function"
            )
        return has_gate


def _first_shape(w2_shape: Sequence[int], gated: bool) -> tuple[tuple[int, int, int], str]:
    """What w13's shape must be, and the remedy if it is not."""
    experts, hidden, inner = w2_shape
    if gated:
        return (experts, 2 * inner, hidden), "pass it as [E, 2I, H]"
    return (experts, inner, hidden), "without a gate, pass it as [E, I, H]"
