"""Stops AOTInductor from making a package that would give an op the wrong dtype."""

import torch

from .expectations import Refusal


def refuse_misread_dtype() -> None:
    """Before torch 2.12 a package passes float32 for float16, and so on (pytorch/pytorch#169157)."""
    if torch.__version__ >= "2.12":
        return
    from torch._inductor.virtualized import V

    if V.aot_compilation:
        raise Refusal(
            f"AOTInductor in torch {torch.__version__} would pass it the wrong dtype; "
            "use torch 2.12 or newer, or torch.compile"
        )
