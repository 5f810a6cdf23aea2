"""The ops in plain PyTorch: what runs on the CPU, and what the CUDA kernels are held to.

Arguments arrive checked, by name and with their defaults filled in. Big tensors are worked in pieces, so
that temporaries stay small.
"""

from .capturable import BACKEND as BACKEND
