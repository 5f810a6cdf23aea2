"""The product without scales that DeepGEMM's tests measure themselves against."""

import torch
from torch import Tensor


@torch.no_grad()
def cublaslt_gemm_nt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    """`d = a @ b.T + c` by torch's cuBLASLt, for plain tensors of FP8 or 16 bits."""
    if a.element_size() == 1:
        one = a.new_ones((), dtype=torch.float32)
        product = torch._scaled_mm(a.contiguous(), b.contiguous().T, one, one, out_dtype=d.dtype)
    else:
        product = torch.mm(a, b.T) if a.dtype == d.dtype else torch.mm(a, b.T, out_dtype=d.dtype)
    d.copy_(product if c is None else product + c)
