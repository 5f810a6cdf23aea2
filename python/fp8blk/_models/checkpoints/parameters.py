"""A model's tensors as transformers' own modules hold them, whether or not it has been converted."""

from typing import Any

import torch
from torch import Tensor

from ...nn._layer import QuantizedLayer
from ..forms import form_of
from .weights import Matrix


def layer_of(name: str) -> str:
    return name.rpartition(".")[0]


class Parameters:
    """It stands in for the model in transformers' weight conversions, which ask for shapes.

    Attributes:
        tensors: on the meta device, by name.
        layers: the weights of each module that is an FP8 layer or can become one.
        matrices: the same weights by name.
    """

    def __init__(self, model: Any) -> None:
        self.model, self.config = model, model.config
        self.tensors: dict[str, Tensor] = {}
        self.forms: dict[str, Any] = {}
        self.layers: dict[str, list[Matrix]] = {}
        for name, module in model.named_modules(remove_duplicate=False):
            prefix = f"{name}." if name else ""
            if isinstance(module, QuantizedLayer):
                self.forms[name] = form = module.form
                keys, own = list(module._WEIGHTS), (form.shell if form else module)._parameters
                for key in (*keys, "bias", *(f"{key}_bias" for key in keys)):
                    if (tensor := own.get(key)) is not None:
                        self.tensors[prefix + key] = torch.empty(tensor.shape, device="meta")
            else:
                for key, tensor in (module._parameters | module._buffers).items():
                    if tensor is not None and key not in module._non_persistent_buffers_set:
                        self.tensors[prefix + key] = torch.empty(
                            tensor.shape, dtype=tensor.dtype, device="meta"
                        )
                form = form_of(module)
                if form is None or any(prefix + key not in self.tensors for key in form.weights):
                    continue
                self.forms[name], keys = form, list(form.weights)
            self.layers[name] = [self._matrix(prefix + key) for key in keys]
        self.matrices = {matrix.name: matrix for matrices in self.layers.values() for matrix in matrices}

    def _matrix(self, name: str) -> Matrix:
        layer, _, key = name.rpartition(".")
        shape = tuple(self.as_matrices(name, self.tensors[name]).shape)
        if (form := self.forms[layer]) is None:
            return Matrix(name, shape, halves=2 if key == "gate_up_proj" else 1)
        return Matrix(name, shape, form.weights[key].transposed, 2 if form.weights[key].halves else 1)

    def as_matrices(self, name: str, held: Tensor) -> Tensor:
        """`[..., N, K]`, gate first."""
        layer, _, key = name.rpartition(".")
        return self.forms[layer].matrices(key, held) if self.forms[layer] else held

    def as_held(self, name: str, matrices: Tensor) -> Tensor:
        layer, _, key = name.rpartition(".")
        return self.forms[layer].as_held(key, matrices) if self.forms[layer] else matrices

    def get_parameter(self, name: str) -> Tensor:
        return self.tensors[name]

    def ties(self) -> dict[str, str]:
        """For each tied parameter, the one whose values it takes."""
        return dict(getattr(self.model, "all_tied_weights_keys", None) or {})
