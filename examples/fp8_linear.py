"""Puts a model's linear layers on fp8blk's ops: what the other examples share."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

import fp8blk

Product = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


def quantize_and_multiply(x: Tensor, w: Tensor, w_scales: Tensor, bias: Tensor | None) -> Tensor:
    a, a_scales = torch.ops.fp8blk.quantize(x)
    return torch.ops.fp8blk.gemm(a, a_scales, w, w_scales, bias, out_dtype=x.dtype)


compiled_quantize_and_multiply = torch.compile(quantize_and_multiply, fullgraph=True, dynamic=True)


class Fp8Linear(nn.Module):
    def __init__(self, linear: nn.Linear, product: Product) -> None:
        super().__init__()
        w, w_scales = fp8blk.quantize_weight(linear.weight.detach())
        self.w = nn.Buffer(w)
        self.w_scales = nn.Buffer(w_scales)
        self.bias = linear.bias
        self.product = product

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2).detach()  # no longer a view, so the compiler does not guard on x's own shape
        return self.product(rows, self.w, self.w_scales, self.bias).unflatten(0, x.shape[:-1])


def quantize_linears(model: nn.Module, product: Product = compiled_quantize_and_multiply) -> list[str]:
    """Replaces every nn.Linear inside `model` and returns their names."""
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    if not names:
        raise SystemExit(f"{type(model).__name__} has no nn.Linear layers to quantize")
    for name in names:
        model.set_submodule(name, Fp8Linear(model.get_submodule(name), product))
    return names
