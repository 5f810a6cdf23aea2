"""Steps that are spelled one way on some GPUs, and another way on others or in Triton's interpreter."""

from collections.abc import Iterable

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def _interpreted_range(*bounds: int | tl.tensor, **hints: int) -> Iterable[int]:
    # The interpreter's own range calls int() on arrays, which NumPy refuses from 2.4 on.
    return range(*(bound.handle.data.item() if isinstance(bound, tl.tensor) else bound for bound in bounds))


loop = _interpreted_range if INTERPRETED else tl.range


@triton.jit
def wait_for_inputs(OVERLAPS: tl.constexpr) -> None:
    """Must come before a kernel's first load or store: the kernel before it may still be running."""
    if OVERLAPS:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def to_float(values: tl.tensor) -> tl.tensor:
    if INTERPRETED and values.dtype == tl.bfloat16:  # It misreads subnormals.
        return (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return values.to(tl.float32)


@triton.jit
def from_float(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if INTERPRETED and dtype == tl.bfloat16:  # It truncates.
        bits = values.to(tl.uint32, bitcast=True)
        rounded = tl.where(values != values, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(dtype)


@triton.jit
def store_rounded(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, from_float(values, pointers.dtype.element_ty), mask)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # It multiplies the bits of bf16 values as integers.
        return tl.dot(to_float(left), to_float(right))
    elif left.dtype == tl.float32:
        return tl.dot(left, right, input_precision="tf32x3")
    else:
        return tl.dot(left, right)
