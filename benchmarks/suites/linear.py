"""`linear` on bf16 activations: quantize and multiply."""

from functools import partial

from ..dense import dense_cases

cases = partial(dense_cases, "linear")
