from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _scales
from .._backends.reference.quantizers import encode_static
from .._ops import expectations as expect
from .._ops.gemm import grouped_gemm
from .._ops.moe import moe
from .._ops.quantize import quantize
from . import _expert_scales
from ._layer import QuantizedLayer, frozen, quantize_for_storage, refusing_as

Activation = str | Callable[[Tensor], Tensor]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"silu": F.silu, "gelu": F.gelu}
FUSED_GROUP_SIZES = (32, 64, 128)
"""What `moe` and the fused quantizers take on CUDA."""


class Experts(QuantizedLayer):
    """The gated MLPs of a mixture of experts, with FP8 weights, for inference.

    It is called as transformers calls its experts, and runs `fp8blk.moe`. Recipes and activations that `moe`
    lacks run as two `grouped_gemm`s. A new layer holds zeros, and casts such as `.half()` do not change it.

    Args:
        block_size, scale_format: as for `fp8blk.linear`. Gate and up are quantized apart, so the scales are
            held for blocks of `gcd(bn, intermediate_size)` rows.
        activation: "silu", "gelu", or a function from `[..., gate | up]` to `[..., intermediate_size]`.

    Attributes:
        gate_up_proj, gate_up_proj_scale_inv: codes `[E, 2I, H]`, gate first, and their scales.
        down_proj, down_proj_scale_inv: codes `[E, H, I]` and their scales.
        gate_up_proj_activation_scale, down_proj_activation_scale: static input scales `[E]`, or None.
    """

    _WEIGHTS = ("gate_up_proj", "down_proj")
    _INPUT_SCALES = ("gate_up_proj_activation_scale", "down_proj_activation_scale")

    gate_up_proj: Tensor
    gate_up_proj_scale_inv: Tensor
    gate_up_proj_activation_scale: Tensor | None
    down_proj: Tensor
    down_proj_scale_inv: Tensor
    down_proj_activation_scale: Tensor | None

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
    ) -> None:
        super().__init__(block_size, scale_format)
        if not callable(activation):
            with refusing_as("fp8blk.nn.Experts"):
                expect.choice("activation", activation, tuple(ACTIVATIONS))
        self.num_experts, self.hidden_size = num_experts, hidden_size
        self.intermediate_size, self.activation = intermediate_size, activation
        self._block = (_expert_scales.common_height(intermediate_size, block_size[0]), block_size[1])
        self._add_zero_weight(
            "gate_up_proj", (num_experts, 2 * intermediate_size, hidden_size), self._block, device
        )
        self._add_zero_weight("down_proj", (num_experts, hidden_size, intermediate_size), self._block, device)

    @classmethod
    def from_float(
        cls,
        w13: Tensor,
        w2: Tensor,
        *,
        block_size: Sequence[int] = (128, 128),
        scale_format: str = "fp32",
        activation: Activation = "silu",
    ) -> "Experts":
        """Quantize `w13` `[E, 2I, H]`, gate first, and `w2` `[E, H, I]` on their device."""
        _check_shapes(w13, w2)
        return cls.from_quantized(
            *_expert_scales.quantize_gate_up(w13, block_size, scale_format),
            *quantize_for_storage(w2, block_size, scale_format),
            block_size=block_size,
            scale_format=scale_format,
            activation=activation,
        )

    @classmethod
    def from_quantized(
        cls,
        w13: Tensor,
        w13_scales: Tensor,
        w2: Tensor,
        w2_scales: Tensor,
        *,
        block_size: Sequence[int] = (128, 128),
        scale_format: str = "fp32",
        activation: Activation = "silu",
    ) -> "Experts":
        """Wrap the weights of `fp8blk.moe`, without copying the codes. The scales are not packed."""
        _check_shapes(w13, w2)
        experts, hidden, inner = w2.shape
        layer = cls(
            experts,
            hidden,
            inner,
            "meta",
            block_size=block_size,
            scale_format=scale_format,
            activation=activation,
        )
        with refusing_as("fp8blk.nn.Experts"):
            for name, codes, scales in (("w13", w13, w13_scales), ("w2", w2, w2_scales)):
                expect.codes(name, codes, "quantize_weight")
                expect.unpacked_weight_scales(f"{name}_scales", scales)
                expect.dims(f"{name}_scales", scales, "[E, blocks, G]")
            fitted13 = _expert_scales.fit_gate_up(w13_scales, inner, block_size[0])
            fitted2 = _expert_scales.fit_down(w2_scales, hidden, inner, block_size[0])
            if fitted13.shape != layer.gate_up_proj_scale_inv.shape:
                expect.weight_scales("w13_scales", w13_scales, "w13", w13, block_size)
            if fitted2.shape != layer.down_proj_scale_inv.shape:
                expect.weight_scales("w2_scales", w2_scales, "w2", w2, block_size)
        layer.gate_up_proj, layer.gate_up_proj_scale_inv = frozen(w13), frozen(fitted13)
        layer.down_proj, layer.down_proj_scale_inv = frozen(w2), frozen(fitted2)
        return layer

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """`[T, H]`, from `[T, H]` and two of `[T, top_k]`. An index outside `[0, E)` contributes zero."""
        if (
            isinstance(self.activation, str)
            and self.scale_format == "fp32"
            and self.block_size[1] in FUSED_GROUP_SIZES
            and self.gate_up_proj_activation_scale is None
        ):
            return moe(
                hidden_states,
                self.gate_up_proj,
                self.gate_up_proj_scale_inv,
                self.down_proj,
                self.down_proj_scale_inv,
                top_k_index,
                top_k_weights,
                block_size=self._block,
                activation=self.activation,
            )
        return self._in_steps(hidden_states, top_k_index, top_k_weights)

    def _in_steps(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        is_live = (ids >= 0) & (ids < self.num_experts)
        experts, slots = torch.where(is_live, ids, self.num_experts).flatten().sort(stable=True)
        each_expert = torch.arange(self.num_experts, device=x.device, dtype=experts.dtype)
        offsets = torch.searchsorted(experts, each_expert, right=True, out_int32=True)

        def project(rows: Tensor, name: str) -> Tensor:
            a, a_scales = self._quantize(rows, experts, getattr(self, f"{name}_activation_scale"))
            w, w_scales = getattr(self, name), getattr(self, f"{name}_scale_inv")
            return grouped_gemm(a, a_scales, w, w_scales, offsets, block_size=self._block, out_dtype=x.dtype)

        y = project(self._gate(project(x[slots // ids.shape[1]], "gate_up_proj")), "down_proj")
        by_slot = torch.empty_like(y).index_copy(0, slots, y).unflatten(0, ids.shape)
        weighted = torch.where(is_live[..., None], by_slot.float() * weights[..., None].float(), 0)
        return weighted.sum(1).to(x.dtype)

    def _gate(self, gate_up: Tensor) -> Tensor:
        if not isinstance(self.activation, str):
            return self.activation(gate_up)
        gate, up = gate_up.float().chunk(2, dim=-1)
        return ACTIVATIONS[self.activation](gate) * up

    def _quantize(self, rows: Tensor, experts: Tensor, static: Tensor | None) -> tuple[Tensor, Tensor]:
        if static is None:
            return quantize(rows, self._block[1], scale_format=self.scale_format)
        scales = static.float()[experts.clamp(max=self.num_experts - 1), None]
        shape = _scales.activation_shape(rows.shape, self._block[1], False)
        return encode_static(rows, scales), scales.expand(shape)

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, block_size={self.block_size}, "
            f"scale_format={self.scale_format!r}"
        )


def _check_shapes(w13: Tensor, w2: Tensor) -> None:
    with refusing_as("fp8blk.nn.Experts"):
        expect.dims("w2", w2, "[E, H, I]")
        experts, hidden, inner = w2.shape
        expect.shape("w13", w13, (experts, 2 * inner, hidden), "pass it as [E, 2I, H]", w2=w2.shape)
