"""Embedding tables that are too large for a GPU, such as those of DeepSeek V4.1's n-grams."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _formats, _scales
from .._backends.reference.pieces import row_pieces
from .._ops import expectations as expect
from .._ops.weights import dequantize_weight
from ..nn._layer import CODES, bits, quantize_for_storage

BLOCK_SIZE = (1, 32)


class Table(nn.Embedding):
    """It may be on another device than its input. `from_pretrained` keeps an MXFP8 one quantized."""

    def forward(self, rows: Tensor) -> Tensor:
        return F.embedding(rows.to(self.weight.device), self.weight).to(rows.device)


class QuantizedTable(nn.Module):
    """An MXFP8 table in host memory. Only the rows that are looked up go to the input's device.

    Its tensors are in `state_dict`, but are not parameters, so that no cast, move or device map takes them.
    """

    def __init__(self, codes: Tensor, scales: Tensor) -> None:
        super().__init__()
        self.weight, self.scale = codes, scales
        self.num_embeddings, self.embedding_dim = _formats.weight_shape(codes)

    def forward(self, rows: Tensor) -> Tensor:
        """In float32, which holds every value."""
        on_host = rows.flatten().cpu()
        codes, exponents = (bits(held)[on_host].to(rows.device) for held in (self.weight, self.scale))
        values = dequantize_weight(codes.view(CODES), exponents, BLOCK_SIZE, dtype=torch.float32)
        return values.unflatten(0, rows.shape)

    def unquantized(self, dtype: torch.dtype) -> Table:
        values = dequantize_weight(self.weight, self.scale, BLOCK_SIZE, dtype=dtype)
        return Table(self.num_embeddings, self.embedding_dim, _weight=values)

    def write_values(self, values: Tensor, name: str) -> None:
        """Quantize them into the table, in place."""
        if not all(values[rows].isfinite().all() for rows in row_pieces(values)):
            raise expect.Refusal(f"{name} holds NaN or Inf, expected finite values; it was not written")
        for rows in row_pieces(values):
            made = quantize_for_storage(values[rows], BLOCK_SIZE, "ue8m0")
            for held, piece in zip((self.weight, self.scale), made, strict=True):
                bits(held)[rows] = bits(piece).cpu()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({f"{prefix}weight": self.weight, f"{prefix}scale": self.scale})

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
        own = {
            f"{prefix}weight": (self.weight, (CODES,)),
            f"{prefix}scale": (self.scale, _scales.EXPONENT_BYTES),
        }
        missing_keys += [key for key in own if key not in state_dict]
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in own]
        given = [(key, *own[key]) for key in own if key in state_dict]
        try:
            for key, held, dtypes in given:
                expect.dtype(key, state_dict[key], dtypes, "write values with fp8blk.update_weights")
                expect.shape(key, state_dict[key], held.shape, "load a table of the same size")
        except expect.Refusal as reason:
            error_msgs.append(str(reason))
            return
        for key, held, _ in given:
            bits(held).copy_(bits(state_dict[key]))

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"


def quantized_tables(model: nn.Module) -> dict[str, QuantizedTable]:
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantizedTable)}
