"""`convert`. transformers is imported only when a model needs it."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from .. import _scales
from ..nn import Linear
from ..nn._layer import QuantizedLayer
from ..nn._linear import ReadLinear
from . import forms, layer_choice, report, swapping, weight_readers
from .dequantize import unquantized
from .layer_choice import Choice
from .weight_readers import Use

_Model = TypeVar("_Model", bound=nn.Module)

_logger = logging.getLogger("fp8blk")


def require_extra(user: str, package: str = "transformers", extra: str = "models") -> None:
    if find_spec(package) is None:
        raise ModuleNotFoundError(f"{user} needs {package}; install it with pip install 'fp8blk[{extra}]'")


def _their_recipe(model: nn.Module, module: Any) -> tuple[tuple[int, int], str]:
    """That of one of transformers' FP8 layers."""
    config = getattr(getattr(model, "config", None), "quantization_config", None)
    asked = config.get("scale_fmt") if isinstance(config, dict) else getattr(config, "scale_fmt", None)
    has_exponents = any(p.dtype in _scales.EXPONENT_BYTES for p in module.parameters(recurse=False))
    bn, bk = module.block_size or (-1, -1)
    return (bn, bk), "ue8m0" if asked == "ue8m0" or has_exponents else "fp32"


def _take_over(model: nn.Module, module: Any, form: forms.Form) -> QuantizedLayer:
    """One of transformers' FP8 layers as ours, on the same memory."""
    weights: dict[str, tuple[Tensor, Tensor, Tensor | None]] = {}
    for name in form.weights:
        codes, scales = getattr(module, name), getattr(module, f"{name}_scale_inv")
        input_scale = getattr(module, f"{name}_activation_scale".removeprefix("weight_"), None)
        weights[name] = (
            codes,
            scales if module.block_size else scales.reshape(*codes.shape[:-2], -1, 1),
            input_scale,
        )
    layer = form.build(
        weights, {name: getattr(module, name) for name in form.biases}, *_their_recipe(model, module)
    )
    layer.compute_dtype = getattr(getattr(model, "config", None), "dtype", None) or layer.compute_dtype
    return layer


def _quantize(module: Any, form: forms.Form, block_size: Sequence[int], scale_format: str) -> QuantizedLayer:
    weights = {
        name: (*form.quantize(name, getattr(module, name), block_size, scale_format), None)
        for name in form.weights
    }
    biases = {name: getattr(module, name) for name in form.biases}
    layer = form.build(weights, biases, block_size, scale_format)
    layer.compute_dtype = getattr(module, layer._WEIGHTS[0]).dtype
    return layer


def _check_finite(model: nn.Module, names: Iterable[str]) -> None:
    for name in names:
        for own, weight in model.get_submodule(name).named_parameters(name, recurse=False):
            is_weight = weight.dim() > 1 and weight.element_size() > 1 and not own.endswith("_bias")
            is_readable = is_weight and not weight.is_meta and weight.numel() > 0
            if is_readable and not torch.stack(weight.detach().aminmax()).isfinite().all():
                raise ValueError(
                    f"fp8blk.convert: {own} holds NaN or Inf, expected finite values; "
                    "repair the weight, or leave the layer out with skip"
                )


def _choose(
    model: nn.Module,
    filter: layer_choice.Filter | None,
    skip: str | Iterable[str],
    block_size: Sequence[int] | None,
    scale_format: str | None,
) -> Choice:
    """`layer_choice.choose`, for a model that may be partly FP8 already."""
    theirs = [m for m in model.modules() if forms.form_of(m) and forms.holds_codes(m)]
    ours = [m for m in model.modules() if isinstance(m, QuantizedLayer)]
    patterns = layer_choice.skip_patterns(model, skip)
    selects = (lambda _, m: forms.holds_codes(m)) if theirs and filter is None else filter
    choice = layer_choice.choose(model, selects, patterns, block_size, scale_format or "fp32")
    recipes = {_their_recipe(model, m) for m in theirs} | {(m.block_size, m.scale_format) for m in ours}
    if recipes and not any(tuple(block_size or b) == b and scale_format in (None, s) for b, s in recipes):
        # Another recipe is for layers that an earlier call skipped, and not for the few that none would take.
        rest = layer_choice.choose(model, selects, patterns).names
        if all(forms.holds_codes(model.get_submodule(name)) for name in rest):
            held_block, held_format = min(recipes)
            raise ValueError(
                f"fp8blk.convert: the model is FP8 already, with block_size={held_block} and "
                f"scale_format={held_format!r}, and another recipe would round it again; convert the "
                "unquantized model, or leave those arguments out"
            )
    if selects is filter:
        return choice
    return choice._replace(left={n: why for n, why in choice.left.items() if why != layer_choice.FILTERED})


