"""A private op for what a server does between the QKV projection and attention."""

import torch
from torch import Tensor

from .._backends.interface import Kind
from . import expectations as expect
from .expectations import Refusal
from .into import fake_nothing
from .registry import define

HEAD_SIZES, ROTARY_MULTIPLE = (64, 128, 256), 16
"""What the CUDA kernel takes, in bf16 or fp16. Anything else goes to the reference."""


def check_rotate_and_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    norm_eps: float,
    cache: Tensor | None,
    slots: Tensor | None,
    **_: object,
) -> None:
    def like_q(name: str, tensor: Tensor, *shape: int) -> None:
        expect.dtype(name, tensor, (q.dtype,), "convert it to q's dtype")
        expect.shape(name, tensor, shape, "reshape it", q=q.shape, k=k.shape)

    expect.floats("q", q)
    expect.dims("q", q, "[T, heads, D]")
    expect.dims("k", k, "[T, heads, D]")
    expect.dims("cos_sin", cos_sin, "[positions, R]")
    tokens, heads, size = q.shape[0], k.shape[1], q.shape[2]
    like_q("k", k, tokens, heads, size)
    like_q("v", v, tokens, heads, size)
    like_q("cos_sin", cos_sin, *cos_sin.shape)
    if cos_sin.shape[0] == 0 or cos_sin.shape[1] % 2 or cos_sin.shape[1] > size:
        expected = f"rows of an even length up to {size}"
        raise expect.bad_shape(
            "cos_sin", cos_sin, expected, "pass each position's cosines and then its sines"
        )
    expect.dtype("positions", positions, (torch.int64,), "convert it with .long()")
    expect.shape("positions", positions, (tokens,), "pass one for each token", q=q.shape)
    if (q_weight is None) != (k_weight is None) or (cache is None) != (slots is None):
        raise Refusal("q_weight and k_weight, and cache and slots, are pairs; pass both of a pair or neither")
    if q_weight is not None and k_weight is not None:
        like_q("q_weight", q_weight, size)
        like_q("k_weight", k_weight, size)
    if cache is not None and slots is not None:
        expect.dims("cache", cache, "[blocks, heads, slots, 2D]")
        like_q("cache", cache, cache.shape[0], heads, cache.shape[2], 2 * size)
        expect.dtype("slots", slots, (torch.int64,), "convert it with .long()")
        if slots.dim() != 1 or slots.shape[0] > tokens:
            raise expect.bad_shape("slots", slots, "at most one for each token", "cut it to q's length")
    expect.epsilon("norm_eps", norm_eps)


def _rotated(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    cos, sin = angles.float()[:, None].chunk(2, -1)
    size = angles.shape[1]
    first, second = (x[..., :size:2], x[..., 1:size:2]) if interleaved else x[..., :size].chunk(2, -1)
    pairs = torch.stack([first * cos - second * sin, second * cos + first * sin], -1 if interleaved else -2)
    return torch.cat([pairs.flatten(-2), x[..., size:]], -1)


def _reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    interleaved: bool,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    norm_eps: float,
    cache: Tensor | None,
    slots: Tensor | None,
) -> None:
    angles = cos_sin[positions.clamp(0, len(cos_sin) - 1)]
    for heads, weight in ((q, q_weight), (k, k_weight)):
        x = heads.float()
        if weight is not None:
            x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm_eps) * weight.float()
        heads.copy_(_rotated(x, angles, interleaved))
    if cache is not None and slots is not None:
        blocks, block_slots = cache.shape[0], cache.shape[2]
        kept = (slots >= 0) & (slots < blocks * block_slots)
        entries = torch.cat([k, v], -1)[: len(slots)]
        cache[slots[kept] // block_slots, :, slots[kept] % block_slots] = entries[kept]


rotate_and_cache = define(
    "_rotate_and_cache(Tensor(a!) q, Tensor(b!) k, Tensor v, Tensor positions, Tensor cos_sin,"
    " bool interleaved, Tensor? q_weight, Tensor? k_weight, float norm_eps, Tensor(c!)? cache,"
    " Tensor? slots) -> ()",
    Kind.COMPOSITE,
    check_rotate_and_cache,
    fake_nothing,
    _reference,
)
"""Normalizes and rotates the heads of q and k in place, in fp32, and writes k and v to their slots.

A token whose slot is missing or outside the cache is not written. A position outside `cos_sin` is clamped.
"""
