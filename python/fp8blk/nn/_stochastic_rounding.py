"""Writes a slightly changed weight into its layer without bias.

The old values lie on the codes' grid, so rounding to nearest would undo every change of under half a step.
"""

import torch
from torch import Tensor

from .. import _formats, _scales
from .._backends.reference.pieces import matrices, row_pieces
from .._ops.expectations import Refusal
from ._layer import QuantizedLayer, bits
from ._mxfp4 import quantize_mxfp4

_MOST_SATURATION = 1.03
"""A block keeps its scale while its largest value grows by less than this, so that few codes move."""


def _rounded(x: Tensor, mantissa_bits: int, least_exponent: int, generator: torch.Generator) -> Tensor:
    """Each value goes to one of its two neighbours in that float format, the nearer the more likely."""
    exponents = (x.frexp().exponent - 1).clamp(min=least_exponent) - mantissa_bits
    steps = _scales.from_exponents(exponents + 127)
    draws = torch.rand(x.shape, generator=generator, dtype=torch.float32, device=x.device)
    return (x / steps + draws).floor() * steps


def write(layer: QuantizedLayer, name: str, values: Tensor) -> None:
    """`values` are `[..., N, K]`. The same values give the same codes on the same kind of device."""
    values = values.detach().to(torch.float32, copy=True)
    is_mxfp4 = _formats.format_of(layer._held(name)) is _formats.MXFP4
    codes, new = quantize_mxfp4(values) if is_mxfp4 else layer._quantize_to_fp8(name, values)
    scales, old = _scales.to_float(new, 0), _scales.to_float(layer._stored(name)[1], 0)
    if scales.isnan().any():
        raise Refusal(f"the merged {name} holds NaN or Inf, expected finite values; it was not written")
    if not is_mxfp4:
        scales = torch.where((scales <= old * _MOST_SATURATION) & (scales > old / 2), old, scales)
    # A fixed seed would repeat the draws of an earlier merge, or those that made the weight.
    generator = torch.Generator(values.device).manual_seed(int(bits(values).sum(dtype=torch.int32)) % 2**32)
    for matrix, own_codes, own_scales in matrices(values, codes, scales):
        n, k = matrix.shape
        for rows in row_pieces(matrix):
            each = _scales.of_rows(own_scales, rows, (n, k), layer._block)
            each = each.repeat_interleave(_scales.block_width(k, layer._block[1]), dim=1)[:, :k]
            if is_mxfp4:
                matrix[rows] = _rounded(matrix[rows] / each, 1, 0, generator).clamp(-6, 6) * each
            else:
                own_codes[rows] = _rounded(matrix[rows] / each, 3, -6, generator).clamp(-448, 448)
    if is_mxfp4:
        layer._write_values(name, values)
    else:
        layer._write(
            {name: codes, f"{name}_scale_inv": _scales.from_float(scales, new.dtype)}, may_retype=True
        )
