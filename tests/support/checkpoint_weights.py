"""Weights as a checkpoint holds them, and what the hosts' layers must make of them."""

import torch

import fp8blk
from support import oracle

MX = (1, 32)


def compressed_tensors_config():
    common = {"type": "float", "num_bits": 8, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": common | {"strategy": "block", "block_structure": [128, 128], "dynamic": False},
        "input_activations": common | {"strategy": "group", "group_size": 128, "dynamic": True},
    }
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"0": group}}


def stored(n, k, block_size=(128, 128), scale_dtype=torch.float32):
    """Codes and scales. Every block has a scale of its own, so that one taken from a neighbour shows."""
    w = torch.randn(n, k) * torch.outer(torch.logspace(-1, 0, n), torch.logspace(-1, 0, k))
    is_exponent = scale_dtype.itemsize == 1
    codes, scales = fp8blk.quantize_weight(w, block_size, scale_format="pow2" if is_exponent else "fp32")
    return codes, scales.to(torch.float8_e8m0fnu).view(scale_dtype) if is_exponent else scales.to(scale_dtype)


def values(codes, scales, block_size):
    """float64, with no help from fp8blk."""
    if scales.dtype.itemsize == 1:
        scales = scales.view(torch.float8_e8m0fnu)
    return oracle.values(codes, scales.float(), block_size)


def assert_linear(y, x, weights, block_size, power_of_two, bias=None, group_size=None):
    """`y` is x, quantized, times the stored weights, which are fused in this order.

    A prepared weight has another `group_size` than the stored blocks.
    """
    group = (1, group_size or block_size[1])
    a = oracle.values(*oracle.quantize(x.flatten(0, -2), group, power_of_two), group)
    assert y.shape[:-1] == x.shape[:-1] and y.dtype == x.dtype
    w = torch.cat([values(*weight, block_size) for weight in weights])
    if group[1] == block_size[1]:
        oracle.assert_product(y.flatten(0, -2), a, w, bias)
    else:  # preparing rounds the smallest codes, which a single result near zero can show
        assert oracle.relative_error(y.flatten(0, -2), a @ w.T + (0 if bias is None else bias)) < 2.5e-3


def experts_result(x, w13, w2, ids, weights, group_size, activate, biases=(0, 0)):
    """float64, for any activation. `w13` and `w2` hold values, and an id of -1 counts for nothing."""
    group = (1, group_size)

    def product(rows, w, bias):
        quantized = oracle.values(*oracle.quantize(rows.flatten(0, 1).float(), group), group).view(rows.shape)
        return torch.einsum("tsk,tsnk->tsn", quantized, w[ids]) + (bias[ids] if torch.is_tensor(bias) else 0)

    slots = product(activate(product(x[:, None].expand(-1, ids.shape[1], -1), w13, biases[0])), w2, biases[1])
    return (slots * (weights * (ids >= 0))[..., None]).sum(1)


def swiglu(limit=torch.inf, alpha=1, beta=0, interleaved=False):
    def activate(h):
        gate, up = (h[..., 0::2], h[..., 1::2]) if interleaved else h.chunk(2, -1)
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)

    return activate


def tokens(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def held_bytes(*holders):
    """Of every tensor that these objects refer to, counting shared memory once."""
    found = [value for holder in holders for value in vars(holder).values()]
    found += [value for holder in found if isinstance(holder, dict) for value in holder.values()]
    storages = [value.untyped_storage() for value in found if isinstance(value, torch.Tensor)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
