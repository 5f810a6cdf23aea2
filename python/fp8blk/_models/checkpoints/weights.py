"""One weight with its scales, as each publisher stores it and as we do."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ... import _scales
from ..._ops import expectations as expect
from ...nn import Experts, _expert_scales
from ...nn._layer import quantize_for_storage
from .files import Tensors
from .recipes import PER_TENSOR, Recipe

_FLOATS = ("BF16", "F16", "F32")


@dataclass(frozen=True)
class Weight:
    codes: Tensor
    scales: Tensor
    input_scale: Tensor | None = None


def _companion_names(name: str, of_matrix: tuple[str, ...], of_stack: tuple[str, ...]) -> list[str]:
    if name.endswith(".weight"):
        return [name.removesuffix("weight") + ending for ending in of_matrix]
    return [name + ending for ending in of_stack]


def _scale_names(name: str) -> list[str]:
    return _companion_names(name, ("weight_scale_inv", "weight_scale", "scale"), ("_scale_inv", "_scale"))


def _input_scale_names(name: str) -> list[str]:
    return _companion_names(name, ("activation_scale", "input_scale"), ("_activation_scale", "_input_scale"))


def _first_stored(tensors: Tensors, names: list[str]) -> str | None:
    return next((name for name in names if name in tensors), None)


def companions(tensors: Tensors, name: str) -> list[str]:
    """The names of the scales that are stored for a weight's codes."""
    return [other for other in (*_scale_names(name), *_input_scale_names(name)) if other in tensors]


def complete(recipe: Recipe, tensors: Tensors) -> Recipe:
    """Fill in what the config of an FP8 checkpoint leaves out."""
    scales = [
        (name, scale)
        for name in tensors.paths
        if tensors.is_codes(name)
        for scale in _scale_names(name)
        if scale in tensors
    ]
    # Without a block size, vLLM means one scale a matrix and transformers means (128, 128). Where the shapes
    # fit both, the two are the same.
    one_each = all(
        math.prod(tensors.shape(scale)) == math.prod(tensors.shape(name)[:-2]) for name, scale in scales
    )
    are_exponents = all(tensors.dtype(scale) in ("U8", "F8_E8M0") for _, scale in scales)
    return replace(
        recipe,
        block_size=recipe.block_size or (PER_TENSOR if one_each else (128, 128)),
        scale_format=recipe.scale_format or ("ue8m0" if are_exponents else "fp32"),
    )


