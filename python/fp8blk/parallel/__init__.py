"""Styles for `torch.distributed.tensor.parallel.parallelize_module` that split the layers of `fp8blk.nn`."""

from ._styles import ColwiseParallel, ExpertParallel, RowwiseParallel

__all__ = ["ColwiseParallel", "ExpertParallel", "RowwiseParallel"]
