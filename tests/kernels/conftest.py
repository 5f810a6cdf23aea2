import pytest
import torch

import fp8blk


@pytest.fixture
def native_sm90():
    """So that a call which the sm90 kernels do not take fails, instead of going to another backend."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an sm90 GPU")
    with fp8blk.config(backend="native"):
        yield
