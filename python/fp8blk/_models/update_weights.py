"""`update_weights`: a trainer's weights, written into a converted model in place."""

import difflib
import sys
from collections.abc import Iterable, Mapping, Sized

import torch
from torch import Tensor, nn

from .. import _formats
from .._ops import expectations as expect
from ..nn._layer import QuantizedLayer, refusing_as
from .tables import QuantizedTable

_COMPILED = "_orig_mod."


def _tensors_of(module: nn.Module) -> Mapping[str, Tensor | None]:
    if isinstance(module, QuantizedTable):
        return {"weight": module.weight}
    return module._parameters | module._buffers


class _Places:
    """The tensors of a model, under the names that they have in the unconverted model's `state_dict`."""

    def __init__(self, model: nn.Module) -> None:
        self.places: dict[str, tuple[nn.Module, str]] = {}
        for prefix, module in model.named_modules(remove_duplicate=False):
            tensors = _tensors_of(module)
            own = (*module._WEIGHTS, *module._BIASES) if isinstance(module, QuantizedLayer) else tensors
            for name in own:
                if tensors[name] is not None:
                    self.places[f"{prefix}.{name}".lstrip(".").replace(_COMPILED, "")] = module, name

    def find(self, name: str, tensor: Tensor) -> tuple[nn.Module, str]:
        if (place := self.places.get(name.replace(_COMPILED, ""))) is None:
            close = difflib.get_close_matches(name, self.places, n=1)
            remedy = f"did you mean {close[0]}?" if close else "pass the unconverted model's state_dict()"
            raise expect.Refusal(f"the model has no tensor {name}; {remedy}")
        module, own = place
        held = _tensors_of(module)[own]
        assert held is not None
        shape = tuple(held.shape)
        if held.is_meta:
            raise expect.Refusal(f"the model's {name} is on the meta device; call to_empty first")
        if isinstance(module, QuantizedLayer):
            if module._is_shard:
                raise expect.Refusal(
                    f"{name} holds one rank's share; update the model before parallelize_module"
                )
            expect.dtype(name, tensor, expect.FLOAT_DTYPES, "load codes and scales with load_state_dict")
            if own in module._WEIGHTS:
                shape = _formats.weight_shape(held)
                if module.form is not None and module.form.weights[own].transposed:
                    shape = (*shape[:-2], shape[-1], shape[-2])
        elif isinstance(module, QuantizedTable):
            expect.dtype(name, tensor, expect.FLOAT_DTYPES, "load codes and scales with load_state_dict")
        elif held.element_size() > 1 and held.is_floating_point() and tensor.element_size() == 1:
            expect.floats(name, tensor)
        if tensor.shape != shape:
            raise expect.bad_shape(
                name, tensor, expect.show(shape), "pass the whole tensor, as the model had it"
            )
        return place


def _whole(tensor: Tensor) -> Tensor:
    """FSDP2's `state_dict` holds DTensors."""
    dtensor = sys.modules.get("torch.distributed.tensor")
    return tensor.full_tensor() if dtensor and isinstance(tensor, dtensor.DTensor) else tensor


@torch.no_grad()
def update_weights(
    model: nn.Module, named_tensors: Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]
) -> None:
    """Write unquantized weights into a converted model in place, so that a captured CUDA graph sees them.

    The result is that of `convert` on those weights. Tensors that are not named keep their values.

    Args:
        named_tensors: names and tensors as in the unconverted model's `state_dict()`, on any device. A
            generator is taken a tensor at a time.

    Raises:
        ValueError: a name is unknown, a shape or dtype is wrong, or an FP8 layer's weight is not finite. A
            list or a dictionary has its names, shapes and dtypes checked before anything is written.
    """
    pairs = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    places = _Places(model)
    with refusing_as("fp8blk.update_weights"):
        for name, tensor in pairs if isinstance(pairs, Sized) else ():
            places.find(name, tensor)
        for name, tensor in pairs:
            (module, own), values = places.find(name, tensor), _whole(tensor)
            if isinstance(module, QuantizedTable):
                module.write_values(values, name)
                continue
            if isinstance(module, QuantizedLayer):
                values = module.form.matrices(own, values) if module.form else values
                if own in module._WEIGHTS:
                    module._write_values(own, values, name.removesuffix(own))
                    continue
            held = getattr(module, own)
            with torch.inference_mode(held.is_inference()):
                held.detach().copy_(values.detach())
