"""Each thread's settings, packed into the `options` word that the products take."""

import contextlib
import enum
import threading
from collections.abc import Iterator
from typing import Literal

import torch

from . import _library

AMBIENT = -1

_BACKENDS = ("auto", "native", "cutlass")
_BACKEND_BITS = 0xF
_BATCH_INVARIANT_BIT = 0x10
_NUM_SMS_SHIFT = 8
_MAX_NUM_SMS = 0xFFFF
_NUM_SMS_BITS = _MAX_NUM_SMS << _NUM_SMS_SHIFT


class _Unset(enum.Enum):
    KEEP = enum.auto()


class _State(threading.local):
    def __init__(self) -> None:
        # AMBIENT outside every config block. Not a class default: dynamo would guard on the class alone.
        self.options = AMBIENT


state = _State()


def is_options_word(options: int) -> bool:
    unknown_bits = options & ~(_BACKEND_BITS | _BATCH_INVARIANT_BIT | _NUM_SMS_BITS)
    return options == AMBIENT or (not unknown_bits and options & _BACKEND_BITS < len(_BACKENDS))


def config(
    backend: Literal["auto", "native", "cutlass"] | _Unset = _Unset.KEEP,
    batch_invariant: bool | _Unset = _Unset.KEEP,
    num_sms: int | None | _Unset = _Unset.KEEP,
) -> contextlib.AbstractContextManager[None]:
    """Set how this thread's products run inside a `with` block, in eager and compiled code.

    Blocks nest, and an argument left out keeps its outer value. Outside every block the values are
    `backend="auto", batch_invariant=False, num_sms=None`. None of them changes a result on the CPU,
    which is always batch invariant.

    Args:
        backend: "native" is fp8blk's own kernels, which "auto" picks. "cutlass" is CUTLASS's stock GEMM,
            for `gemm` and `linear` with block_size (128, 128) or (1, 128); other products raise under it.
        batch_invariant: make a row's bits independent of M and of the row's place.
        num_sms: the most SMs that a product may occupy, or None for all.
    """
    given = options = 0
    if backend is not _Unset.KEEP:
        if backend not in _BACKENDS:
            raise ValueError(
                f"fp8blk.config: backend is {backend!r}, expected 'auto', 'native' or 'cutlass'; "
                "'auto' picks the fastest kernel"
            )
        given |= _BACKEND_BITS
        options |= _BACKENDS.index(backend)
    if batch_invariant is not _Unset.KEEP:
        if not isinstance(batch_invariant, bool):
            raise ValueError(
                f"fp8blk.config: batch_invariant is {batch_invariant!r}, expected True or False; "
                "leave it out to keep the outer value"
            )
        given |= _BATCH_INVARIANT_BIT
        options |= _BATCH_INVARIANT_BIT if batch_invariant else 0
    if num_sms is not _Unset.KEEP:
        is_count = isinstance(num_sms, int) and not isinstance(num_sms, bool) and 0 < num_sms <= _MAX_NUM_SMS
        if num_sms is not None and not is_count:
            raise ValueError(
                f"fp8blk.config: num_sms is {num_sms!r}, expected an int from 1 to {_MAX_NUM_SMS}; "
                "pass None to use every SM"
            )
        given |= _NUM_SMS_BITS
        options |= (num_sms or 0) << _NUM_SMS_SHIFT
    return _override(given, options)


@contextlib.contextmanager
def _override(given: int, options: int) -> Iterator[None]:
    outer = state.options
    outer_word = 0 if outer == AMBIENT else outer
    # Dynamo cannot trace the C call, and need not: the functions put the word into the graph.
    is_eager = not torch.compiler.is_dynamo_compiling()
    state.options = outer_word & ~given | options
    if is_eager:
        _library.set_ambient_options(state.options)
    try:
        yield
    finally:
        state.options = outer
        if is_eager:
            _library.set_ambient_options(outer_word)
