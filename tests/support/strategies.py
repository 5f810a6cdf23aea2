"""What hypothesis draws from. Values come from torch's generator, under a drawn seed."""

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from support.operands import FLOATS, SCALE_DTYPES, restrided
from support.oracle import bits

# The same examples in every run. `device` is the only fixture, and has no state.
SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))

floats = st.sampled_from(FLOATS)
scale_dtypes = st.sampled_from((torch.float32, *SCALE_DTYPES))
exponent_dtypes = st.sampled_from([dtype for dtype in SCALE_DTYPES if dtype not in FLOATS])
scale_formats = st.sampled_from(("fp32", "pow2", "ue8m0"))
scale_layouts = st.sampled_from(("tma", "column", "row"))
strip_groups = st.sampled_from((128, 64, 32))
block_sizes = st.just((128, 128)) | st.tuples(
    st.sampled_from((1, 128, 64, 32, 48, 3, 256, -1)), st.sampled_from((128, 32, 64, 96, 256, -1))
)


def seed_torch(data):
    torch.manual_seed(data.draw(st.integers(0, 2**16), label="seed"))


def sizes(greatest):
    """Any size from 0, and often one at the edge of a tile or a block."""
    edges = [base + step for base in (16, 32, 64, 128, 256, 384, 512, 1024) for step in (0, -1, 1, 8)]
    return st.sampled_from([edge for edge in edges if edge <= greatest]) | st.integers(0, greatest)


def _scattered(tensor, order, gaps, offset):
    strides, stride = [0] * tensor.dim(), 1
    for dim, gap in zip(order, gaps, strict=True):
        strides[dim] = stride + gap
        stride = strides[dim] * max(tensor.shape[dim], 1)
    storage = bits(tensor).new_zeros(offset + stride)
    return storage.as_strided(tensor.shape, strides, offset).copy_(bits(tensor)).view(tensor.dtype)


def laid_out(data, tensor, name):
    """The same values: as they are, in a usual layout, or with any order of dimensions, gaps and offset."""
    dims = tensor.dim()
    gaps = st.lists(st.sampled_from((0, 0, 0, 1, 3, 16)), min_size=dims, max_size=dims)
    anyhow = st.tuples(st.permutations(range(dims)[::-1]), gaps, st.sampled_from((0, 1, 4, 16, 129)))
    layout = data.draw(st.none() | st.sampled_from(("padded", "tma")) | anyhow, label=f"layout of {name}")
    if layout is None or dims == 0:
        return tensor
    return restrided(tensor, layout) if isinstance(layout, str) else _scattered(tensor, *layout)


def all_laid_out(data, arguments, but=()):
    return {
        name: laid_out(data, value, name) if torch.is_tensor(value) and name not in but else value
        for name, value in arguments.items()
    }
