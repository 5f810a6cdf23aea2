"""CUTLASS's stock blockwise GEMM, which is in libfp8blk.so beside our own kernels."""

from functools import partial

from .interface import Backend
from .native import call_library, why_unavailable

BACKEND = Backend({op: partial(call_library, "cutlass", op) for op in ("gemm", "linear")}, why_unavailable)
