"""A whole mixture of experts in one op."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._backends.interface import Kind
from .._backends.reference import capturable
from . import expectations as expect
from .gemm import check_operand_weight, product_keywords
from .no_gradient import refuse_gradient
from .registry import Default, define

_ONE = Default(1.0)


def check_moe(
    x: Tensor,
    w13: Tensor,
    w13_scales: Tensor,
    w2: Tensor,
    w2_scales: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    block_size: Sequence[int],
    activation: str,
    **_: object,
) -> None:
    expect.floats("x", x)
    expect.dims("x", x, "[T, H]")
    check_operand_weight("x", x, "w13", w13, w13_scales, "[E, 2I, H]", block_size)
    experts, gate_and_up, hidden = w13.shape
    if gate_and_up % 2 != 0:
        raise expect.bad_shape("w13", w13, "an even number of rows", "stack gate on top of up")
    expect.codes("w2", w2, "quantize_weight")
    expect.shape("w2", w2, (experts, hidden, gate_and_up // 2), "pass it as [E, H, I]", w13=w13.shape)
    expect.weight_scales("w2_scales", w2_scales, "w2", w2, block_size)
    expect.dtype("topk_ids", topk_ids, (torch.int32, torch.int64), "convert it with .int()")
    expect.dims("topk_ids", topk_ids, "[T, top_k]")
    expected = (x.shape[0], topk_ids.shape[1])
    expect.shape("topk_ids", topk_ids, expected, "pass one row for each token", x=x.shape)
    expect.floats("topk_weights", topk_weights)
    expect.shape("topk_weights", topk_weights, expected, "pass one for each id", topk_ids=topk_ids.shape)
    expect.choice("activation", activation, ("silu", "gelu"))


def fake_moe(x: Tensor, topk_ids: Tensor, combine: bool, **_: object) -> Tensor:
    return x.new_empty(x.shape if combine else (*topk_ids.shape, x.shape[1]))


_MOE = (
    "moe(Tensor x, Tensor w13, Tensor w13_scales, Tensor w2, Tensor w2_scales, Tensor topk_ids,"
    ' Tensor topk_weights, *, int[] block_size=[128, 128], str activation="silu",'
    " float routed_scaling_factor=1.0, bool apply_router_weight_on_input=False, bool combine=True,"
    " int options=-1) -> Tensor"
)
_moe = define(_MOE, Kind.PRODUCT, check_moe, fake_moe, capturable.moe)


def moe(
    x: Tensor,
    w13: Tensor,
    w13_scales: Tensor,
    w2: Tensor,
    w2_scales: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    block_size: Sequence[int] = (128, 128),
    activation: str = "silu",
    routed_scaling_factor: float = _ONE,
    apply_router_weight_on_input: bool = False,
    combine: bool = True,
) -> Tensor:
    """Run each token through its experts' gated MLPs and sum their weighted outputs in slot order.

    Args:
        x: `[T, H]`, bf16, fp16 or fp32.
        w13, w13_scales: the gate and up projections `[E, 2I, H]`, gate first.
        w2, w2_scales: the down projections `[E, H, I]`.
        topk_ids: int32 or int64 `[T, top_k]`. A slot whose id is outside `[0, E)` contributes zero.
        topk_weights: `[T, top_k]`, bf16, fp16 or fp32.
        block_size: of both weights. The native kernels need a bk of 32, 64 or 128.
        activation: "silu" (SwiGLU), or "gelu" in its exact form (GeGLU).
        routed_scaling_factor: multiplies every output.
        apply_router_weight_on_input: weight each slot's input and not its output.
        combine: if False, return each slot's weighted output and not their sum.

    Returns:
        `[T, H]`, or `[T, top_k, H]` without `combine`, in x's dtype.
    """
    keywords = product_keywords(block_size)
    if activation != "silu":
        keywords["activation"] = activation
    if type(routed_scaling_factor) is not Default:
        keywords["routed_scaling_factor"] = routed_scaling_factor
    if apply_router_weight_on_input:
        keywords["apply_router_weight_on_input"] = True
    if not combine:
        keywords["combine"] = False
    out: Tensor = _moe(x, w13, w13_scales, w2, w2_scales, topk_ids, topk_weights, **keywords)
    return refuse_gradient("moe", out, x, w13, w13_scales, w2, w2_scales, topk_weights)
