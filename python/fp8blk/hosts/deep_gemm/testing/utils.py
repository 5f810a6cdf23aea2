"""What DeepGEMM's tests choose their cases with."""

import functools
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

Test = Callable[..., None]


def get_arch_major() -> int:
    """9 on Hopper, and 10 on a B200."""
    return torch.cuda.get_device_capability()[0]


def test_filter(condition: Callable[[], bool]) -> Callable[[Test], Test]:
    """A decorator that runs a test only if `condition()` holds."""

    def decorate(test: Test) -> Test:
        @functools.wraps(test)
        def filtered(*args: Any, **kwargs: Any) -> None:
            if condition():
                test(*args, **kwargs)
            else:
                print(f"{test.__name__} is left out by its filter")

        return filtered

    return decorate


def ignore_env(name: str, condition: Callable[[], bool]) -> Callable[[Test], Test]:
    """A decorator that hides an environment variable from a test if `condition()` holds."""

    def decorate(test: Test) -> Test:
        @functools.wraps(test)
        def without_variable(*args: Any, **kwargs: Any) -> None:
            with mock.patch.dict(os.environ):
                if condition():
                    os.environ.pop(name, None)
                test(*args, **kwargs)

        return without_variable

    return decorate
