"""The layers that train in FP8. Each is mixed into the class of the module that it takes over."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._backends.composed_training import BLOCK
from .._models import forms
from ._experts import moe
from ._linear import linear


class Layer(nn.Module):
    """What `convert` has taken over. It is still an instance of its own class, whose other methods stay."""

    form: forms.Form
    scale_format = "fp32"

    def _keywords(self) -> dict[str, Any]:
        # Codes held until the backward pass would be a whole copy of each weight that FSDP has just sharded.
        is_sharded = getattr(self, "_is_fsdp_managed_module", False)
        return {"scale_format": self.scale_format, "keep_weight_codes": not is_sharded}


class Linear(Layer, nn.Linear):
    """An `nn.Linear` that runs `training.linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, **self._keywords())


class TransposedLinear(Layer):
    """GPT-2's `Conv1D`, whose weight is `[K, N]`."""

    weight: Tensor
    bias: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight.T, self.bias, **self._keywords())


class GroupedLinear(Linear):
    """Equal runs of the weight's rows have inputs of their own: `[..., G, K]` gives `[..., G, N / G]`."""

    def forward(self, input: Tensor) -> Tensor:
        groups = input.shape[-2]
        biases = [None] * groups if self.bias is None else self.bias.chunk(groups)
        operands = zip(input.unbind(-2), self.weight.chunk(groups), biases, strict=True)
        return torch.stack([linear(*each, **self._keywords()) for each in operands], -2)


class Experts(Layer):
    """What `convert` makes of one of transformers' stacks of experts. It runs `training.moe`."""

    def _matrices(self, weight: str) -> Tensor:
        held: Tensor = getattr(self, weight)
        return held.mT if self.form.weights[weight].transposed else held

    def _gate_then_up(self, tensor: Tensor | None, halves: str | None, padding: int) -> Any:
        """The first weight or its bias, by steps that pass gradients."""
        if tensor is None or not (padding or halves == "interleaved"):
            return tensor
        if halves == "interleaved":
            apart = tensor.unflatten(1, (-1, 2)).transpose(1, 2)
        else:
            apart = tensor.unflatten(1, (2, -1))
        return F.pad(apart, (0, 0) * (tensor.dim() - 2) + (0, padding)).flatten(1, 2)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        up, down = self.form.weights
        halves, w2 = self.form.weights[up].halves, self._matrices(down)
        # `fp8blk.convert` quantizes gate and up apart. Zeros after each give the same blocks here.
        padding = -w2.shape[2] % BLOCK if halves else 0
        return moe(
            hidden_states,
            self._gate_then_up(self._matrices(up), halves, padding),
            F.pad(w2, (0, padding)) if padding else w2,
            top_k_index,
            top_k_weights,
            w13_bias=self._gate_then_up(getattr(self, f"{up}_bias", None), halves, padding),
            w2_bias=getattr(self, f"{down}_bias", None),
            **self.form.keywords,
            **self._keywords(),
        )


class BatchedExperts(Experts):
    """Called as Llama 4 calls its experts: with `[E * T, H]`, an equal run of rows for each expert."""

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        count, hidden, _ = self._matrices("down_proj").shape
        x = hidden_states.reshape(-1, hidden)
        ids = torch.arange(count, device=x.device, dtype=torch.int32)
        ids = ids[:, None].expand(-1, x.shape[0] // count).reshape(-1, 1)
        if not self.form.biases and not self.form.keywords.get("swiglu_beta"):
            # The model routes by zeroing rows, which is most of them. Those give zeros in both passes.
            ids = torch.where((x != 0).any(1, keepdim=True), ids, -1)
        return super().forward(x, ids, torch.ones_like(ids, dtype=torch.float32))


@functools.cache
def mixed(layer: type, own: type) -> Any:
    """The class `own` with the layer's forward pass."""
    if issubclass(layer, own):
        return layer

    def reduce(self: Layer, protocol: int) -> Any:  # pickle cannot find this class by its name
        return _blank, (layer, own), self.__getstate__()

    return type(f"Training{own.__name__}", (layer, own), {"__reduce_ex__": reduce, "__module__": __name__})


def _blank(layer: type, own: type) -> Any:
    return object.__new__(mixed(layer, own))
