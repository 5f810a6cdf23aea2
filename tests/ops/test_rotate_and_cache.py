"""The private op that the vLLM plugin puts between the QKV projection and attention."""

import pytest
import torch

from fp8blk._ops.attention import rotate_and_cache

POSITIONS, BLOCKS, BLOCK_SLOTS = 50, 24, 16


def expected_heads(x, weight, angles, interleaved):
    """In float64, as a product of complex numbers."""
    x, half = x.double(), angles.shape[1] // 2
    if weight is not None:
        x = x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight.double()
    real = torch.arange(half) * 2 if interleaved else torch.arange(half)
    imaginary = real + (1 if interleaved else half)
    turned = torch.complex(x[..., real], x[..., imaginary]) * torch.complex(
        *angles.double()[:, None].chunk(2, -1)
    )
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


@pytest.mark.parametrize(
    ("tokens", "heads", "size", "rotary_size", "interleaved", "has_norm", "dtype"),
    [
        (1, (32, 8), 128, 128, False, True, torch.bfloat16),
        (300, (9, 3), 64, 64, False, False, torch.bfloat16),
        (380, (32, 8), 128, 128, False, True, torch.bfloat16),  # a thread has several heads
        (379, (9, 5), 256, 64, True, True, torch.float16),
        (7, (5, 1), 256, 64, False, True, torch.float16),
        (7, (4, 2), 128, 96, False, False, torch.float16),
        (7, (3, 1), 128, 64, True, True, torch.bfloat16),
        (7, (3, 1), 64, 64, True, False, torch.bfloat16),
        (7, (2, 2), 80, 20, False, True, torch.bfloat16),  # the kernel has no such heads
    ],
)
@pytest.mark.parametrize("layout", ["heads first", "slots first", None])
def test_heads_and_cache(device, tokens, heads, size, rotary_size, interleaved, has_norm, dtype, layout):
    torch.manual_seed(0)
    widths = (heads[0], heads[1], heads[1])
    before = torch.randn(tokens, sum(widths), size, dtype=dtype)
    angles = torch.rand(POSITIONS, rotary_size // 2) * 7
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1).to(dtype)
    positions = torch.randint(POSITIONS, (tokens,))
    weights = [torch.randn(size, dtype=dtype) if has_norm else None for _ in "qk"]
    slots = torch.randperm(BLOCKS * BLOCK_SLOTS)[: max(tokens - 2, 1)]  # the last tokens are padding
    slots[1:2], slots[2:3] = -1, BLOCKS * BLOCK_SLOTS
    cache = torch.zeros(BLOCKS, heads[1], BLOCK_SLOTS, 2 * size, dtype=dtype, device=device)
    if layout == "slots first":
        cache = cache.transpose(1, 2).contiguous().transpose(1, 2)

    q, k, v = before.to(device, copy=True).split(widths, 1)
    on_device = [None if x is None else x.to(device) for x in (positions, cos_sin, *weights, slots)]
    written = (cache, on_device[4]) if layout else (None, None)
    rotate_and_cache(q, k, v, *on_device[:2], interleaved, *on_device[2:4], 1e-5, *written)

    *given, values = before.split(widths, 1)
    for got, x, weight in zip((q, k), given, weights, strict=True):
        expected = expected_heads(x, weight, cos_sin[positions], interleaved)
        torch.testing.assert_close(
            got.cpu().double(), expected, rtol=torch.finfo(dtype).eps * 0.51, atol=1e-5
        )
    assert torch.equal(v.cpu(), values)
    expected_cache = torch.zeros_like(cache, device="cpu")
    for token, slot in enumerate(slots.tolist() if layout else ()):
        if 0 <= slot < BLOCKS * BLOCK_SLOTS:
            expected_cache[slot // BLOCK_SLOTS, :, slot % BLOCK_SLOTS] = torch.cat(
                [k[token], v[token]], 1
            ).cpu()
    assert torch.equal(cache.cpu(), expected_cache)
