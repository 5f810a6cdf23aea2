"""Each thread's settings, packed into the `options` word that the products take."""

import contextlib
import enum
import functools
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from . import _library

AMBIENT = -1

# In the order of csrc/ops/options.h. Exported programs hold the positions, so new names go last.
BACKENDS = ("auto", "native", "cutlass", "triton", "weight_only", "deep_gemm", "flashinfer", "reference")
MAX_NUM_SMS = 0xFFFF

_BACKEND_BITS = 0xF
_BATCH_INVARIANT_BIT = 0x10
_NUM_SMS_SHIFT = 8
_NUM_SMS_BITS = MAX_NUM_SMS << _NUM_SMS_SHIFT


@dataclass(frozen=True)
class Options:
    """What `config` sets."""

    backend: str = "auto"
    batch_invariant: bool = False
    num_sms: int | None = None


class _Unset(enum.Enum):
    KEEP = enum.auto()


class _State(threading.local):
    def __init__(self) -> None:
        # AMBIENT outside every config block. Not a class default: dynamo would guard on the class alone.
        self.options = AMBIENT


def _backend_bits(name: object, source: str) -> int:
    """Letter case, spaces, hyphens and underscores do not count: "DeepGEMM" is "deep_gemm"."""
    if isinstance(name, str):
        letters = name.strip().lower().replace("-", "").replace("_", "").replace(" ", "")
        for bits, backend in enumerate(BACKENDS):
            if letters == backend.replace("_", ""):
                return bits
    raise ValueError(
        f"{source} is {name!r}, expected one of {', '.join(map(repr, BACKENDS))}; "
        "'auto' picks the fastest that can do the call"
    )


state = _State()
DEFAULT = _backend_bits(os.environ.get("FP8BLK_BACKEND", "").strip() or "auto", "fp8blk: FP8BLK_BACKEND")


def current_word() -> int:
    return DEFAULT if state.options == AMBIENT else state.options


def word_with_at_most(num_sms: int) -> int:
    word = current_word()
    return word & ~_NUM_SMS_BITS | min(word >> _NUM_SMS_SHIFT or num_sms, num_sms) << _NUM_SMS_SHIFT


def options_of(word: int) -> Options:
    return _unpack(current_word() if word == AMBIENT else word)


@functools.cache
def _unpack(word: int) -> Options:
    backend = BACKENDS[word & _BACKEND_BITS]
    return Options(backend, bool(word & _BATCH_INVARIANT_BIT), word >> _NUM_SMS_SHIFT or None)


def is_options_word(options: int) -> bool:
    unknown_bits = options & ~(_BACKEND_BITS | _BATCH_INVARIANT_BIT | _NUM_SMS_BITS)
    return options == AMBIENT or (not unknown_bits and options & _BACKEND_BITS < len(BACKENDS))


def config(
    backend: str | _Unset = _Unset.KEEP,
    batch_invariant: bool | _Unset = _Unset.KEEP,
    num_sms: int | None | _Unset = _Unset.KEEP,
) -> contextlib.AbstractContextManager[None]:
    """Set how this thread's products run inside a `with` block, in eager and compiled code.

    Blocks nest, and an argument left out keeps its outer value. Outside every block the values are
    `backend="auto", batch_invariant=False, num_sms=None`, unless the environment variable `FP8BLK_BACKEND`
    named another backend when fp8blk was imported.

    Args:
        backend: "auto" takes the fastest that can do the call. Any other raises if it cannot: "native" and
            "cutlass" (sm90, sm100), "triton" (sm89 and later, AMD), "weight_only" (sm80 and later, with
            unquantized activations), the installed "deep_gemm" or "flashinfer", or "reference" (plain
            PyTorch). On CPU tensors "auto", "native" and "cutlass" are the reference.
        batch_invariant: make a row's bits independent of M and of the row's place.
        num_sms: the most SMs that a product may occupy, or None for all.
    """
    given = options = 0
    if backend is not _Unset.KEEP:
        given |= _BACKEND_BITS
        options |= _backend_bits(backend, "fp8blk.config: backend")
    if batch_invariant is not _Unset.KEEP:
        if not isinstance(batch_invariant, bool):
            raise ValueError(
                f"fp8blk.config: batch_invariant is {batch_invariant!r}, expected True or False; "
                "leave it out to keep the outer value"
            )
        given |= _BATCH_INVARIANT_BIT
        options |= _BATCH_INVARIANT_BIT if batch_invariant else 0
    if num_sms is not _Unset.KEEP:
        is_count = isinstance(num_sms, int) and not isinstance(num_sms, bool) and 0 < num_sms <= MAX_NUM_SMS
        if num_sms is not None and not is_count:
            raise ValueError(
                f"fp8blk.config: num_sms is {num_sms!r}, expected an int from 1 to {MAX_NUM_SMS}; "
                "pass None to use every SM"
            )
        given |= _NUM_SMS_BITS
        options |= (num_sms or 0) << _NUM_SMS_SHIFT
    return _override(given, options)


@contextlib.contextmanager
def _override(given: int, options: int) -> Iterator[None]:
    outer = state.options
    # Dynamo cannot trace the C call, and need not: the functions put the word into the graph.
    is_eager = not torch.compiler.is_dynamo_compiling()
    state.options = current_word() & ~given | options
    if is_eager:
        _library.set_ambient_options(state.options)
    try:
        yield
    finally:
        state.options = outer
        if is_eager:
            _library.set_ambient_options(outer)
