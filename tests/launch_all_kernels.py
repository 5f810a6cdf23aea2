"""Launches every kernel, for `make test-gpu` to run under compute-sanitizer's memcheck."""

import torch

from support import all_kernels

if __name__ == "__main__":
    all_kernels.launch(all_kernels.calls("cuda", torch.cuda.current_device()))
