"""`torch.ops.fp8blk`, by family. An op's check, fake, schema and typed function stand together.

Eager decoding is bound by the host, so a typed function calls its op directly, and passes no keyword that has
its default: each one passed costs parsing time.
"""

from .. import _config, _library
from . import (  # noqa: F401
    attention,
    gemm,
    into,
    layer_chain,
    moe,
    quantize,
    questions,
    route,
    routed_moe,
    scales,
    training,
    weights,
)

if _library.IS_BUILT:
    _library.load_kernels(_config.DEFAULT)
