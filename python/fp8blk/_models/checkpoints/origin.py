"""What a loaded model remembers of its checkpoint, so that saving it again drops nothing."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...nn._layer import bits
from .plan import on_its_own
from .readers import Entry
from .spellings import Spelling
from .weights import Matrix, Weight


@dataclass
class AsPublished:
    """A checkpoint with MXFP4 weights or MXFP8 tables, which readers know only as its publisher has it."""

    config: dict[str, Any]
    spellings: dict[str, Spelling]
    forms: dict[str, tuple[tuple[int, ...], torch.dtype]]
    """The shape and the dtype of each tensor of the spellings."""
    in_bf16: set[str]

    def narrowed(self, name: str, tensor: Tensor) -> Tensor:
        """In bf16 again, if it is one that transformers keeps in float32 and its values are still bf16's."""
        was_widened = name in self.in_bf16 and tensor.dtype == torch.float32
        return tensor.bfloat16() if was_widened and torch.equal(tensor, tensor.bfloat16().float()) else tensor

    def tensors(self, matrix: Matrix, weight: Weight, bn: int) -> dict[str, Tensor]:
        spelling, weight = self.spellings[matrix.name], weight.at_height(bn)
        codes, scales = weight.codes, weight.scales
        if matrix.is_transposed and not spelling.is_in_groups:
            codes, scales = codes.mT, scales.mT
        stored = {}
        for name, tensor in (
            (spelling.codes, codes),
            (spelling.scale, scales),
            (spelling.input_scale, weight.input_scale),
        ):
            if name is not None and tensor is not None:
                shape, dtype = self.forms[name]
                tensor = (
                    bits(tensor).view(dtype)
                    if tensor.element_size() == dtype.itemsize == 1
                    else tensor.to(dtype)
                )
                stored[name] = on_its_own(tensor).reshape(shape)
        return stored


@dataclass
class Origin:
    conversions: set[Any] | None = None
    """transformers' conversions that applied, or None if the model was not read from a checkpoint."""
    names: dict[str, list[str]] = field(default_factory=dict)
    """The stored names of each route, by its first target."""
    cache: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """What only servers use, such as the KV cache's scales and a draft layer."""
    weights: list[tuple[Entry, Weight]] = field(default_factory=list)
    """The quantized weights among those."""
    published: AsPublished | None = None
    config_keys: dict[str, Any] = field(default_factory=dict)
    """Those that transformers has respelled, such as DeepSeek V4's `compress_ratios`, which SGLang reads."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Origin":
        return self  # it never changes
