"""What one argument must be, and the sentence that says so: what came, what was expected, the remedy."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _formats, _scales

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
UNPACKED_SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu, torch.uint8)
SCALE_DTYPES = (*UNPACKED_SCALE_DTYPES, torch.int32)

_WEIGHT_ARGUMENTS = {"q": "scales", "w": "w_scales", "w13": "w13_scales", "w2": "w2_scales"}
_FLOAT32_MAX = torch.finfo(torch.float32).max


class Refusal(Exception):
    """A bad call. The message lacks only the op's name."""


def show(value: object) -> str:
    """Spell a value, or a shape, the same way whether or not its sizes are symbolic."""
    if isinstance(value, torch.SymInt) and value.node.has_hint():
        return str(value.node.hint)
    if isinstance(value, (tuple, list)):
        return f"({', '.join(map(show, value))}{',' if len(value) == 1 else ''})"
    return repr(value)


def any_of(choices: Sequence[object]) -> str:
    *others, last = map(repr, choices)
    return f"{', '.join(others)} or {last}" if others else last


def one_device(arguments: Mapping[str, object]) -> None:
    (first_name, first), *others = ((name, t) for name, t in arguments.items() if isinstance(t, Tensor))
    for name, tensor in others:
        if tensor.device != first.device:
            raise Refusal(
                f"{name} is on device {tensor.device}, expected {first.device}, where {first_name} is; "
                f"move it with {name}.to({first_name}.device)"
            )


def choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise Refusal(f"{name} is {value!r}, expected {any_of(choices)}; pass one of these")


def dtype(name: str, tensor: Tensor, dtypes: Sequence[torch.dtype], remedy: str) -> None:
    if tensor.dtype not in dtypes:
        raise Refusal(f"{name} has dtype {tensor.dtype}, expected {any_of(dtypes)}; {remedy}")


def floats(name: str, tensor: Tensor) -> None:
    dtype(name, tensor, FLOAT_DTYPES, "pass unquantized values, converted with .to() if need be")


def codes(name: str, tensor: Tensor, quantizer: str) -> None:
    dtype(name, tensor, (torch.float8_e4m3fn,), f"make codes and scales with fp8blk.{quantizer}")


def weight_codes(name: str, tensor: Tensor) -> None:
    remedy = "make codes and scales with fp8blk.quantize_weight, or pass the bytes of an MXFP4 weight"
    dtype(name, tensor, _formats.DTYPES, remedy)


