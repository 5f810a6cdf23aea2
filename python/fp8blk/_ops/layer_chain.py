"""A private op for what a dense layer does between two attentions. The compiler passes make it."""

import torch
from torch import Tensor

from .._backends.interface import Kind
from . import expectations as expect
from .gemm import check_bias
from .registry import define

BLOCK_SIZE = (128, 128)

ops = torch.ops.fp8blk


def check_layer_chain(
    x: Tensor, residual: Tensor, qkv_bias: Tensor | None, norm_eps: float, **weights: Tensor
) -> None:
    def rows_of(name: str, k: int) -> int:
        w = weights[name]
        expect.codes(name, w, "quantize_weight")
        expect.dims(name, w, "[N, K]")
        expect.shape(name, w, (w.shape[0], k), "it multiplies the result of the step before", x=x.shape)
        expect.weight_scales(f"{name}_scales", weights[f"{name}_scales"], name, w, BLOCK_SIZE)
        return w.shape[0]

    expect.epsilon("norm_eps", norm_eps)
    expect.floats("x", x)
    expect.dims("x", x, "[T, K]")
    hidden = rows_of("output", x.shape[1])
    given = {"output": weights["output"].shape}
    if (gate_and_up := rows_of("w13", hidden)) % 2:
        remedy = "pass the rows of gate and then those of up"
        raise expect.bad_shape("w13", weights["w13"], "an even number of rows", remedy)
    rows_of("w2", gate_and_up // 2)
    expect.shape("w2", weights["w2"], (hidden, gate_and_up // 2), "its result joins the residual", **given)
    rows_of("qkv", hidden)
    check_bias(qkv_bias, weights["qkv"])
    expect.dtype("residual", residual, (x.dtype,), "convert it with residual.to(x.dtype)")
    expect.shape("residual", residual, (x.shape[0], hidden), "expand it", x=x.shape, **given)
    for name in ("mlp_norm", "qkv_norm"):
        expect.floats(name, weights[name])
        expect.shape(name, weights[name], (hidden,), "pass one value for each row of output", **given)


def fake_layer_chain(x: Tensor, residual: Tensor, qkv: Tensor, **_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty((x.shape[0], qkv.shape[0])), x.new_empty(residual.shape)


def _reference(
    x: Tensor, residual: Tensor, qkv_bias: Tensor | None, norm_eps: float, options: int, **weights: Tensor
) -> tuple[Tensor, Tensor]:
    output, w13, w2, qkv = (
        (weights[name], weights[f"{name}_scales"]) for name in ("output", "w13", "w2", "qkv")
    )
    y = ops.linear(x, *output, options=options)
    *a, total = ops.rms_norm_quantize(y, weights["mlp_norm"], residual, norm_eps=norm_eps)
    a = ops.gemm_silu_mul_quantize(*a, *w13, product_dtype=x.dtype, options=options)
    y = ops.gemm(*a, *w2, out_dtype=x.dtype, options=options)
    *a, total = ops.rms_norm_quantize(y, weights["qkv_norm"], total, norm_eps=norm_eps)
    return ops.gemm(*a, *qkv, qkv_bias, out_dtype=x.dtype, options=options), total


layer_chain = define(
    "_layer_chain(Tensor x, Tensor residual, Tensor output, Tensor output_scales, Tensor mlp_norm,"
    " Tensor w13, Tensor w13_scales, Tensor w2, Tensor w2_scales, Tensor qkv_norm, Tensor qkv,"
    " Tensor qkv_scales, Tensor? qkv_bias, float norm_eps, int options=-1) -> (Tensor, Tensor)",
    Kind.COMPOSITE,
    check_layer_chain,
    fake_layer_chain,
    _reference,
)
"""Attention's output projection, a norm, a SwiGLU MLP, and the next layer's norm and QKV projection. Gives
that projection and the residual.

Weights have blocks of 128 x 128. With few tokens on sm90 one kernel does it all, whose results differ from
those of the separate ops by rounding.
"""
