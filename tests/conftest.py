"""Runs each test that takes `device` on the CPU and on the GPU. `-m gpu` selects the CUDA cases."""

import os

import pytest
import torch

import fp8blk
from support.processes import return_spare_memory

pytest.register_assert_rewrite("support.oracle", "support.moe_layer", "support.fused_quantizers")

IS_XDIST_WORKER = "PYTEST_XDIST_WORKER" in os.environ


def why_no_gpu():
    if not torch.cuda.is_available():
        return "PyTorch sees no CUDA GPU"
    if not fp8blk.build_info()["cuda"]:
        return "fp8blk was built without its CUDA kernels"
    return None


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU")
    config.addinivalue_line("markers", "slow: compiles with Inductor, starts a process or runs for long")
    if IS_XDIST_WORKER:
        torch.set_num_threads(1)


def pytest_report_header():
    reason = why_no_gpu()
    devices = f"the CPU only ({reason})" if reason else f"the CPU and {torch.cuda.get_device_name()}"
    return f"fp8blk {fp8blk.__version__} at {fp8blk.__path__[0]}, torch {torch.__version__}, on {devices}"


def pytest_collection_modifyitems(items):
    if reason := why_no_gpu():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def finish_gpu_work(request):
    """Charges a kernel's fault to the test that launched it."""
    yield
    if request.node.get_closest_marker("gpu"):
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            if IS_XDIST_WORKER:
                os._exit(1)  # a fault ruins the CUDA context; xdist reports this test and starts a new worker
            raise
        return_spare_memory()


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()
