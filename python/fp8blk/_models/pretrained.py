"""`from_pretrained`. transformers is imported only when it is called."""

import os
from typing import Any

from .convert import require_extra


def from_pretrained(name_or_folder: str | os.PathLike[str], model_class: Any = None, **kwargs: Any) -> Any:
    """Load a transformers model whose linear layers and experts run on fp8blk. Needs `fp8blk[models]`.

    An FP8 or MXFP4 checkpoint keeps its codes, scales and recipe. An unquantized one is quantized as it is
    read, to the same model as `convert` gives. Only safetensors are read, and no code from the checkpoint is
    run.

    Args:
        name_or_folder: a model on the Hugging Face Hub, or a local folder.
        model_class: one of transformers' model classes or auto classes, such as `AutoModel`. The default is
            the class that the checkpoint's config names.
        **kwargs: `device`, where the model goes (the CPU by default); `filter`, `skip`, `block_size` and
            `scale_format` as for `convert`, for an unquantized checkpoint; and those of transformers'
            `from_pretrained`, such as `dtype`, `device_map`, `revision` and `attn_implementation`.

    Raises:
        ValueError: the checkpoint is damaged or of an unknown form. It names the file and the tensor or key.
    """
    require_extra("fp8blk.from_pretrained")
    from .checkpoints.loading import load

    return load(name_or_folder, model_class, **kwargs)
