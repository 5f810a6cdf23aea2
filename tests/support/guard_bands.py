"""Puts poison around every tensor of a call: its operands, and whatever the op allocates.

The poison is 0xFF, which is NaN in every float type. So a read past an operand, or a result that is left
unwritten, shows in the values, and a stray write shows in the bands.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support.example_calls import as_tuple, map_tensors
from support.oracle import bits

_BAND_BYTES = 1 << 15
_POISON = 0xFF


def _among_poison(shape, strides, dtype, device, offset=0):
    """A poisoned buffer, and a tensor that starts `offset` elements after its first band."""
    reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    length = (offset + reach + 1 if all(shape) else offset) * dtype.itemsize
    buffer = torch.full((length + 2 * _BAND_BYTES,), _POISON, dtype=torch.uint8, device=device)
    return buffer, buffer.view(dtype).as_strided(shape, strides, _BAND_BYTES // dtype.itemsize + offset)


class _GuardedAllocations(TorchDispatchMode):
    """csrc/ops allocates with `empty_strided`, through the dispatcher."""

    def __init__(self):
        super().__init__()
        self.buffers = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace == "fp8blk" and args[0].is_cuda:
            with self:
                return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), *args, **kwargs)
        if func is not torch.ops.aten.empty_strided.default:
            return func(*args, **kwargs)
        buffer, tensor = _among_poison(*args, kwargs["dtype"], kwargs["device"])
        self.buffers.append(buffer)
        return tensor


def guarded(function, arguments):
    """`function(**arguments)` on guarded copies that have the same strides and offsets."""
    operands = []

    def guard(tensor):
        buffer, copy = _among_poison(
            tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.storage_offset()
        )
        bits(copy).copy_(bits(tensor))
        operands.append((buffer, buffer.clone()))
        return copy

    arguments = map_tensors(guard, arguments)
    if not operands[0][0].is_cuda:  # PyTorch's own ops write the results
        results, buffers = function(**arguments), []
    else:
        with _GuardedAllocations() as allocations:
            results = function(**arguments)
        buffers = allocations.buffers
        for result in as_tuple(results):
            assert result.untyped_storage().data_ptr() in [buffer.data_ptr() for buffer in buffers]

    now, before = (torch.cat(side) for side in zip(*operands, strict=True))
    assert torch.equal(now, before), "an operand, or the memory around it, was written"
    if buffers:
        bands = torch.cat([band for b in buffers for band in (b[:_BAND_BYTES], b[-_BAND_BYTES:])])
        assert (bands == _POISON).all(), "the memory around a result or a temporary was written"
    return results
