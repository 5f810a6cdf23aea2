"""Calls of `_layer_chain`, and their results in float64."""

import math

import torch

from support import oracle
from support.operands import random_operand

# Attention's output, hidden, intermediate and QKV. The kernel takes so small a layer only on few SMs.
SMALL, FEW_SMS = (768, 512, 768, 384), 5


def arguments(device, tokens, sizes=SMALL, dtype=torch.bfloat16):
    width, hidden, inner, outputs = sizes

    def values(*shape):
        return torch.randn(shape, device=device).to(dtype)

    def weight(name, n, k):
        w = random_operand(n, k, device=device, block_size=(128, 128))
        return {name: w.codes, f"{name}_scales": w.scales / math.sqrt(k)}

    return {
        "x": values(tokens, width),
        "residual": values(tokens, hidden),
        **weight("output", hidden, width),
        "mlp_norm": 1 + values(hidden) / 4,
        **weight("w13", 2 * inner, hidden),
        **weight("w2", hidden, inner),
        "qkv_norm": 1 + values(hidden) / 4,
        **weight("qkv", outputs, hidden),
        "qkv_bias": values(outputs),
        "norm_eps": 1e-6,
    }


def exact(call):
    """With no activation rounded."""

    def through(x, name):
        return x @ oracle.values(call[name], call[f"{name}_scales"], (128, 128)).T

    def normalized(x, name):
        return x * (x.square().mean(-1, keepdim=True) + call["norm_eps"]).rsqrt() * call[name].double()

    total = through(call["x"].double(), "output") + call["residual"]
    total = total + through(oracle.activated(through(normalized(total, "mlp_norm"), "w13")), "w2")
    bias = 0 if call["qkv_bias"] is None else call["qkv_bias"]
    return through(normalized(total, "qkv_norm"), "qkv") + bias, total
