"""Quantizes new values for a layer that holds MXFP4."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _scales
from .._backends.reference.pieces import matrices, row_pieces

_GROUP = 32
_LARGEST = 6.0
_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
"""Between E2M1's magnitudes, which are 0, 0.5, 1, 1.5, 2, 3, 4 and 6."""


def quantize_mxfp4(w: Tensor) -> tuple[Tensor, Tensor]:
    """Pairs of codes and exponent bytes. Each group gets the least exponent at which nothing saturates."""
    *leading, k = w.shape
    pairs = w.new_empty((*leading, k // 2), dtype=torch.uint8)
    exponents = w.new_empty((*leading, _scales.block_count(k, _GROUP)), dtype=torch.uint8)
    midpoints = torch.tensor(_MIDPOINTS, dtype=torch.float32, device=w.device)
    for matrix, own_pairs, own_exponents in matrices(w.detach(), pairs, exponents):
        for rows in row_pieces(matrix):
            groups = F.pad(matrix[rows].float(), (0, -k % _GROUP)).unflatten(1, (-1, _GROUP))
            amax = groups.abs().amax(2).nan_to_num(nan=torch.nan, posinf=torch.nan)
            own_exponents[rows] = _scales.to_exponents(amax / _LARGEST)
            magnitudes = (groups.abs() / _scales.from_exponents(own_exponents[rows])[..., None]).contiguous()
            down, up = (torch.bucketize(magnitudes, midpoints, right=right) for right in (False, True))
            codes = torch.where(down % 2 == 0, down, up) + 8 * groups.signbit()  # ties go to the even code
            codes = codes.flatten(1)[:, :k]
            own_pairs[rows] = codes[:, ::2] + 16 * codes[:, 1::2]
    return pairs, exponents
