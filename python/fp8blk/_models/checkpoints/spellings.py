"""The names and shapes under which each publisher stores a weight's codes and scales."""

from dataclasses import dataclass

from .files import Tensors

# What follows a linear layer's name, and what follows the name of a stack of experts.
_SCALES = (
    (
        ".weight_scale_inv",
        ".weight_scale",
        ".scale",
        ".qscale_weight",
        "._weight_scale",
        ".weight_quantizer.scale",
    ),
    ("_scale_inv", "_scale", "_scales", "_weight_scale_inv", "_weight_scale", ".weight_scale", ".scale"),
)
_INPUT_SCALES = (
    (".activation_scale", ".input_scale", ".qscale_act", ".input_quantizer.scale"),
    ("_activation_scale", "_input_scale", ".input_scale"),
)
_ZERO_POINTS = ((".weight_zero_point", ".input_zero_point"), ("_zero_point",))

_CODES = {"._weight_qdata": ".weight", ".weight_packed": ".weight", "_blocks": ""}
_EXPONENT_BYTES = ("U8", "F8_E8M0")
_MXFP4_CODES_PER_ELEMENT = {"U8": 2, "I8": 2, "F4": 1}


@dataclass(frozen=True)
class Spelling:
    """The stored names of one quantized weight's tensors."""

    codes: str
    shape: tuple[int, ...]
    """That of the same weight, unquantized."""
    scale: str | None
    input_scale: str | None
    zero_points: tuple[str, ...] = ()
    is_mxfp4: bool = False

    @property
    def names(self) -> list[str]:
        return [name for name in (self.codes, self.scale, self.input_scale, *self.zero_points) if name]

    @property
    def is_in_groups(self) -> bool:
        """gpt-oss's codes are `[E, N, K / 32, 16]`, where its unquantized weights are `[E, K, N]`."""
        return self.codes.endswith("_blocks")


def _beside(name: str, endings: tuple[tuple[str, ...], tuple[str, ...]]) -> list[str]:
    is_stack = not name.endswith(".weight")
    return [name.removesuffix(".weight") + ending for ending in endings[is_stack]]


def scale_names(name: str) -> list[str]:
    return _beside(name, _SCALES)


def input_scale_names(name: str) -> list[str]:
    return _beside(name, _INPUT_SCALES)


def spelling_of(tensors: Tensors, name: str, codes: str, shape: tuple[int, ...]) -> Spelling:
    """With those scales that stand beside `name`."""
    scale, input_scale = (
        next(filter(tensors.__contains__, names), None)
        for names in (scale_names(name), input_scale_names(name))
    )
    zero_points = tuple(filter(tensors.__contains__, _beside(name, _ZERO_POINTS)))
    return Spelling(codes, shape, scale, input_scale, zero_points, not tensors.is_codes(codes))


def find_spellings(tensors: Tensors) -> dict[str, Spelling]:
    """Each quantized weight, by the name that it would have unquantized."""
    spellings = {}
    for codes in tensors.paths:
        dtype = tensors.dtype(codes)
        if not tensors.is_codes(codes) and dtype not in _MXFP4_CODES_PER_ELEMENT:
            continue
        ending = next((ending for ending in _CODES if codes.endswith(ending)), "")
        name, shape = codes.removesuffix(ending) + _CODES.get(ending, ""), tensors.shape(codes)
        if not tensors.is_codes(codes):
            scale = next(filter(tensors.__contains__, scale_names(name)), None)
            if len(shape) < 2 or scale is None or tensors.dtype(scale) not in _EXPONENT_BYTES:
                continue
            shape = (*shape[:-1], shape[-1] * _MXFP4_CODES_PER_ELEMENT[dtype])
            if ending == "_blocks" and len(shape) == 4:
                shape = (shape[0], shape[2] * shape[3], shape[1])
        spellings[name] = spelling_of(tensors, name, codes, shape)
    return spellings
