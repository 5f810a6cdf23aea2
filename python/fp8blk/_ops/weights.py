"""The ops that prepare a weight once, when it is loaded."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _formats, _preparation, _scales, _shards
from .._backends.interface import Kind
from .._backends.reference import quantizers, weight_tools
from . import expectations as expect
from .expectations import Refusal
from .no_gradient import refuse_gradient
from .registry import define
from .scales import powers_of_two

_WEIGHT = "Tensor q, Tensor scales, int[] block_size=[128, 128]"


def check_quantized_weight(q: Tensor, scales: Tensor, block_size: Sequence[int]) -> None:
    expect.weight_codes("q", q)
    expect.dims("q", q, "[N, K]", "[E, N, K]")
    expect.block_size(block_size)
    expect.weight_scales("scales", scales, "q", q, block_size)


def check_quantize_weight(w: Tensor, block_size: Sequence[int], scale_format: str) -> None:
    expect.floats("w", w)
    expect.dims("w", w, "[N, K]", "[E, N, K]")
    expect.block_size(block_size)
    expect.choice("scale_format", scale_format, _scales.FORMATS)


def _empty_weight(
    like: Tensor, shape: Sequence[int], block_size: Sequence[int], scale_format: str
) -> tuple[Tensor, Tensor]:
    packed = scale_format == "ue8m0"
    scales_shape = _scales.weight_shape(shape, block_size, packed)
    scales = like.new_empty(scales_shape, dtype=torch.int32 if packed else torch.float32)
    return like.new_empty(shape, dtype=torch.float8_e4m3fn), scales


def fake_quantize_weight(w: Tensor, block_size: Sequence[int], scale_format: str) -> tuple[Tensor, Tensor]:
    return _empty_weight(w, w.shape, block_size, scale_format)


_QUANTIZE_WEIGHT = (
    'quantize_weight(Tensor w, int[] block_size=[128, 128], *, str scale_format="fp32") -> (Tensor, Tensor)'
)
_quantize_weight = define(
    _QUANTIZE_WEIGHT, Kind.CONVERSION, check_quantize_weight, fake_quantize_weight, quantizers.quantize_weight
)


def quantize_weight(
    w: Tensor, block_size: Sequence[int] = (128, 128), *, scale_format: str = "fp32"
) -> tuple[Tensor, Tensor]:
    """Quantize a weight, with one scale for each block, by the arithmetic of `quantize`.

    Args:
        w: `[N, K]` or `[E, N, K]`, bf16, fp16 or fp32.
        block_size: `(bn, bk)`, where -1 is the whole dimension. The last blocks may be short.
        scale_format: as for `quantize`.

    Returns:
        Codes of w's shape, and contiguous scales `[..., ceil(N / bn), ceil(K / bk)]`. Packed scales have a
        row for each weight row: `[..., N, ceil(ceil(K / bk) / 4)]`.
    """
    results: tuple[Tensor, Tensor] = _quantize_weight(w, block_size, scale_format=scale_format)
    return refuse_gradient("quantize_weight", results, w)


def check_dequantize_weight(dtype: torch.dtype, **weight: Any) -> None:
    check_quantized_weight(**weight)
    expect.choice("dtype", dtype, expect.FLOAT_DTYPES)


def fake_dequantize_weight(q: Tensor, dtype: torch.dtype, **_: object) -> Tensor:
    return q.new_empty(_formats.weight_shape(q), dtype=dtype)


_dequantize_weight = define(
    f"dequantize_weight({_WEIGHT}, *, ScalarType dtype=bfloat16) -> Tensor",
    Kind.CONVERSION,
    check_dequantize_weight,
    fake_dequantize_weight,
    quantizers.dequantize_weight,
)


def dequantize_weight(
    q: Tensor, scales: Tensor, block_size: Sequence[int] = (128, 128), *, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """Undo `quantize_weight`: `code * scale` in fp32, rounded once to `dtype` (bf16, fp16 or fp32).

    `q` may also be an MXFP4 weight `[..., N, K / 2]`, with `block_size=(1, 32)`.
    """
    w: Tensor = _dequantize_weight(q, scales, block_size, dtype=dtype)
    return refuse_gradient("dequantize_weight", w, q, scales)


def prepare_weight(
    q: Tensor, scales: Tensor, block_size: Sequence[int] = (128, 128)
) -> tuple[Tensor, Tensor, tuple[int, int]]:
    """A weight in the form in which its device multiplies it fastest. Call it once, after loading.

    Fine blocks whose scales are powers of two, such as MXFP8's, become blocks of (128, 128), or of (1, 128)
    if some rows are far smaller than their neighbours. No row changes by more than 1e-4 of its norm, and the
    result takes at most 1.1 times the memory. Where that cannot be had, or nothing is gained, the arguments
    come back themselves. So does an MXFP4 weight, which the kernels read as it is.

    The result's shapes depend on the values, so this waits for the GPU and is not in `torch.ops.fp8blk`.

    Args:
        q, scales, block_size: a weight `[N, K]` or `[E, N, K]`, as for `dequantize_weight`.

    Returns:
        Codes, scales and the block size to use with them.
    """
    try:
        expect.one_device({"q": q, "scales": scales})
        check_quantized_weight(q, scales, block_size)
        if _preparation.has_values(q):
            expect.one_scale_a_block("scales", scales, q, block_size)
    except Refusal as reason:
        raise RuntimeError(f"fp8blk.prepare_weight: {reason}") from None
    to = _preparation.choose_block_size([(q, scales)], block_size)
    if to is None:
        return q, scales, (block_size[0], block_size[1])
    shifted = _preparation.shift(q, scales, block_size, to)
    return shifted.codes, shifted.scales, to


def check_requantize_weight(to: Sequence[int], scale_format: str, **weight: Any) -> None:
    check_quantized_weight(**weight)
    expect.block_size(to, "to")
    expect.choice("scale_format", scale_format, _scales.FORMATS)


def fake_requantize_weight(
    q: Tensor, to: Sequence[int], scale_format: str, **_: object
) -> tuple[Tensor, Tensor]:
    return _empty_weight(q, _formats.weight_shape(q), to, scale_format)


_requantize_weight = define(
    'requantize_weight(Tensor q, Tensor scales, int[] block_size, *, int[] to, str scale_format="fp32")'
    " -> (Tensor, Tensor)",
    Kind.PYTORCH,
    check_requantize_weight,
    fake_requantize_weight,
    weight_tools.requantize_weight,
)


def requantize_weight(
    q: Tensor, scales: Tensor, block_size: Sequence[int], *, to: Sequence[int], scale_format: str = "fp32"
) -> tuple[Tensor, Tensor]:
    """Quantize a weight again, in another recipe. This rounds its values a second time.

    The bytes are those of `quantize_weight` on the fp32 values, which are never held whole.

    Args:
        q, scales, block_size: a weight `[N, K]` or `[E, N, K]`, as for `dequantize_weight`.
        to: the new block size.
        scale_format: of the new scales, as for `quantize_weight`. MXFP8 is `to=(1, 32)` with "ue8m0".
    """
    return _requantize_weight(q, scales, block_size, to=to, scale_format=scale_format)


def fake_requantize_weight_ue8m0(q: Tensor, block_size: Sequence[int], **_: object) -> tuple[Tensor, Tensor]:
    return fake_requantize_weight(q, block_size, "ue8m0")


_requantize_weight_ue8m0 = define(
    f"requantize_weight_ue8m0({_WEIGHT}) -> (Tensor, Tensor)",
    Kind.PYTORCH,
    check_quantized_weight,
    fake_requantize_weight_ue8m0,
    weight_tools.requantize_weight_ue8m0,
)


def requantize_weight_ue8m0(
    q: Tensor, scales: Tensor, block_size: Sequence[int] = (128, 128)
) -> tuple[Tensor, Tensor]:
    """Quantize a weight again in the same blocks, with powers of two as scales. This rounds its values.

    Returns:
        Codes, and packed int32 scales with a row for each weight row.
    """
    return _requantize_weight_ue8m0(q, scales, block_size)


def check_shard_weight(q: Tensor, dim: int, rank: int, world_size: int, **weight: Any) -> None:
    check_quantized_weight(q, **weight)
    if not -q.dim() <= dim < q.dim():
        raise Refusal(
            f"dim is {dim}, expected {-q.dim()} to {q.dim() - 1} for q {expect.show(q.shape)}; "
            "-2 splits the output features N, and -1 the input features K"
        )
    if world_size < 1:
        raise Refusal(f"world_size is {world_size}, expected a count >= 1; pass the number of shards")
    if not 0 <= rank < world_size:
        raise Refusal(
            f"rank is {rank}, expected 0 to {world_size - 1} for world_size {world_size}; ranks count from 0"
        )
    if q.shape[dim] % world_size != 0:
        size = int(q.shape[dim])
        divisors = [d for d in range(1, min(size, max(2 * world_size, 16)) + 1) if size % d == 0]
        raise Refusal(
            f"world_size is {world_size}, expected a divisor of {size}, which is dim {dim} of q "
            f"{expect.show(q.shape)}; shards are equal, so use a world_size of {expect.any_of(divisors)}, "
            f"or pad that dimension to {size + -size % world_size}"
        )
    weight_format, k = _formats.format_of(q), _formats.weight_shape(q)[-1]
    splits_k = dim % q.dim() == q.dim() - 1 and world_size > 1
    if splits_k and weight_format.block_size and k // world_size % weight_format.block_size[1] != 0:
        raise Refusal(
            f"world_size is {world_size}, expected one that cuts K = {expect.show(k)} into whole blocks of "
            f"{weight_format.block_size[1]}; {weight_format.name} has no other blocks, so use fewer shards, "
            "or make the weight FP8 with requantize_weight"
        )


def fake_shard_weight(
    q: Tensor, scales: Tensor, dim: int, rank: int, world_size: int, block_size: Sequence[int]
) -> tuple[Tensor, Tensor]:
    shard = q.new_empty(_shards.shape(q.shape, dim, world_size))
    block = _shards.block_size(_formats.weight_shape(q), dim, world_size, block_size)
    packed = scales.dtype == torch.int32
    return shard, scales.new_empty(_scales.weight_shape(_formats.weight_shape(shard), block, packed))


_SHARD_WEIGHT = (
    "shard_weight(Tensor q, Tensor scales, *, int dim, int rank, int world_size,"
    " int[] block_size=[128, 128]) -> (Tensor, Tensor)"
)
_shard_weight = define(
    _SHARD_WEIGHT, Kind.PYTORCH, check_shard_weight, fake_shard_weight, weight_tools.shard_weight
)


def shard_weight(
    q: Tensor, scales: Tensor, *, dim: int, rank: int, world_size: int, block_size: Sequence[int] = (128, 128)
) -> tuple[Tensor, Tensor, tuple[int, int]]:
    """Copy one of a weight's equal shards, changing no code and no scale.

    Where shards cut blocks, the block's side becomes its greatest common divisor with the shard's, and
    scales are repeated: K = 384 in two gives blocks of (128, 64).

    Args:
        q, scales, block_size: a weight `[N, K]` or `[E, N, K]`, as for `dequantize_weight`.
        dim: the dimension of q to split. `world_size` must divide it.
        rank: which shard, from 0.

    Returns:
        Codes, scales in the dtype they came in, and the block size to use with them, the same on every rank.
    """
    shard, shard_scales = _shard_weight(
        q, scales, dim=dim, rank=rank, world_size=world_size, block_size=block_size
    )
    return shard, shard_scales, _shards.block_size(_formats.weight_shape(q), dim, world_size, block_size)


def check_to_fnuz(q: Tensor, scales: Tensor) -> None:
    expect.codes("q", q, "quantize_weight")
    expect.scale_storage("scales", scales)


def fake_to_fnuz(q: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape, dtype=torch.float8_e4m3fnuz), scales.new_empty(scales.shape)


_TO_FNUZ = "to_fnuz(Tensor q, Tensor scales) -> (Tensor, Tensor)"
_to_fnuz = define(_TO_FNUZ, Kind.PYTORCH, check_to_fnuz, fake_to_fnuz, weight_tools.to_fnuz)


def to_fnuz(q: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The same values as `float8_e4m3fnuz` codes, for AMD's kernels. Both tensors may have any shape.

    The same bits mean half as much there, so scales are doubled, in their own dtype. -0 becomes 0, and NaN
    stays NaN. A scale too large to double in its dtype becomes Inf, or NaN if it is an exponent byte.
    """
    return _to_fnuz(q, scales)


