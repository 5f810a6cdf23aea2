"""Turns a layer into one rank's share of it, in place. No code and no scale changes its value."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import _shards
from .._ops import expectations as expect
from .._ops.weights import shard_weight
from ..nn import Experts, Linear
from ..nn._expert_scales import to_height
from ..nn._layer import bits, frozen

_GPU_GROUP_MULTIPLE = 32


def _require(works: Callable[[int], bool], world_size: int, need: str) -> None:
    if not works(world_size):
        sizes = [size for size in range(1, max(2 * world_size, 16) + 1) if works(size)]
        raise expect.Refusal(
            f"cannot be split over {world_size} ranks, as {need}; use a world size of {expect.any_of(sizes)}"
        )


def _part_sizes(rows: int, parts: int | Sequence[int], head_dim: int | None) -> list[int]:
    sizes = [rows // parts] * parts if isinstance(parts, int) else list(parts)
    if sum(sizes) != rows:
        raise expect.Refusal(
            f"has {rows} output features, which are not parts={parts}; pass the size of each fused part"
        )
    if head_dim is not None and any(size % head_dim for size in sizes):
        raise expect.Refusal(
            f"has output features {sizes}, which are not whole heads of head_dim={head_dim}; "
            "pass the width of one head"
        )
    return sizes


def _shard_count(rows: int, head_dim: int | None, world_size: int) -> int:
    """Where there are fewer heads than ranks, neighbouring ranks hold the same one."""
    return world_size if head_dim is None else min(world_size, rows // head_dim)


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    return torch.cat([bits(piece) for piece in pieces]).view(pieces[0].dtype)


def by_column(
    layer: Linear, rank: int, world_size: int, parts: int | Sequence[int], head_dim: int | None
) -> None:
    sizes = _part_sizes(layer.out_features, parts, head_dim)
    units = [size // (head_dim or 1) for size in sizes]
    unit_name = "output features" if head_dim is None else "heads"
    _require(
        lambda ranks: all(n % ranks == 0 or (head_dim is not None and ranks % n == 0) for n in units),
        world_size,
        f"each needs an equal share of {' + '.join(map(str, units))} {unit_name}",
    )
    if world_size == 1:
        return
    counts = [_shard_count(size, head_dim, world_size) for size in sizes]
    indices = [rank * count // world_size for count in counts]

    # Blocks that begin with every shard of every part, so that the shards' scales can be joined.
    bn, bk = layer.block_size
    if bn == -1:
        height, part_scales = bn, [layer.weight_scale_inv] * len(sizes)
    else:
        height = math.gcd(bn, *(size // count for size, count in zip(sizes, counts, strict=True)))
        whole = to_height(layer.weight_scale_inv, layer.out_features, bn, height)
        part_scales = list(whole.split([size // height for size in sizes]))
    codes, scales, _ = zip(
        *(
            shard_weight(q, s, dim=0, rank=index, world_size=count, block_size=(height, bk))
            for q, s, index, count in zip(
                layer.weight.split(sizes), part_scales, indices, counts, strict=True
            )
        ),
        strict=True,
    )
    layer.weight = frozen(_joined(codes))
    layer.weight_scale_inv = frozen(scales[0] if bn == -1 else _joined(scales))
    if layer.bias is not None:
        biases = zip(layer.bias.split(sizes), indices, counts, strict=True)
        layer.bias = frozen(_joined([bias.chunk(count)[index] for bias, index, count in biases]))
    layer.out_features, layer.block_size = len(layer.weight), (height, bk)


def by_row(layer: Linear, rank: int, world_size: int) -> None:
    def has_gpu_groups(ranks: int) -> bool:
        bk = _shards.block_size((layer.out_features, layer.in_features), 1, ranks, layer.block_size)[1]
        return bk == layer.block_size[1] or bk % _GPU_GROUP_MULTIPLE == 0

    on_gpu = layer.weight.is_cuda
    _require(
        lambda ranks: layer.in_features % ranks == 0 and (not on_gpu or has_gpu_groups(ranks)),
        world_size,
        f"each needs an equal share of {layer.in_features} input features"
        + (f" that cuts blocks only at multiples of {_GPU_GROUP_MULTIPLE}" if on_gpu else ""),
    )
    codes, scales, layer.block_size = shard_weight(
        layer.weight,
        layer.weight_scale_inv,
        dim=1,
        rank=rank,
        world_size=world_size,
        block_size=layer.block_size,
    )
    layer.weight, layer.weight_scale_inv, layer.in_features = (
        frozen(codes),
        frozen(scales),
        layer.in_features // world_size,
    )
    if layer.bias is not None and rank != 0:  # the ranks' results are summed
        layer.bias = frozen(torch.zeros_like(layer.bias))


def by_expert(layer: Experts, rank: int, world_size: int) -> None:
    _require(
        lambda ranks: layer.num_experts % ranks == 0,
        world_size,
        f"each needs an equal share of {layer.num_experts} experts",
    )
    for name in layer._WEIGHTS:
        codes, scales, _ = shard_weight(
            getattr(layer, name),
            getattr(layer, f"{name}_scale_inv"),
            dim=0,
            rank=rank,
            world_size=world_size,
            block_size=layer._block,
        )
        setattr(layer, name, frozen(codes))
        setattr(layer, f"{name}_scale_inv", frozen(scales))
    for name in (*layer._INPUT_SCALES, *layer._BIASES):
        if (by_id := getattr(layer, name)) is not None:
            setattr(layer, name, frozen(by_id.chunk(world_size)[rank].clone()))
    layer.num_experts //= world_size
