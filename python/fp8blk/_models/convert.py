"""Whole models: `convert` and `from_pretrained`. transformers is imported only when a model needs it."""

import os
import sys
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from typing import Any, TypeVar

from torch import Tensor, nn

from .. import _scales
from ..nn import Experts, Linear
from ..nn._layer import CODES, QuantizedLayer, check_recipe, frozen
from . import layer_choice

_Model = TypeVar("_Model", bound=nn.Module)


def require_extra(user: str, package: str = "transformers", extra: str = "models") -> None:
    if find_spec(package) is None:
        raise ModuleNotFoundError(f"{user} needs {package}; install it with pip install 'fp8blk[{extra}]'")


def _holds_codes(module: nn.Module) -> bool:
    return any(parameter.dtype == CODES for parameter in module.parameters(recurse=False))


def _take_over(module: Any, scale_format: str) -> QuantizedLayer:
    """One of transformers' FP8 layers as ours, on the same memory."""
    block_size = module.block_size or (-1, -1)

    def unscalar(scales: Tensor, *leading: int) -> Tensor:
        return scales if module.block_size else scales.reshape(*leading, -1, 1)

    if isinstance(module, nn.Linear):
        return Linear.from_quantized(
            module.weight,
            unscalar(module.get_parameter("weight_scale_inv")),
            module.bias,
            block_size=block_size,
            scale_format=scale_format,
            input_scale=getattr(module, "activation_scale", None),
        )
    experts = Experts.from_quantized(
        module.gate_up_proj,
        unscalar(module.gate_up_proj_scale_inv, len(module.down_proj)),
        module.down_proj,
        unscalar(module.down_proj_scale_inv, len(module.down_proj)),
        block_size=block_size,
        scale_format=scale_format,
        activation=layer_choice.activation_of(module),
    )
    for name in Experts._INPUT_SCALES:
        if (scale := getattr(module, name, None)) is not None:
            setattr(experts, name, frozen(scale))
    return experts


def _asks_for_powers_of_two(model: nn.Module, module: nn.Module) -> bool:
    config = getattr(getattr(model, "config", None), "quantization_config", None)
    asked = config.get("scale_fmt") if isinstance(config, dict) else getattr(config, "scale_fmt", None)
    return asked == "ue8m0" or any(
        p.dtype in _scales.EXPONENT_BYTES for p in module.parameters(recurse=False)
    )


def _quantize(name: str, module: Any, block_size: Sequence[int], scale_format: str) -> QuantizedLayer:
    layer: QuantizedLayer
    if isinstance(module, nn.Linear):
        layer = Linear.from_float(module, block_size=block_size, scale_format=scale_format)
    else:
        layer = Experts.from_float(
            module.gate_up_proj,
            module.down_proj,
            block_size=block_size,
            scale_format=scale_format,
            activation=layer_choice.activation_of(module),
        )
    for weight in layer._WEIGHTS:
        scales = layer.get_parameter(f"{weight}_scale_inv")
        if not scales.is_meta and _scales.to_float(scales, scales.shape[-1]).isnan().any():
            raise ValueError(
                f"fp8blk.convert: {f'{name}.{weight}'.lstrip('.')} holds NaN or Inf, expected finite values; "
                "repair the weight, or leave the layer out with skip"
            )
    return layer


def convert(
    model: _Model,
    *,
    filter: layer_choice.Filter | None = None,
    skip: str | Iterable[str] = (),
    block_size: Sequence[int] = (128, 128),
    scale_format: str = "fp32",
) -> _Model:
    """Swap a model's linear layers and experts for `fp8blk.nn`'s, in place and one at a time.

    transformers' `FP8Linear` and `FP8Experts` keep their codes, scales and recipe. A transformers model can
    then be written with its `save_pretrained`.

    Args:
        filter: called with each convertible layer's name and module, to say whether to convert it. The
            default leaves output heads, layers tied to an embedding, and routers; in a model that has
            transformers' FP8 layers it takes those and no others.
        skip: names of more layers to leave, or parts of names: "down_proj", "layers.0", "layers.*.mlp".
        block_size, scale_format: the recipe for layers that are not quantized yet, as for `quantize_weight`.

    Returns:
        `model`, or the new layer if `model` is itself one that is swapped.
    """
    check_recipe("fp8blk.convert", block_size, scale_format)
    if filter is None and any(
        _holds_codes(model.get_submodule(n)) for n in layer_choice.convertible_names(model)
    ):
        filter = lambda _, module: _holds_codes(module)  # noqa: E731
    # Names and not modules are kept, so that each old weight is freed as soon as it is replaced.
    names_by_module: dict[int, list[str]] = {}
    for name in layer_choice.choose(model, filter, skip):
        names_by_module.setdefault(id(model.get_submodule(name)), []).append(name)

    for names in names_by_module.values():
        module = model.get_submodule(names[0])
        if _holds_codes(module):
            layer = _take_over(module, "ue8m0" if _asks_for_powers_of_two(model, module) else "fp32")
        else:
            layer = _quantize(names[0], module, block_size, scale_format)
        layer.train(module.training)
        if module is model:
            return layer  # type: ignore[return-value]
        for name in names:
            model.set_submodule(name, layer)

    modeling = sys.modules.get("transformers.modeling_utils")
    if names_by_module and modeling and isinstance(model, modeling.PreTrainedModel):
        from .checkpoints.saving import make_savable

        make_savable(model)
    return model


def from_pretrained(name_or_folder: str | os.PathLike[str], **kwargs: Any) -> Any:
    """Load a transformers model whose linear layers and experts run on fp8blk. Needs `fp8blk[models]`.

    An FP8 checkpoint keeps its codes, scales and recipe. An unquantized one is quantized as it is read, to
    the same model as `convert` gives. Only safetensors are read, and no code from the checkpoint is run.

    Args:
        name_or_folder: a model on the Hugging Face Hub, or a local folder.
        **kwargs: `device`, where the model goes (the CPU by default); `filter`, `skip`, `block_size` and
            `scale_format` as for `convert`, for an unquantized checkpoint; and those of transformers'
            `from_pretrained`, such as `dtype`, `device_map`, `revision` and `attn_implementation`.

    Raises:
        ValueError: the checkpoint is damaged or of an unknown form. It names the file and the tensor.
    """
    require_extra("fp8blk.from_pretrained")
    from .checkpoints.loading import load

    return load(name_or_folder, **kwargs)
