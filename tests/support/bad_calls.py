"""Wrong tensors to pass to an op, and the message with which it refuses them."""

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from support.example_calls import map_tensors, raw
from support.operands import FP8

OTHER_DTYPES = (
    torch.float64,
    torch.float16,
    FP8,
    torch.float8_e5m2,
    torch.int8,
    torch.int32,
    torch.int64,
    torch.bool,
)


def t(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=torch.uint8 if dtype.itemsize == 1 else dtype).view(dtype)


def other_tensors(tensor):
    """Tensors that differ from this one in dtype, in rank or in one size."""
    shape = list(tensor.shape)
    yield from (t(*shape, dtype=dtype) for dtype in OTHER_DTYPES if dtype != tensor.dtype)
    shapes = [[], shape[1:], [1, *shape], [*shape, 1], [1, 1, *shape]]
    shapes += [
        [*shape[:d], size, *shape[d + 1 :]] for d, old in enumerate(shape) for size in (0, old + 1, old * 2)
    ]
    yield from (t(*other, dtype=tensor.dtype) for other in shapes)


def message_of(op, call):
    try:
        raw(op)(**call)
    except RuntimeError as error:
        return str(error)
    return ""


def message_on(where, op, call):
    if where in ("cpu", "cuda"):
        return message_of(op, map_tensors(lambda tensor: tensor.to(where), call))
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        fakes = map_tensors(lambda tensor: mode.from_tensor(tensor, static_shapes=where == "fake"), call)
        return message_of(op, fakes)
