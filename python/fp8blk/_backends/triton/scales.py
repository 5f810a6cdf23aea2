"""Scales inside a kernel: working them out, and reading and writing each storage."""

import triton
import triton.language as tl

from .portable import to_float

INF_BITS = tl.constexpr(0x7F800000)
_NAN_BITS = tl.constexpr(0x7FC00000)
_SMALLEST_BITS = tl.constexpr(0x00400000)  # 2**-127 is a subnormal, so exponent byte 0 is a special case


@triton.jit
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    """Ordered as the magnitudes are, with NaN above Inf. A maximum of floats would drop NaN."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(amax_bits: tl.tensor, eps: tl.tensor, POWER_OF_TWO: tl.constexpr) -> tl.tensor:
    amax = tl.maximum(amax_bits.to(tl.float32, bitcast=True), tl.full((), eps, tl.float32))
    bits = tl.maximum(tl.div_rn(amax, 448.0).to(tl.int32, bitcast=True), _SMALLEST_BITS)
    if POWER_OF_TWO:
        bits = tl.where(bits == _SMALLEST_BITS, bits, (bits + 0x7FFFFF) & INF_BITS)
    return tl.where(amax_bits < INF_BITS, bits, _NAN_BITS).to(tl.float32, bitcast=True)


@triton.jit
def store_scales(
    rows: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    stride: tl.tensor,
    scales: tl.tensor,
    mask: tl.tensor,
) -> None:
    """Writes one group's scales. `rows` points to the start of each row's."""
    if rows.dtype.element_ty == tl.int32:
        word = (rows + group // 4 * stride).to(tl.pointer_type(tl.uint8))
        tl.store(word + group % 4, (scales.to(tl.int32, bitcast=True) >> 23).to(tl.uint8), mask)
        for byte in tl.static_range(1, 4):
            tl.store(word + byte, 0, tl.where((group == groups - 1) & (byte > group % 4), mask, False))
    else:
        tl.store(rows + group * stride, scales, mask)


@triton.jit
def _from_exponents(exponents: tl.tensor) -> tl.tensor:
    bits = tl.where(exponents == 255, _NAN_BITS, tl.maximum(exponents << 23, _SMALLEST_BITS))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def load_scales(rows: tl.tensor, group: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """One group's scales as float32."""
    if rows.dtype.element_ty == tl.int32:
        return _from_exponents(tl.load(rows + group // 4 * stride) >> group % 4 * 8 & 0xFF)
    elif rows.dtype.element_ty == tl.uint8:
        return _from_exponents(tl.load(rows + group * stride).to(tl.int32))
    else:
        return to_float(tl.load(rows + group * stride))