def finish(model: nn.Module) -> None:
    """The last step for a model whose FP8 layers are in place, and on their devices."""
    uses = weight_readers.find(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = [name for name, module in modules.items() if isinstance(module, QuantizedLayer)]
    for names in swapping.names_by_module(model, layers):
        layer: Any = modules[names[0]]
        use = uses.get(id(layer))
        if use is not None and use < Use.WRITES and type(layer) in (Linear, ReadLinear):
            layer.__class__ = ReadLinear
            layer.shows_transposed = layer.form is not None and layer.form.weights["weight"].transposed
        elif use in (Use.READS, Use.WRITES) and layer.form is not None:
            swapping.swap(model, names, unquantized(layer, layer.form, layer.compute_dtype))
            _logger.warning("%s runs in %s, as its parent works on its weight", names[0], layer.compute_dtype)
            continue
        layer._prepare(widen=True)
    for module in modules.values():
        if layers and layer_choice.is_transformers_model(module):
            # Without it, some models take their activations' dtype from a linear layer's weight.
            module.config._is_quantized = True


def _refuse_saving(*_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        "fp8blk: this model's from_pretrained would read FP8 codes as values; save its state_dict(), and "
        "load that into a converted model"
    )


def _outermost_transformers_models(module: nn.Module) -> Iterator[nn.Module]:
    if layer_choice.is_transformers_model(module):
        yield module
    else:
        for child in module.children():
            yield from _outermost_transformers_models(child)


def _set_up_saving(model: nn.Module) -> None:
    """Only transformers' models have a checkpoint form for FP8."""

    def layers_of(module: nn.Module) -> set[int]:
        return {id(layer) for layer in module.modules() if isinstance(layer, QuantizedLayer)}

    savable: set[int] = set()
    for inner in _outermost_transformers_models(model):
        if layers := layers_of(inner):
            from .checkpoints.quantizer import make_savable

            make_savable(inner)
            savable |= layers
    for module in model.modules():
        if hasattr(type(module), "save_pretrained") and layers_of(module) - savable:
            vars(module)["save_pretrained"] = _refuse_saving


def convert(
    model: _Model,
    *,
    filter: layer_choice.Filter | None = None,
    skip: str | Iterable[str] = (),
    block_size: Sequence[int] | None = None,
    scale_format: str | None = None,
) -> _Model:
    """Swap a model's linear layers and experts for `fp8blk.nn`'s, in place and one at a time.

    Their hooks are kept. transformers' `FP8Linear` and `FP8Experts` keep their codes, scales and recipe. A
    transformers model can then be written with its `save_pretrained`. The logger "fp8blk.report" says how
    much became FP8, and why the largest other parts did not.

    Args:
        filter: called with each convertible layer's name and module, to say whether to convert it. The
            default leaves output heads, routers, tied weights and weights that a parent reads; in a model
            that has transformers' FP8 layers it takes those and no others.
        skip: names of more layers to leave, or parts of names: "down_proj", "layers.0", "layers.*.mlp".
        block_size: for layers that are not quantized yet, as for `quantize_weight`. By default (128, 128), or
            smaller blocks where other programs could not read a transformers model's checkpoint in those.
        scale_format: as for `quantize_weight`, and "fp32" by default.

    Returns:
        `model`, or the new layer if `model` is itself one that is swapped.

    Raises:
        ValueError: a `skip` pattern or the filter selects nothing, a weight is not finite, or the model is
            FP8 already in another recipe. The model is then as it was.
    """
    choice = _choose(model, filter, skip, block_size, scale_format)
    _check_finite(model, choice.names)
    for names in swapping.names_by_module(model, choice.names):
        module = model.get_submodule(names[0])
        form = forms.form_of(module)
        assert form is not None
        if forms.holds_codes(module):
            layer = _take_over(model, module, form)
        else:
            layer = _quantize(module, form, choice.block_size, scale_format or "fp32")
            layer.is_quantized_on_load = names[0] in choice.on_load
        model = swapping.swap(model, names, layer)  # type: ignore[assignment]
    if choice.names:
        finish(model)
        _set_up_saving(model)
    if not isinstance(model, QuantizedLayer):
        report.announce(model, choice)
    return model
