"""e4m3 codes to and from other types, with or without the hardware's help."""

import triton
import triton.language as tl

from .portable import INTERPRETED, from_float


def _widening_ptx(kind: str, shift: int, mask: int, rebias: int, overflow: int) -> str:
    """Four codes in $2 to two pairs of 16-bit floats in $0 and $1, in three instructions a code.

    Each byte is sign-extended, and shifted and masked so that its fields lie at the low end of the float's
    exponent and the high end of its mantissa. A multiplication by `rebias` then gives the value, subnormal or
    not. The NaN code reads as 480, the only value to overflow when multiplied by `overflow`, and Inf * 0
    is NaN.
    """
    constants = {"rebias": rebias, "overflow": overflow, "zero": 0x8000}
    lines = [".reg .b32 pair<2>, probe, rebias, overflow, zero"]
    lines += [f"mov.b32 {name}, {bits * 0x10001:#x}" for name, bits in constants.items()]
    lines += ["prmt.b32 pair0, $2, 0, 0x9180", "prmt.b32 pair1, $2, 0, 0xB3A2"]
    for index, pair in enumerate(("pair0", "pair1")):
        lines += [
            f"shl.b32 {pair}, {pair}, {shift}",
            f"and.b32 {pair}, {pair}, {mask * 0x10001:#x}",
            f"fma.rn.{kind}x2 {pair}, {pair}, rebias, zero",
            f"fma.rn.{kind}x2 probe, {pair}, overflow, zero",
            f"fma.rn.{kind}x2 ${index}, probe, zero, {pair}",
        ]
    return "{" + "".join(f"{line};\n" for line in lines) + "}"


_TO_FP16 = tl.constexpr(_widening_ptx("f16", shift=7, mask=0xBF80, rebias=0x5C00, overflow=0x5880))
_TO_BF16 = tl.constexpr(_widening_ptx("bf16", shift=4, mask=0x87F0, rebias=0x7B80, overflow=0x7B10))


@triton.jit
def upconvert(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The exact values of codes that are held as int8."""
    if INTERPRETED:
        values = (codes.to(tl.int32) << 20 & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120
        return from_float(tl.where(tl.abs(values) > 448, float("nan"), values), dtype)
    elif dtype == tl.float16:
        return tl.inline_asm_elementwise(_TO_FP16, "=r,=r,r", [codes], tl.float16, is_pure=True, pack=4)
    else:
        values = tl.inline_asm_elementwise(_TO_BF16, "=r,=r,r", [codes], tl.bfloat16, is_pure=True, pack=4)
        return values.to(dtype)


@triton.jit
def widen_e2m1(pairs: tl.tensor) -> tl.tensor:
    """Rows of MXFP4's bytes as e4m3 codes of the same values, held as int8."""
    halves = tl.interleave(pairs, pairs >> 4).to(tl.int32)
    magnitudes = halves & 0b0111
    codes = tl.where(magnitudes < 2, magnitudes * 0x30, magnitudes * 4 + 0x30)
    return (codes | (halves & 0b1000) << 4).to(tl.int8)


@triton.jit
def halve_to_fnuz(codes: tl.tensor) -> tl.tensor:
    """Codes held as int8, as the e4m3fnuz bytes of half the value. That type's NaN is where -0 was."""
    magnitudes = codes & 0x7F
    bytes_ = tl.where(magnitudes == 0x7F, -0x80, tl.where(magnitudes == 0, 0, codes))
    return bytes_.to(tl.int8)


@triton.jit
def encode(values: tl.tensor, IN_HARDWARE: tl.constexpr) -> tl.tensor:
    """The bytes of the nearest codes, with ties to even, saturated, and 0x7F for NaN."""
    if IN_HARDWARE:
        return values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        magnitudes = tl.minimum(tl.abs(values), 448.0)
        bits = magnitudes.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
        # Floats near 2**14 are as far apart as subnormal codes, so the addition does the rounding.
        subnormal = (magnitudes + 2.0**14).to(tl.int32, bitcast=True) & 0xF
        sign = values.to(tl.int32, bitcast=True) >> 24 & 0x80
        bytes_ = tl.where(magnitudes < 2.0**-6, subnormal, normal) | sign
        return tl.where(values != values, 0x7F, bytes_).to(tl.uint8)
