"""Reads one quantized weight, and finds the recipe among the config's that its scales fit."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ... import _formats, _scales
from ..._ops import expectations as expect
from ...nn._layer import bits
from .. import layer_choice
from .files import Tensors
from .recipes import MXFP8, PER_CHANNEL, PER_TENSOR, Quantization, Recipe
from .spellings import Spelling, input_scale_names, scale_names
from .weights import Matrix, Weight


def _in_blocks(scales: Tensor, matrix: Matrix, block_size: tuple[int, int]) -> Tensor | None:
    """The scales as `[..., blocks, groups]`, if they are for these blocks."""
    expected = _scales.weight_shape(matrix.shape, block_size, packed=False)
    if scales.numel() == 1 and block_size == PER_TENSOR:
        return scales.reshape(()).expand(expected).contiguous()
    if matrix.is_transposed and scales.dim() > 1 and scales.mT.shape == expected:
        return scales.mT.contiguous()
    # ModelOpt adds dimensions of size one, and others drop them. A transposed matrix stays an error.
    is_padded = scales.dim() != len(expected) and scales.squeeze().shape == tuple(
        s for s in expected if s != 1
    )
    is_own = scales.shape == expected and (not matrix.is_transposed or 1 in expected[-2:])
    return scales.reshape(expected) if is_padded or is_own else None


def _in_parts(
    scales: Tensor, matrix: Matrix, block_size: tuple[int, int], parts: Sequence[int]
) -> tuple[Tensor, int] | None:
    """The scales and their height, if each run of rows in `parts` was cut into blocks by itself."""
    bn, bk = block_size
    counts = [_scales.block_count(rows, bn) for rows in parts]
    as_rows = replace(matrix, shape=(*matrix.shape[:-2], sum(counts), matrix.shape[-1]))
    if len(parts) < 2 or (found := _in_blocks(scales, as_rows, (1, bk))) is None:
        return None
    height = math.gcd(max(bn, 0), *parts)
    blocks = [
        sum(counts[:index]) + row // _scales.block_width(rows, bn)
        for index, rows in enumerate(parts)
        for row in range(0, rows, height)
    ]
    return bits(found)[..., blocks, :].view(found.dtype), height


class WeightReader:
    def __init__(self, tensors: Tensors, quantization: Quantization, spellings: dict[str, Spelling]) -> None:
        self.tensors, self.recipes = tensors, quantization.recipes
        # Without a block size, vLLM means one scale a matrix and transformers means (128, 128).
        has_one_each = all(
            math.prod(tensors.shape(s.scale)) == math.prod(s.shape[:-2])
            for s in spellings.values()
            if s.scale and not s.is_mxfp4
        )
        self.usual_blocks = [PER_TENSOR] if has_one_each else [(128, 128), PER_CHANNEL, MXFP8, PER_TENSOR]
        # fp8blk 0.1.0 wrote both keys, and joined the scales of a fused weight's parts whatever their sizes.
        self.joins_parts = {"fmt", "modules_to_not_convert"} <= quantization.content.keys()

    def _candidates(self, names: Sequence[str], spelling: Spelling, scales: Tensor) -> list[Recipe]:
        """`names` are the weight's, and then those of the layers that it goes to."""

        def is_named(recipe: Recipe) -> bool:
            return any(layer_choice.matches(name, recipe.targets) for name in names)

        recipes = list(self.recipes)
        if len(recipes) > 1:
            recipes.sort(key=lambda r: (not is_named(r), bool(r.targets) and "Linear" not in r.targets))
        if spelling.is_mxfp4:
            return [replace(recipes[0], block_size=_formats.MXFP4.block_size, is_static=False)]
        candidates = [
            replace(recipe, block_size=block_size)
            for recipe in recipes
            for block_size in ([recipe.block_size] if recipe.block_size else self.usual_blocks)
        ]
        # A lone number can mean only one thing, whatever the other weights' recipe is.
        is_lone = scales.numel() == 1 and scales.dim() < 2
        candidates += [replace(recipes[0], block_size=PER_TENSOR)] * is_lone
        # A table is read by rows, so DeepSeek V4.1's are MXFP8 although its config says 32 x 32.
        may_be_table = len(names) == 1 and scales.dtype in _scales.EXPONENT_BYTES
        return candidates + [replace(recipes[0], block_size=MXFP8)] * may_be_table

    def _fitted(
        self, scales: Tensor, matrix: Matrix, block_size: tuple[int, int], parts: Sequence[int]
    ) -> tuple[Tensor, int] | None:
        (bn, bk), is_stack = block_size, len(matrix.shape) == 3
        apart = _in_parts(scales, matrix, block_size, parts)
        if apart and self.joins_parts and not is_stack:
            return apart
        if (found := _in_blocks(scales, matrix, block_size)) is not None:
            return found, bn
        if apart or not is_stack:
            return apart
        # A state_dict of `nn.Experts` has the scales of both stacks in lower blocks.
        height = math.gcd(max(bn, 0), parts[0] if len(parts) == 2 else matrix.shape[-1])
        found = _in_blocks(scales, matrix, (height, bk))
        return None if found is None else (found, height)

    def read(
        self,
        matrix: Matrix,
        spelling: Spelling,
        layers: Sequence[str] = (),
        parts: Sequence[int] = (),
        codes: Tensor | None = None,
    ) -> tuple[Weight, Recipe]:
        """
        Args:
            layers: those that it goes to, which the config may name. Only their input scales are read.
            parts: the rows of the matrices that it was joined from.
            codes: as they are stored, if not in one tensor.
        """
        tensors = self.tensors
        if len(matrix.shape) not in (2, 3):
            raise tensors.error(spelling.codes, f"has shape {matrix.shape}, expected FP8 only in matrices")
        if spelling.scale is None:
            expected = " or ".join(scale_names(matrix.name)[:3])
            raise tensors.error(spelling.codes, f"is FP8 but has no scale, expected {expected}")
        for name in spelling.zero_points:
            if tensors.read(name).float().any():
                raise tensors.error(name, "is not zero, expected symmetric FP8")
        scales = self._scales(spelling.scale, expect.UNPACKED_SCALE_DTYPES)
        codes = tensors.read(spelling.codes) if codes is None else codes
        codes = codes.view(torch.uint8) if spelling.is_mxfp4 else codes
        if spelling.is_in_groups:
            codes, matrix = codes.flatten(-2), replace(matrix, is_transposed=False)
        elif matrix.is_transposed and spelling.is_mxfp4:
            raise tensors.error(
                spelling.codes, "is MXFP4 and transposed, expected its pairs of codes along K"
            )
        codes = bits(codes).mT.contiguous().view(codes.dtype) if matrix.is_transposed else codes

        candidates = self._candidates([matrix.name.removesuffix(".weight"), *layers], spelling, scales)
        for recipe in candidates:
            assert recipe.block_size is not None
            if fitted := self._fitted(scales, matrix, recipe.block_size, parts):
                input_scale = self._input_scale(matrix, spelling, recipe) if layers else None
                # MXFP4's own exponents say nothing of the scales that its activations get.
                are_exponents = scales.dtype in _scales.EXPONENT_BYTES and not spelling.is_mxfp4
                scale_format = recipe.scale_format or ("ue8m0" if are_exponents else "fp32")
                weight = Weight(codes, fitted[0], (fitted[1], recipe.block_size[1]), input_scale)
                return weight, Recipe(recipe.block_size, scale_format, input_scale is not None)
        block_size = candidates[0].block_size or ()
        shape = _scales.weight_shape(matrix.shape, block_size, packed=False)
        raise tensors.error(
            spelling.scale,
            f"has shape {tuple(scales.shape)}, expected {shape} for a weight {matrix.shape} "
            f"with block size {block_size}; check the block size in the config",
        )

    def _scales(self, name: str, dtypes: tuple[torch.dtype, ...]) -> Tensor:
        scales = self.tensors.read(name)
        if scales.dtype not in dtypes:
            raise self.tensors.error(name, f"has dtype {scales.dtype}, expected {expect.any_of(dtypes)}")
        if not _scales.to_float(scales, 0).isfinite().all():
            raise self.tensors.error(
                name, "holds NaN or Inf, expected finite scales; the checkpoint is damaged"
            )
        return scales

    def _input_scale(self, matrix: Matrix, spelling: Spelling, recipe: Recipe) -> Tensor | None:
        name, shape = spelling.input_scale, matrix.shape[:-2]
        if name is None and recipe.is_static:
            names = " or ".join(input_scale_names(matrix.name)[:2])
            complaint = f"has no input scale beside it, expected {names} as the config says static"
            raise self.tensors.error(spelling.codes, complaint)
        if name is None or recipe.is_static is False:
            return None
        scale = self._scales(name, expect.FLOAT_DTYPES)
        if scale.numel() not in (1, math.prod(shape)):
            raise self.tensors.error(
                name, f"has shape {tuple(scale.shape)}, expected one value for each matrix"
            )
        if not (scale > 0).all():
            raise self.tensors.error(name, f"holds {scale.min().item()}, expected a positive scale")
        return scale.flatten().expand(math.prod(shape)).reshape(shape).contiguous()
