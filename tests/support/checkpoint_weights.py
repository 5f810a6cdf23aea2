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


def assert_linear(y, x, weights, block_size, power_of_two, bias=None):
    """`y` is x, quantized, times the stored weights, which are fused in this order."""
    group = (1, block_size[1])
    a = oracle.values(*oracle.quantize(x.flatten(0, -2), group, power_of_two), group)
    assert y.shape[:-1] == x.shape[:-1] and y.dtype == x.dtype
    oracle.assert_product(y.flatten(0, -2), a, torch.cat([values(*w, block_size) for w in weights]), bias)


def tokens(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def held_bytes(*holders):
    """Of every tensor that these objects refer to, counting shared memory once."""
    found = [value for holder in holders for value in vars(holder).values()]
    found += [value for holder in found if isinstance(holder, dict) for value in holder.values()]
    storages = [value.untyped_storage() for value in found if isinstance(value, torch.Tensor)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