def _read_scales(tensors: Tensors, name: str, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    scales = tensors.read(name)
    if scales.dtype not in dtypes:
        raise tensors.error(name, f"has dtype {scales.dtype}, expected {expect.any_of(dtypes)}")
    if not _scales.to_float(scales, 0).isfinite().all():
        raise tensors.error(name, "holds NaN or Inf, expected finite scales; the checkpoint is damaged")
    return scales


def _as_blocks(scales: Tensor, expected: tuple[int, ...]) -> Tensor:
    """ModelOpt adds dimensions of size one, and others drop them. A transposed matrix stays an error."""
    fits = scales.dim() != len(expected) and scales.squeeze().shape == tuple(
        size for size in expected if size != 1
    )
    return scales.reshape(expected) if fits else scales


def with_scales(
    tensors: Tensors, name: str, codes: Tensor, recipe: Recipe, parameter: str = "weight"
) -> Weight:
    """The scales of a stack are fitted to `nn.Experts`, if `parameter` is one of its weights."""
    assert recipe.block_size is not None
    if codes.dim() not in (2, 3):
        raise tensors.error(name, f"has shape {tuple(codes.shape)}, expected FP8 only in matrices")
    scale_name = _first_stored(tensors, _scale_names(name))
    if scale_name is None:
        raise tensors.error(name, f"is FP8 but has no scale, expected {' or '.join(_scale_names(name))}")

    stored = _read_scales(tensors, scale_name, expect.UNPACKED_SCALE_DTYPES)
    expected = fitted = _scales.weight_shape(codes.shape, recipe.block_size, packed=False)
    scales = _as_blocks(stored, expected)
    if parameter in Experts._WEIGHTS and codes.dim() == scales.dim() == 3:
        bn, bk = recipe.block_size
        intermediate_size = codes.shape[2] if parameter == "down_proj" else codes.shape[1] // 2
        block = (_expert_scales.common_height(intermediate_size, bn), bk)
        fitted = _scales.weight_shape(codes.shape, block, packed=False)
        if parameter == "down_proj":
            scales = _expert_scales.fit_down(scales, codes.shape[1], intermediate_size, bn)
        else:
            scales = _expert_scales.fit_gate_up(scales, intermediate_size, bn)
    if scales.shape != fitted:
        raise tensors.error(
            scale_name,
            f"has shape {tuple(stored.shape)}, expected {expected} for a weight {tuple(codes.shape)} "
            f"with block size {recipe.block_size}; check the block size in the config",
        )
    return Weight(codes, scales, _read_input_scale(tensors, name, scale_name, codes.shape[:-2], recipe))


def _read_input_scale(
    tensors: Tensors, name: str, neighbour: str, shape: torch.Size, recipe: Recipe
) -> Tensor | None:
    scale_name = _first_stored(tensors, _input_scale_names(name))
    if scale_name is None and recipe.is_static:
        names = " or ".join(_input_scale_names(name))
        raise tensors.error(
            neighbour, f"has no input scale beside it, expected {names} as the config says static"
        )
    if scale_name is None or recipe.is_static is False:
        return None
    scale = _read_scales(tensors, scale_name, expect.FLOAT_DTYPES)
    if scale.numel() != math.prod(shape):
        raise tensors.error(scale_name, f"has shape {tuple(scale.shape)}, expected one value for each matrix")
    if not (scale > 0).all():
        raise tensors.error(scale_name, f"holds {scale.min().item()}, expected a positive scale")
    return scale.reshape(shape)


def check_unquantized(tensors: Tensors, name: str) -> None:
    """For the weight of a layer, where any other dtype or an unused scale would give wrong values."""
    if tensors.dtype(name) not in _FLOATS:
        raise tensors.error(name, f"has dtype {tensors.dtype(name)}, expected F8_E4M3, {', '.join(_FLOATS)}")
    if scale_name := _first_stored(tensors, _scale_names(name)):
        raise tensors.error(
            name,
            f"has dtype {tensors.dtype(name)}, expected F8_E4M3 as there is a scale for it; "
            f"if the weight is not quantized, remove {scale_name}",
        )


def is_gate_up_stack(values: Tensor, parameter: str) -> bool:
    return values.dim() == 3 and parameter == "gate_up_proj"


def quantize(tensors: Tensors, name: str, values: Tensor, recipe: Recipe, parameter: str) -> Weight:
    assert recipe.block_size is not None and recipe.scale_format is not None
    quantizer = (
        _expert_scales.quantize_gate_up if is_gate_up_stack(values, parameter) else quantize_for_storage
    )
    codes, scales = quantizer(values, recipe.block_size, recipe.scale_format)
    if _scales.to_float(scales, 0).isnan().any():
        raise tensors.error(name, "holds Inf, expected finite values; the checkpoint is damaged")
    return Weight(codes, scales)


def to_stored(name: str, weight: Weight, config: dict[str, Any]) -> dict[str, Tensor]:
    """A weight's tensors, under the names that readers of this `quantization_config` look for."""
    spelling = 0 if config["quant_method"] == "fp8" else 1
    is_scalar = spelling == 0 and config["weight_block_size"] is None and weight.codes.dim() == 2
    stored = {
        name: weight.codes,
        _scale_names(name)[spelling]: weight.scales[0, 0] if is_scalar else weight.scales,
    }
    if weight.input_scale is not None:
        stored[_input_scale_names(name)[spelling]] = weight.input_scale
    return stored
