"""The kernels of the `triton` and `weight_only` backends. Only this package imports Triton.

Triton compiles a kernel again whenever an integer argument becomes 1, stops being a multiple of 16 or
outgrows 32 bits. So each argument that depends on M is in `do_not_specialize`, and each stride is an int64.
"""
