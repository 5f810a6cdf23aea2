"""The host-side C++. Importing this skips the importing tests where it was not built."""

import pytest

host = pytest.importorskip(
    "fp8blk_host",
    reason="fp8blk_host is not in the wheel; run `make test`, or `make host` and set PYTHONPATH=build/host",
    exc_type=ModuleNotFoundError,
)


def import_sm100():
    return pytest.importorskip(
        "fp8blk_sm100",
        reason="`make host` builds fp8blk_sm100 only where it finds nvcc",
        exc_type=ModuleNotFoundError,
    )
