"""One layer's forward and backward passes, with their quantizers, and the weight gradient alone.

M is the number of tokens. "step" gives both gradients, and "frozen" only the input's. The weight gradient's
operands are quantized beforehand, in the layout that each entrant wants; "+=" adds it into fp32. "moe step"
takes experts x top-k x hidden x intermediate. Its bf16 form is built on `torch._grouped_mm`, with the steps
between the products run eagerly or compiled.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import fp8blk
from fp8blk import training
from fp8blk._command.bench import peers
from fp8blk._command.bench.contest import Case, Contest, Entrant, label
from fp8blk._command.bench.operands import DEVICE, OWN_CODES, SAME_CODES, relative_error
from fp8blk._command.bench.timing import race

from ..mixture import random_routing
from . import Selection

SHAPES = [(4096, 4096), (14336, 4096), (7168, 2048)]
OTHER_SHAPES = [(2112, 7168), (4096, 12288), (1536, 2048), (1024, 1024)]
MOE_SHAPES = [(128, 8, 2048, 768)]  # Qwen3-30B-A3B
_THREE_PRODUCTS_DEEP = 0.09  # the error of a gradient that has passed through so many

_ops = torch.ops.fp8blk


def cases(selection: Selection) -> Iterator[Case]:
    dense = {
        "step": _step,
        "frozen": _frozen,
        "weight gradient": partial(_weight_gradient, False),
        "weight gradient +=": partial(_weight_gradient, True),
    }
    rows = [
        (op, build, shape) for op, build in dense.items() for shape in selection.shapes(SHAPES, OTHER_SHAPES)
    ]
    for op, build, shape in rows + [("moe step", _moe_step, shape) for shape in selection.shapes(MOE_SHAPES)]:
        for tokens in selection.m((8192,), (3000,)):
            yield Case(op, label(shape), tokens, f"M={tokens}", partial(build, tokens, *shape), race)


def _normal(*shape: int, deviation: float = 1) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_(0, deviation)


def _passes(
    layer: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor, _: int
) -> tuple[Tensor, ...]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = layer(*leaves)
    gradients = torch.autograd.grad(out, leaves, grad)
    return out.detach(), *gradients


def _contest_of_passes(
    layers: dict[str, Callable[..., Tensor]], inputs: Sequence[Tensor], tolerance: float, flops: int
) -> Contest:
    """Only the first rows of each result are compared, which spares copies of whole stacks of experts."""
    grad = torch.randn_like(layers["bf16"](*inputs))
    expected = [result[:32].float() for result in _passes(layers["bf16"], inputs, grad, 0)]

    def error(results: Sequence[Tensor]) -> float:
        errors = [relative_error(rows, result[:32]) for rows, result in zip(expected, results, strict=True)]
        return float(torch.tensor(errors).max())  # which keeps a NaN

    entrants = [
        Entrant(
            name,
            "ours" if name == "fp8blk" else "bf16",
            partial(_passes, layer, inputs, grad),
            error,
            tolerance,
        )
        for name, layer in layers.items()
    ]
    return Contest(entrants, flops=flops)


def _step(tokens: int, n: int, k: int) -> Contest:
    inputs = (_normal(tokens, k), _normal(n, k, deviation=k**-0.5))
    return _contest_of_passes(
        {"fp8blk": training.linear, "bf16": F.linear}, inputs, OWN_CODES, 6 * tokens * n * k
    )


def _frozen(tokens: int, n: int, k: int) -> Contest:
    w = _normal(n, k, deviation=k**-0.5)
    quantized = fp8blk.quantize_weight(w)
    layers = {"fp8blk": lambda x: fp8blk.linear(x, *quantized), "bf16": lambda x: F.linear(x, w)}
    return _contest_of_passes(layers, [_normal(tokens, k)], OWN_CODES, 4 * tokens * n * k)


def _weight_gradient(adds: bool, tokens: int, n: int, k: int) -> Contest:
    grad, x = _normal(tokens, n), _normal(tokens, k)
    a, b = fp8blk.quantize(grad.T), fp8blk.quantize(x.T)
    expected = fp8blk.dequantize(*a, dtype=torch.float32) @ fp8blk.dequantize(*b, dtype=torch.float32).T
    error = partial(relative_error, expected)
    blocks = [part for t in (grad, x) for part in _ops._quantize_both(t, None, None, False, True, "fp32")[2:]]

    def cublaslt(_: int) -> Tensor:
        groups = F.ScalingType.BlockWise1x128
        return F.scaled_mm(a[0], b[0].t(), a[1], groups, b[1], groups, output_dtype=torch.bfloat16)

    def deep_gemm(total: Tensor) -> None:
        peers.deep_gemm(False).fp8_gemm_nt(a, b, total, c=total, recipe=(1, 1, 128), compiled_dims="mn")

    def adding(add: Callable[[Tensor], None]) -> Callable[[int], Tensor]:
        total, first = torch.zeros_like(expected), []

        def call(_: int) -> Tensor:
            add(total)
            first[:] = first or [total.clone()]
            return total if torch.cuda.is_current_stream_capturing() else first[0]

        return call

    # DeepGEMM has only the form that adds, and torch gives cuBLASLt only the other.
    entrants = [Entrant("D +=", "peer", adding(deep_gemm), error, SAME_CODES, in_place=True)]
    if adds:
        ours = adding(lambda total: _ops._add_weight_gradient(total, *blocks, None))
        entrants.insert(0, Entrant("fp8blk", "ours", ours, error, SAME_CODES, in_place=True))
    else:
        entrants = [
            Entrant("fp8blk", "ours", lambda _: _ops._weight_gradient(*blocks, None), error, SAME_CODES),
            Entrant("gemm", "extra", lambda _: fp8blk.gemm(*a, *b, block_size=(1, 128)), error, SAME_CODES),
            Entrant("L", "peer", cublaslt, error, SAME_CODES),
            *entrants,
            Entrant("bf16", "bf16", lambda _: grad.T @ x, error, OWN_CODES),
        ]
    return Contest(entrants, flops=2 * tokens * n * k)


def _bf16_moe(ids: Tensor, x: Tensor, w13: Tensor, w2: Tensor, weights: Tensor) -> Tensor:
    experts, order = ids.flatten().sort(stable=True)
    each_expert = torch.arange(len(w13), dtype=ids.dtype, device=ids.device)
    offsets = torch.searchsorted(experts, each_expert, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], w13.mT, offsets).chunk(2, dim=-1)
    hidden = F.silu(gate) * up * weights.flatten()[order, None].to(x.dtype)
    y = torch._grouped_mm(hidden, w2.mT, offsets)
    return y[order.argsort()].unflatten(0, ids.shape).sum(1)


def _moe_step(tokens: int, experts: int, top_k: int, hidden: int, inner: int) -> Contest:
    x = _normal(tokens, hidden)
    ids, weights = random_routing(x, experts, top_k)
    w13 = _normal(experts, 2 * inner, hidden, deviation=hidden**-0.5)
    w2 = _normal(experts, hidden, inner, deviation=inner**-0.5)
    layers = {
        "fp8blk": lambda x, w13, w2, weights: training.moe(x, w13, w2, ids, weights),
        "bf16": partial(_bf16_moe, ids),
        "compiled": partial(torch.compile(_bf16_moe, dynamic=False), ids),
    }
    flops = 18 * ids.numel() * hidden * inner
    return _contest_of_passes(layers, (x, w13, w2, weights), _THREE_PRODUCTS_DEEP, flops)