def same_format(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    expected = _formats.format_of(other)
    remedy = f"{other_name} is {expected.name}, and both weights must have one format"
    dtype(name, tensor, expected.dtypes, remedy)


def bad_shape(name: str, tensor: Tensor, expected: str, remedy: str) -> Refusal:
    return Refusal(f"{name} has shape {show(tensor.shape)}, expected {expected}; {remedy}")


def dims(name: str, tensor: Tensor, *forms: str, remedy: str = "reshape it") -> None:
    """A form names the dimensions, as "[N, K]" does. A leading "..." stands for any number more."""
    for form in forms:
        named = form.count(",") + 1 - form.count("...")
        if tensor.dim() == named or ("..." in form and tensor.dim() > named):
            return
    raise bad_shape(name, tensor, f"dimensions {' or '.join(forms)}", remedy)


def shape(name: str, tensor: Tensor, expected: Sequence[int], remedy: str, /, **given: object) -> None:
    """`given` holds the shapes and values from which `expected` follows."""
    if tuple(tensor.shape) != tuple(expected):
        reasons = " with ".join(f"{key} {show(value)}" for key, value in given.items())
        raise bad_shape(name, tensor, f"{show(expected)} for {reasons}", remedy)


def weight_shape(name: str, w: Tensor, expected: Sequence[int], remedy: str, /, **given: object) -> None:
    """`expected` counts codes, of which a byte may hold several."""
    weight_format = _formats.format_of(w)
    if (per_byte := weight_format.codes_per_byte) > 1:
        packing = f"{w.dtype} means {weight_format.name}, which has {per_byte} codes a byte"
        if expected[-1] % per_byte != 0:
            rows = f"rows of {show(expected[-1])} codes"
            raise bad_shape(name, w, rows, f"{packing}, so pad K to a multiple of {per_byte}")
        expected = (*expected[:-1], expected[-1] // per_byte)
        remedy = f"{packing}, and {remedy}"
    shape(name, w, expected, remedy, **given)


def epsilon(name: str, value: float) -> None:
    if not 0 <= value <= _FLOAT32_MAX:
        raise Refusal(f"{name} is {value!r}, expected a finite float32 >= 0; leave it out for the default")


def group_size(size: int) -> None:
    if size < 1 and size != -1:
        raise Refusal(f"group_size is {size}, expected a positive size or -1; -1 is the whole row")


def block_size(size: Sequence[int], name: str = "block_size") -> None:
    if len(size) != 2 or any(side < 1 and side != -1 for side in size):
        raise Refusal(
            f"{name} is {show(size)}, expected (bn, bk), each positive or -1; -1 is the whole dimension"
        )


def count(name: str, value: int, remedy: str) -> None:
    if value < 0:
        raise Refusal(f"{name} is {show(value)}, expected a count >= 0; {remedy}")


def unpacked_weight_scales(name: str, scales: Tensor) -> None:
    dtype(name, scales, UNPACKED_SCALE_DTYPES, "unpack packed scales with fp8blk.unpack_weight_scales")


def scale_storage(name: str, scales: Tensor) -> None:
    dtype(name, scales, SCALE_DTYPES, "convert it with .float(); int32 means packed exponent bytes")


def _is_packed(name: str, scales: Tensor) -> bool:
    scale_storage(name, scales)
    return scales.dtype == torch.int32


def activation_scales(
    name: str, scales: Tensor, codes_name: str, q: Tensor, size: int, **size_argument: object
) -> None:
    packed = _is_packed(name, scales)
    remedy = (
        "int32 scales hold four groups a word"
        if packed
        else "quantize with the same group width, and mind that a short last group has a scale too"
    )
    expected = _scales.activation_shape(q.shape, size, packed)
    shape(name, scales, expected, remedy, **{codes_name: q.shape}, **size_argument)


def weight_scales(name: str, scales: Tensor, codes_name: str, q: Tensor, size: Sequence[int]) -> None:
    weight_format = _formats.format_of(q)
    if weight_format.block_size not in (None, tuple(size)):
        raise Refusal(
            f"block_size is {show(size)}, expected {weight_format.block_size} for {codes_name} of dtype "
            f"{q.dtype}, which means {weight_format.name}; pass that, or view FP8 codes as float8_e4m3fn"
        )
    packed = _is_packed(name, scales)
    remedy = (
        "int32 scales have one row for each weight row, and hold four blocks a word"
        if packed
        else "pass the block_size that the weight was quantized with; a short last block has a scale too"
    )
    expected = _scales.weight_shape(_formats.weight_shape(q), size, packed)
    shape(name, scales, expected, remedy, **{codes_name: q.shape}, block_size=size)


def one_scale_a_block(name: str, scales: Tensor, q: Tensor, size: Sequence[int]) -> None:
    """Packed scales have the same shape for every `bn`, so only their values can show a wrong one."""
    n, k = _formats.weight_shape(q)[-2:]
    height, groups = _scales.block_width(n, size[0]), _scales.block_count(k, size[1])
    if scales.dtype != torch.int32 or height == 1 or scales.numel() == 0:
        return
    first_rows = torch.arange(n, device=scales.device) // height * height
    differences = (scales ^ scales[..., first_rows, :]).reshape(-1).view(torch.uint8)
    wrong = differences.view(*scales.shape[:-1], -1)[..., :groups].any(-1).nonzero()
    if len(wrong):
        index = wrong[0].tolist()
        raise Refusal(
            f"{name}{index} has other scales than row {index[-1] // height * height}, expected the same in "
            f"all rows of a block of {show(size)}; pass the block_size that the weight was quantized with"
        )


def packed_weight_scales(arguments: Mapping[str, Any]) -> None:
    """For any op's checked arguments. A GPU's scales are not read."""
    for codes_name, name in _WEIGHT_ARGUMENTS.items():
        if "block_size" in arguments and name in arguments and arguments[name].is_cpu:
            one_scale_a_block(name, arguments[name], arguments[codes_name], arguments["block_size"])


def per_expert(name: str, counts: Tensor, owner_name: str, owner: Tensor) -> None:
    dtype(name, counts, (torch.int32,), "convert it with .int()")
    shape(name, counts, owner.shape[:1], "pass one entry for each expert", **{owner_name: owner.shape})


def counts_in_capacity(masked_m: Tensor | None, **arguments: Any) -> None:
    if masked_m is not None and masked_m.is_cpu:
        name = "a" if "a" in arguments else "x"
        sizes = arguments[name].shape
        for e, count in enumerate(masked_m.tolist()):
            if not 0 <= count <= sizes[1]:
                raise Refusal(
                    f"masked_m[{e}] is {count}, expected 0 to {sizes[1]} for {name} {show(sizes)}; "
                    "pass each expert's number of live rows"
                )
