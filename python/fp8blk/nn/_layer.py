"""What the layers share: codes and scales that no cast and no `load_state_dict` can round."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import starmap
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _formats, _preparation, _scales
from .._ops import expectations as expect
from .._ops.weights import dequantize_weight, quantize_weight
from ._mxfp4 import quantize_mxfp4

if TYPE_CHECKING:
    from .._models.forms import Form

CODES = torch.float8_e4m3fn

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor: Tensor) -> Tensor:
    """The same memory as integers, which every op takes and no cast of a module touches."""
    return tensor.detach().view(_INTEGERS[tensor.element_size()])


def frozen(tensor: Tensor) -> nn.Parameter:
    """A parameter on the same memory, and an ordinary one even if it is made under `inference_mode`."""
    with torch.inference_mode(False):
        if tensor.is_inference():
            ordinary = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            tensor = ordinary.set_(
                tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
            )
        return nn.Parameter(tensor.detach(), requires_grad=False)


def in_plain_dtype(codes: Tensor) -> Tensor:
    """Layers hold MXFP4 as uint8, which torch can copy and index."""
    return codes.view(_formats.format_of(codes).dtypes[0])


@contextlib.contextmanager
def refusing_as(owner: str) -> Iterator[None]:
    try:
        yield
    except expect.Refusal as reason:
        raise ValueError(f"{owner}: {reason}") from None


def check_recipe(owner: str, block_size: Sequence[int], scale_format: str) -> None:
    with refusing_as(owner):
        expect.block_size(block_size)
        expect.choice("scale_format", scale_format, _scales.FORMATS)


def quantize_for_storage(w: Tensor, block_size: Sequence[int], scale_format: str) -> tuple[Tensor, Tensor]:
    """`quantize_weight`, but with UE8M0 scales as checkpoints hold them: one exponent byte a block."""
    if scale_format != "ue8m0":
        return quantize_weight(w.detach(), block_size, scale_format=scale_format)
    codes, scales = quantize_weight(w.detach(), block_size, scale_format="pow2")
    return codes, _scales.to_exponents(scales)


def _values_of(scales: Tensor) -> Tensor:
    return _scales.to_float(scales, 0)


def _in_dtype(scales: Tensor, dtype: torch.dtype) -> Tensor:
    return scales if scales.dtype == dtype else _scales.from_float(_values_of(scales), dtype)


class _Original(NamedTuple):
    """What gives a shifted weight's own codes back."""

    scales: Tensor
    changes: _preparation.Changes


