"""The ops of the backward pass as one call, for `all_kernels`."""

import torch

ops = torch.ops.fp8blk


def arguments(device, dtype):
    """One expert with two blocks of tokens, so that no block is left unspecified."""
    return {
        "h": torch.randn(130, 256, device=device).to(dtype),
        "offsets": torch.tensor([130], dtype=torch.int32, device=device),
        "places": torch.randint(-1, 130, (9, 2), dtype=torch.int32, device=device),
    }


def run(h, offsets, places):
    tokens, weights = (
        ops._quantize_both(h, None, offsets, True, True, "fp32"),
        ops._quantize_weight_both(h, True, "fp32"),
    )
    gradient = ops._weight_gradient(*tokens[2:], *tokens[2:], offsets, out_dtype=h.dtype)
    long_sum = [part.repeat(32, *[1] * (part.dim() - 1)) for part in tokens[2:]]
    split = ops._weight_gradient(*long_sum, *long_sum, None, out_dtype=h.dtype)
    results = (
        split,
        *tokens,
        *weights,
        gradient,
        ops._transpose_codes(weights[0]),
        ops._sum_slots(h, places),
    )
    if h.dtype == torch.float32:
        return results
    return *results, *ops._swiglu_gradient(
        h, h[:, :128], tokens[1][:, 0], offsets, None, 1.0, 0.0, True, "fp32"
    )
