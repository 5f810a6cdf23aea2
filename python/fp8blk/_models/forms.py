"""The kinds of module that an FP8 layer can stand for, and how their tensors map onto the layer's."""

import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .._ops import expectations as expect
from ..nn import Experts, Linear, _expert_scales
from ..nn._experts import BatchedExperts
from ..nn._layer import CODES, QuantizedLayer, bits, quantize_for_storage
from ..nn._linear import GroupedLinear
from . import probing
from .probing import Layout

_THEIR_FP8_LINEARS = {"FP8Linear": Linear, "FP8GroupedLinear": GroupedLinear}
_STATE_DICT_HOOKS = (
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


@dataclass(frozen=True, eq=False)
class Form:
    """One module, as far as making its layer, and making the module again, need to know it.

    Attributes:
        shell: the module with its weights and biases on the meta device, and without hooks.
        weights: how it holds each weight. The layer has the same names.
        keywords: for `Experts.from_quantized`.
    """

    shell: nn.Module
    layer_class: Any
    weights: dict[str, Layout]
    biases: tuple[str, ...]
    keywords: dict[str, Any] = field(default_factory=dict)
    after_down: Callable[[Tensor, Tensor], Tensor] | None = None

    def _layout(self, name: str) -> Layout:
        if name in self.weights:
            return self.weights[name]
        return Layout(False, self.weights.get(name.removesuffix("_bias"), Layout()).halves)

    def matrices(self, name: str, held: Tensor) -> Tensor:
        """The module's weight as `[..., N, K]`, or its bias as `[..., N]`, with gate before up."""
        transposed, halves = self._layout(name)
        tensor = held.mT if transposed else held
        return _regrouped(tensor, (-1, 2)) if halves == "interleaved" else tensor

    def as_held(self, name: str, matrices: Tensor) -> Tensor:
        """Undoes `matrices`."""
        transposed, halves = self._layout(name)
        tensor = _regrouped(matrices, (2, -1)) if halves == "interleaved" else matrices
        return tensor.mT if transposed else tensor

    def quantize(
        self, name: str, held: Tensor, block_size: Sequence[int], scale_format: str
    ) -> tuple[Tensor, Tensor]:
        quantize = _expert_scales.quantize_gate_up if self.weights[name].halves else quantize_for_storage
        return quantize(self.matrices(name, held.detach()), block_size, scale_format)

    def build(
        self,
        weights: Mapping[str, tuple[Tensor, Tensor, Tensor | None]],
        biases: Mapping[str, Tensor],
        block_size: Sequence[int],
        scale_format: str,
    ) -> QuantizedLayer:
        """The layer, from what its `exported` gives."""
        operands = [tensor for name in self.weights for tensor in weights[name][:2]]
        layer: QuantizedLayer = self.layer_class.from_quantized(
            *operands, block_size=block_size, scale_format=scale_format, **self.keywords
        )
        for name, input_name in zip(layer._WEIGHTS, layer._INPUT_SCALES, strict=True):
            layer._hold(input_name, weights[name][2])
        for name in self.biases:
            layer._hold(name, self.matrices(name, biases[name]))
        layer.form = self
        if (dtype := self.shell.get_parameter(layer._WEIGHTS[0]).dtype) in expect.FLOAT_DTYPES:
            layer.compute_dtype = dtype
        if isinstance(layer, Experts):
            layer.after_down = self.after_down
        for name, child in probing.stateful_children(self.shell).items():
            layer.add_module(name, child)
        for name, value in probing.settings(self.shell).items():  # which its parent may read
            if not name.startswith("_") and not hasattr(layer, name):
                setattr(layer, name, value)
        return layer

    def module_with(self, tensors: Mapping[str, Any]) -> nn.Module:
        """The module again, with these weights and biases."""
        module = probing.shell_of(self.shell)
        module._parameters.update(tensors)
        return module


def _regrouped(tensor: Tensor, sizes: tuple[int, int]) -> Tensor:
    return bits(tensor).unflatten(1, sizes).transpose(1, 2).flatten(1, 2).view(tensor.dtype)


def holds_codes(module: nn.Module) -> bool:
    return any(parameter.dtype == CODES for parameter in module.parameters(recurse=False))


def _is_conv1d(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def _expert_weights(module: nn.Module) -> tuple[str, str] | None:
    for names in (("gate_up_proj", "down_proj"), ("up_proj", "down_proj")):
        if all(isinstance(w := module._parameters.get(name), Tensor) and w.dim() == 3 for name in names):
            return names
    return None


def _obstacle(module: nn.Module, weights: Sequence[str]) -> str | None:
    """What keeps a layer from standing for the module, whatever that computes."""
    if parametrize.is_parametrized(module) or any(name not in module._parameters for name in weights):
        return "its weight is computed from other parameters"
    if any(getattr(module, name) for name in _STATE_DICT_HOOKS):
        return "it has hooks on its state_dict"
    if getattr(getattr(module, "_hf_hook", None), "offload", False):
        return "it is offloaded"
    if vars(module).get("_old_forward" if hasattr(module, "_hf_hook") else "forward") not in (
        None,
        type(module).forward.__get__(module),
    ):
        return "its forward method has been replaced"
    for name in weights:
        if is_traceable_wrapper_subclass(weight := module._parameters[name]):
            return f"its weight is a {type(weight).__name__}"
        if weight is not None and weight.dtype not in expect.FLOAT_DTYPES:
            has_scales = weight.dtype == CODES and f"{name}_scale_inv" in module._parameters
            if not has_scales:
                return f"its weight is {weight.dtype}"
    return None


def _linear_form(module: nn.Module) -> Form | str:
    layer_class: Any = Linear
    if holds_codes(module):
        layer_class = _THEIR_FP8_LINEARS.get(type(module).__name__)
    elif dict(module.named_parameters()).keys() - {"weight", "bias"} or list(module.buffers()):
        layer_class = None
    elif type(module) is not nn.Linear and not _is_conv1d(module):
        layer_class = {"plain": Linear, "grouped": GroupedLinear, None: None}[probing.linear_kind(module)]
    if layer_class is None:
        return f"{type(module).__name__} is more than a linear layer"
    biases = () if module._parameters.get("bias") is None else ("bias",)
    return Form(probing.shell_of(module), layer_class, {"weight": Layout(_is_conv1d(module))}, biases)


def _experts_form(module: nn.Module, names: tuple[str, str]) -> Form | str:
    biases = tuple(bias for name in names if module._parameters.get(bias := f"{name}_bias") is not None)
    own = {name for name, _ in module.named_parameters(recurse=False)} - {*names, *biases}
    is_batched = len(inspect.signature(module.forward).parameters) == 1
    shell = probing.shell_of(module)
    has_more = any(not name.endswith(("_scale_inv", "_activation_scale")) for name in own)
    found = (
        None if has_more or list(module.buffers(False)) else probing.experts(shell, names, biases, is_batched)
    )
    if found is None:
        return f"{type(module).__name__} computes something other than experts that fp8blk has"
    return Form(
        shell,
        BatchedExperts if is_batched else Experts,
        found.layouts,
        biases,
        found.keywords,
        found.after_down,
    )


class _Examined(NamedTuple):
    state: Any
    result: Form | str


_examined: "weakref.WeakKeyDictionary[nn.Module, _Examined]" = weakref.WeakKeyDictionary()


def examine(module: nn.Module) -> Form | str | None:
    """Its form; or why it has none, if it looks like a linear layer or experts; or None."""
    experts = _expert_weights(module)
    if isinstance(module, QuantizedLayer) or not (
        experts
        or isinstance(module, nn.Linear)
        or _is_conv1d(module)
        or isinstance(vars(module).get("form"), Form)
    ):
        return None
    if reason := _obstacle(module, experts or ("weight",)):
        return reason
    if isinstance(known := vars(module).get("form"), Form):  # `training.convert` has changed its class
        return known
    tensors = [(name, tensor.shape, tensor.dtype) for name, tensor in module.named_parameters()]
    state = probing.settings(module), tensors, [id(child) for child in module.children()]
    if module not in _examined or _examined[module].state != state:
        _examined[module] = _Examined(
            state, _experts_form(module, experts) if experts else _linear_form(module)
        )
    return _examined[module].result


def form_of(module: nn.Module) -> Form | None:
    """None if no layer can stand for the module. It may be on the meta device."""
    result = examine(module)
    return result if isinstance(result, Form) else None