class QuantizedLayer(nn.Module):
    """On a GPU its parameters may be *prepared*: the same weights, in the form that multiplies fastest.

    `state_dict` and `exported` give, and `load_state_dict` takes, the weights as they were before that.
    """

    _WEIGHTS: tuple[str, ...]
    """The names of the codes. Each has scales named `<name>_scale_inv`."""
    _INPUT_SCALES: tuple[str, ...]
    """The names of the static activation scales, which are None in most layers."""
    _BIASES: tuple[str, ...]

    form: "Form | None" = None
    """Describes the module that this layer stands for, if there was one."""
    compute_dtype = torch.bfloat16
    """The dtype that an unquantized weight would have by now. peft makes its adapters in it."""
    is_quantized_on_load = False
    """Whether checkpoints are to hold its values, as other programs could not read its codes."""

    _is_shard = False
    """Whether `fp8blk.parallel` has left this layer with one rank's share."""
    _is_new = True
    """Whether it is yet to get its first weights."""
    _is_captured = False
    """Whether a CUDA graph is known to read its memory."""
    _is_hf_initialized = True
    """Keeps transformers from drawing random weights for it."""
    _shifted_block: tuple[int, int] | None = None

    def __init__(self, block_size: Sequence[int], scale_format: str) -> None:
        nn.Module.__init__(self)
        check_recipe(f"fp8blk.nn.{type(self).__name__}", block_size, scale_format)
        self.block_size = (block_size[0], block_size[1])
        self.scale_format = scale_format
        self._originals: dict[str, _Original] = {}
        self._stored_dtypes: dict[str, torch.dtype] = {}
        self._retired: list[Tensor] = []
        for name in self._INPUT_SCALES:
            self.register_parameter(name, None)

    @property
    def _block(self) -> tuple[int, int]:
        """The blocks of the scales in `state_dict`."""
        return self.block_size

    @property
    def _device(self) -> torch.device:
        return self._held(f"{self._WEIGHTS[0]}_scale_inv").device

    def _held(self, name: str) -> Tensor:
        parameter = self._parameters[name]
        assert parameter is not None
        return parameter

    def _hold(self, name: str, tensor: Tensor | None) -> None:
        self._parameters[name] = None if tensor is None else frozen(tensor)

    def _add_zero_weight(self, name: str, shape: Sequence[int], device: torch.device | str | None) -> None:
        ones = torch.ones(_scales.weight_shape(shape, self._block, False), dtype=torch.float32, device=device)
        self._hold(name, torch.zeros(shape, dtype=CODES, device=device))
        self._hold(f"{name}_scale_inv", _scales.to_exponents(ones) if self.scale_format == "ue8m0" else ones)

    def __getstate__(self) -> dict[str, Any]:
        """No graph reads a copy."""
        return {**super().__getstate__(), "_is_captured": False, "_retired": []}

    def _note_capture(self) -> None:
        if not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing():
            self._is_captured = True

    def _stored(self, name: str) -> tuple[Tensor, Tensor]:
        """A weight's codes and scales as they were given."""
        codes, scales = self._held(name).detach(), self._held(f"{name}_scale_inv").detach()
        if self._shifted_block is not None:
            old_scales, changes = self._originals[name]
            old = _preparation.unshift(codes, scales, self._shifted_block, old_scales, self._block, changes)
            return old, old_scales
        if dtype := self._stored_dtypes.get(f"{name}_scale_inv"):
            scales = _in_dtype(scales, dtype)
        return codes, scales

    def _dequantized(self, name: str, dtype: torch.dtype) -> Tensor:
        codes, scales = self._held(name), self._held(f"{name}_scale_inv")
        return dequantize_weight(codes, scales, self._shifted_block or self._block, dtype=dtype)

    def exported(self) -> tuple[dict[str, tuple[Tensor, Tensor, Tensor | None]], dict[str, Tensor]]:
        """Each weight's own codes, scales and input scale, and each bias in the replaced module's order."""
        weights: dict[str, tuple[Tensor, Tensor, Tensor | None]] = {
            name: (*self._stored(name), self._parameters[input_scale])
            for name, input_scale in zip(self._WEIGHTS, self._INPUT_SCALES, strict=True)
        }
        biases = {name: bias for name in self._BIASES if (bias := self._parameters[name]) is not None}
        return weights, {n: self.form.as_held(n, bias) if self.form else bias for n, bias in biases.items()}

    def _prepares_here(self) -> bool:
        return self._device.type == "cuda" and not (self._is_new or self._is_captured)

    def _may_shift(self, codes: Tensor, scales: Tensor) -> bool:
        if not (_preparation.has_values(codes) and _preparation.are_powers_of_two(scales)):
            return False
        # Zeros are a placeholder, whose scales say nothing of the next weights'.
        return self.scale_format != "fp32" or bool(bits(codes).max())

    @torch.inference_mode(False)
    def _prepare(self, *, widen: bool = False) -> None:
        """With `widen`, 16-bit scales become float32, so that any later ones can be written in place."""
        if self._shifted_block is not None or not self._prepares_here():
            return
        weights = {name: self._stored(name) for name in self._WEIGHTS}
        if all(starmap(self._may_shift, weights.values())):
            operands = list(weights.values())
            self._shifted_block = _preparation.choose_block_size(operands, self._block, keeps_changes=True)
        to = self._shifted_block
        for name, (codes, scales) in weights.items():
            key = f"{name}_scale_inv"
            if to is not None:
                shifted = _preparation.shift(codes, scales, self._block, to)
                self._originals[name] = _Original(scales.clone(), shifted.changes)
                self._stored_dtypes.pop(key, None)
                self._hold(name, shifted.codes)
                self._hold(key, shifted.scales)
            elif widen and self._held(key).element_size() == 2:
                self._stored_dtypes[key] = scales.dtype
                self._hold(key, scales.float())

    def _unprepare(self) -> None:
        if self._shifted_block is None and not self._stored_dtypes:
            return
        for name in self._WEIGHTS:
            codes, scales = self._stored(name)
            self._hold(name, codes)
            self._hold(f"{name}_scale_inv", scales)
        self._shifted_block, self._originals, self._stored_dtypes = None, {}, {}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        device = self._device
        sample = fn(torch.empty(0, dtype=self.compute_dtype, device=device))
        if sample.dtype in expect.FLOAT_DTYPES:
            self.compute_dtype = sample.dtype
        if is_moving := sample.device != device:
            self._unprepare()
            self._is_new, self._is_captured, self._retired = self._is_new or device.type == "meta", False, []
        exact = {id(parameter) for name, parameter in self._parameters.items() if name not in self._BIASES}

        def without_casting(tensor: Tensor) -> Tensor:
            if id(tensor) not in exact:
                return fn(tensor)
            result = fn(bits(tensor))
            # Module.type() alone casts integers too.
            return (
                result.view(tensor.dtype) if result.dtype == bits(tensor).dtype else tensor.to(result.device)
            )

        with torch.inference_mode(False):
            super()._apply(without_casting, recurse)
        if is_moving:
            self._prepare(widen=True)
        return self

    def _quantize_to_fp8(self, name: str, values: Tensor) -> tuple[Tensor, Tensor]:
        return quantize_for_storage(values, self.block_size, self.scale_format)

    def _write_values(self, name: str, values: Tensor, prefix: str = "") -> None:
        """Quantize `[..., N, K]` into one of the weights, in place."""
        values = values.detach().to(self._device)
        is_mxfp4 = _formats.format_of(self._held(name)) is _formats.MXFP4
        codes, scales = quantize_mxfp4(values) if is_mxfp4 else self._quantize_to_fp8(name, values)
        if _values_of(scales).isnan().any():
            raise expect.Refusal(
                f"{prefix}{name} holds NaN or Inf, expected finite values; it was not written"
            )
        self._write({name: codes, f"{name}_scale_inv": scales}, prefix, may_retype=True)

    def _require_uncaptured(self, key: str, reason: str) -> None:
        if self._is_captured:
            raise expect.Refusal(
                f"{key} {reason}, which the CUDA graph that captured this layer would not see; "
                "load with assign=True, and capture again"
            )

    @torch.no_grad()
    def _write(self, tensors: Mapping[str, Tensor], prefix: str = "", *, may_retype: bool = False) -> None:
        """Write codes and scales, named and shaped as in `state_dict`, into the memory that is there.

        Nothing is written if anything is refused. `may_retype` replaces scales whose dtype is too narrow.
        """
        given = {key: tensor.detach().to(self._device) for key, tensor in tensors.items()}
        for name in self._WEIGHTS:
            if self._shifted_block is not None and len(given.keys() & {name, f"{name}_scale_inv"}) == 1:
                given = dict(zip((name, f"{name}_scale_inv"), self._stored(name), strict=True)) | given
        weights = {n: (given[n], given[f"{n}_scale_inv"]) for n in self._originals if n in given}
        to = self._shifted_block
        loses_shift = to is not None and not all(
            _preparation.keeps_bound(*weight, self._block, to) for weight in weights.values()
        )
        if loses_shift:
            self._require_uncaptured(prefix + next(iter(weights)), "cannot be prepared as the old weight was")
        replaced = [
            key
            for key, tensor in given.items()
            if key.removesuffix("_scale_inv") not in weights
            and not self._fits_in_place(prefix, key, tensor, may_retype)
        ]

        old_scales = {key: self._held(key) for key in (f"{name}_scale_inv" for name in self._WEIGHTS)}
        if loses_shift:
            self._unprepare()
            replaced += [f"{name}_scale_inv" for name in weights]
        elif to is not None:
            for name, (codes, scales) in weights.items():
                out = self._held(name), self._held(f"{name}_scale_inv")
                changes = _preparation.shift(codes, scales, self._block, to, out).changes
                self._originals[name] = _Original(scales.clone(), changes)
                del given[name], given[f"{name}_scale_inv"]
        for key, tensor in given.items():
            if key in replaced:
                self._stored_dtypes.pop(key, None)
                self._hold(key, tensor.clone())
                continue
            held = self._held(key)
            held.copy_(tensor if key in self._WEIGHTS else _in_dtype(tensor, held.dtype))
            if key in self._stored_dtypes:
                self._stored_dtypes[key] = tensor.dtype
        was_new, self._is_new = self._is_new, self._is_new and given.keys() <= set(self._INPUT_SCALES)
        if was_new or loses_shift:
            self._prepare(widen=True)
        for key, scales in old_scales.items():
            if scales.is_cuda and self._held(key) is not scales:
                # A graph of compiled code is captured unseen. Let it give NaN, and not wrong numbers.
                bits(scales).fill_(0xFF if scales.element_size() == 1 else -1)
                self._retired.append(scales)

    def _fits_in_place(self, prefix: str, key: str, tensor: Tensor, may_retype: bool) -> bool:
        """Whether the parameter can hold the tensor. If not it is to be replaced, unless that is refused."""
        held = self._parameters[key]
        if held is None:
            self._require_uncaptured(prefix + key, "is new to the layer")
            return False
        if held.dtype == tensor.dtype:
            return True
        if self._is_new and not self._is_captured:
            return False
        if key not in self._WEIGHTS:
            values, kept = _values_of(tensor), _values_of(_in_dtype(tensor, held.dtype))
            if torch.allclose(kept, values, rtol=0, atol=0, equal_nan=True):
                return True
            if may_retype and not self._is_captured:
                return False
        raise expect.Refusal(
            f"{prefix}{key} has dtype {tensor.dtype} and values that the layer's {held.dtype} cannot hold in "
            "place; load it with assign=True, and capture any CUDA graph again"
        )

    def _checked(self, prefix: str, state_dict: dict[str, Any]) -> dict[str, Tensor]:
        """The layer's codes and scales among those of a `state_dict`."""
        found = {}
        for name, input_name in zip(self._WEIGHTS, self._INPUT_SCALES, strict=True):
            key, shape = prefix + name, _formats.weight_shape(self._held(name))
            if f"{key}_scale" in state_dict and f"{key}_scale_inv" not in state_dict:
                state_dict[f"{key}_scale_inv"] = state_dict.pop(f"{key}_scale")
            if (codes := state_dict.get(key)) is not None:
                dtypes = [
                    d for f in _formats.FORMATS if f.block_size in (None, self._block) for d in f.dtypes
                ]
                remedy = (
                    "write unquantized weights with fp8blk.update_weights, or load them before fp8blk.convert"
                )
                expect.dtype(key, codes, dtypes, remedy)
                expect.weight_shape(key, codes, shape, "load the weights of such a layer", layer=shape)
                found[name] = in_plain_dtype(codes)
            scale_shapes = {
                f"{name}_scale_inv": _scales.weight_shape(shape, self._block, packed=False),
                input_name: shape[:-2],
            }
            for scale_name, expected in scale_shapes.items():
                if (scales := state_dict.get(prefix + scale_name)) is None:
                    continue
                if scale_name == input_name:
                    expect.floats(prefix + scale_name, scales)
                expect.unpacked_weight_scales(prefix + scale_name, scales)
                if scales.numel() == 1 == torch.Size(expected).numel():
                    held = self._parameters[scale_name]
                    scales = scales.reshape(
                        held.shape if scale_name == input_name and held is not None else expected
                    )
                else:
                    remedy = "make the layer with the block_size that the weight was quantized with"
                    expect.shape(prefix + scale_name, scales, expected, remedy, block_size=self.block_size)
                found[scale_name] = scales
        return found

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._shifted_block is not None or self._stored_dtypes:
            for name in self._WEIGHTS:
                destination[prefix + name], destination[f"{prefix}{name}_scale_inv"] = self._stored(name)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        try:
            tensors = self._checked(prefix, state_dict)
            if local_metadata.get("assign_to_params_buffers"):
                self._assign(tensors)
            elif self._device.type != "meta":
                self._write(tensors, prefix)
        except expect.Refusal as reason:
            error_msgs.append(str(reason))
            return
        # torch is left the biases, and the names that are missing or unexpected.
        for key in tensors:
            if self._parameters[key] is not None:
                state_dict[prefix + key] = self._parameters[key]
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _assign(self, tensors: Mapping[str, Tensor]) -> None:
        if tensors:
            self._unprepare()
            for key, tensor in tensors.items():
                self._hold(key, tensor)
            held = [self._held(name + ending) for name in self._WEIGHTS for ending in ("", "_scale_inv")]
            self._is_new, self._is_captured = any(tensor.is_meta for tensor in held), False
            if len({tensor.device for tensor in held}) == 1:
                self._prepare()
