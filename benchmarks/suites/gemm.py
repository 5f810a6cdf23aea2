"""`gemm` on quantized activations."""

from functools import partial

from ..dense import dense_cases

cases = partial(dense_cases, "gemm")