def check_dequantize_mxfp4(blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> None:
    expect.dtype("blocks", blocks, (torch.uint8,), "pass the bytes, with .view(torch.uint8)")
    remedy = "a group of 32 values is 16 bytes, so split the rows with .unflatten(-1, (-1, 16))"
    if blocks.dim() < 2 or blocks.shape[-1] != 16:
        raise expect.bad_shape("blocks", blocks, "[..., G, 16]", remedy)
    expect.scale_storage("scales", scales)
    expected = _scales.activation_shape(blocks.shape[:-1], 1, scales.dtype == torch.int32)
    remedy = "pass one scale for each group of 16 bytes; int32 scales hold four a word"
    expect.shape("scales", scales, expected, remedy, blocks=blocks.shape)
    expect.choice("dtype", dtype, expect.FLOAT_DTYPES)


def fake_dequantize_mxfp4(blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return blocks.new_empty((*blocks.shape[:-2], blocks.shape[-2] * 32), dtype=dtype)


_dequantize_mxfp4 = define(
    "dequantize_mxfp4(Tensor blocks, Tensor scales, *, ScalarType dtype=bfloat16) -> Tensor",
    Kind.PYTORCH,
    check_dequantize_mxfp4,
    fake_dequantize_mxfp4,
    weight_tools.dequantize_mxfp4,
)


def dequantize_mxfp4(blocks: Tensor, scales: Tensor, *, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """The values of an MXFP4 tensor: `value * scale` in fp32, rounded once to `dtype` (bf16, fp16 or fp32).

    Args:
        blocks: uint8 `[..., G, 16]`, two E2M1 values a byte, the low half first.
        scales: exponent bytes `[..., G]`, or the same scales in any other storage.

    Returns:
        `[..., 32 G]`.
    """
    return _dequantize_mxfp4(blocks, scales, dtype=dtype)


def fake_pack_weight_scales(q: Tensor, scales: Tensor, block_size: Sequence[int]) -> Tensor:
    shape = _scales.weight_shape(_formats.weight_shape(q), block_size, packed=True)
    return scales.new_empty(shape, dtype=torch.int32)


_pack_weight_scales = define(
    f"pack_weight_scales({_WEIGHT}) -> Tensor",
    Kind.PYTORCH,
    check_quantized_weight,
    fake_pack_weight_scales,
    weight_tools.pack_weight_scales,
    powers_of_two,
)


def pack_weight_scales(q: Tensor, scales: Tensor, block_size: Sequence[int] = (128, 128)) -> Tensor:
    """A weight's scales as packed int32, with a row for each weight row. Only q's shape is read.

    As in `pack_ue8m0`, a scale that is not a power of two is an error, except during graph capture.
    """
    return _pack_weight_scales(q, scales, block_size)


def fake_unpack_weight_scales(q: Tensor, scales: Tensor, block_size: Sequence[int]) -> Tensor:
    shape = _scales.weight_shape(_formats.weight_shape(q), block_size, packed=False)
    return scales.new_empty(shape, dtype=torch.float32)


_unpack_weight_scales = define(
    f"unpack_weight_scales({_WEIGHT}) -> Tensor",
    Kind.PYTORCH,
    check_quantized_weight,
    fake_unpack_weight_scales,
    weight_tools.unpack_weight_scales,
)


def unpack_weight_scales(q: Tensor, scales: Tensor, block_size: Sequence[int] = (128, 128)) -> Tensor:
    """A weight's scales, from any storage, as float32 with one for each block. Only q's shape is read."""
    return _unpack_weight_scales(q, scales, block_size)
