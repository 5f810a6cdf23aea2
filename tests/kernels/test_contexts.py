"""Green contexts, new threads, and a GPU that is out of memory."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import fp8blk
from fp8blk import _config, _conformance
from fp8blk._backends.choice import why_unavailable
from fp8blk._library import describe_plan
from support import all_kernels
from support.example_calls import KERNEL_OPS, as_tuple, example_call, raw
from support.green_contexts import GreenContext, current_context
from support.operands import random_pair
from support.oracle import assert_product, assert_same_bits
from support.processes import output_of

pytestmark = pytest.mark.gpu

SHAPES = [(1, 576, 7168), (16, 2112, 7168), (4096, 7168, 2048), (4096, 2112, 7168), (1024, 256, 7168)]
SPLITS = {
    "16 SMs": {"sms": 16},
    "64 SMs": {"sms": 64},
    "what 112 SMs leave": {"sms": 112, "remainder": True},
    "what 120 SMs leave": {"sms": 120, "remainder": True},
    "32 scattered SMs": {"sms": 32, "scattered": True},
    "2 scattered SMs": {"sms": 2, "scattered": True},
}


@pytest.fixture(params=SPLITS)
def green(request):
    if torch.cuda.get_device_properties().multi_processor_count < 132:
        pytest.skip("the splits are for 132 SMs or more")
    return GreenContext(**SPLITS[request.param])


def plans():
    return [describe_plan(*shape, (128, 128), True, torch.cuda.current_device()) for shape in SHAPES]


def in_new_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


@pytest.mark.parametrize("op", KERNEL_OPS)
def test_a_threads_first_call_stays_in_its_green_context(op):
    call, green = example_call(op, "cuda"), GreenContext(32)
    expected = as_tuple(raw(op)(**call))
    torch.cuda.synchronize()

    def first_call():
        with green.made_current():
            before = current_context()
            results = as_tuple(raw(op)(**call))
            assert current_context() == before
        return results

    for got, want in zip(in_new_thread(first_call), expected, strict=True):
        assert_same_bits(got, want)


@pytest.mark.parametrize("backend", _config.BACKENDS)
def test_every_backend_works_as_a_threads_first_cuda_call(backend):
    if backend != "auto" and (reason := why_unavailable(backend, torch.device("cuda", 0))):
        pytest.skip(reason)
    a, w = random_pair((300, 512), (256, 512), "cuda")

    def product():
        with fp8blk.config(backend):
            return fp8blk.gemm(*a[:2], *w[:2])

    expected = product()
    product()  # leaves memory in the allocator's cache, since a new allocation would make a context
    assert_same_bits(in_new_thread(product), expected)


def test_products_are_planned_for_their_stream(green):
    whole = plans()
    with torch.cuda.stream(green.stream):
        for plan in plans():
            for ctas in re.findall(r"(\d+) CTAs", plan):
                assert int(ctas) <= green.sms, plan
        for m, n, k in SHAPES:
            a, w = random_pair((m, k), (n, k), "cuda")
            x = a.values.bfloat16()
            for backend in ("native", "cutlass"):
                with fp8blk.config(backend):
                    assert_product(fp8blk.gemm(*a[:2], *w[:2]), a.values, w.values)
                    assert_same_bits(fp8blk.linear(x, *w[:2]), fp8blk.gemm(*fp8blk.quantize(x), *w[:2]))
    assert plans() == whole


def test_triton_plans_for_its_stream(green, monkeypatch):
    gemm = pytest.importorskip("fp8blk._backends.triton.gemm")
    monkeypatch.setattr(gemm, "choose_plan", choose := mock.Mock(wraps=gemm.choose_plan))
    a, w = random_pair((16, 7168), (576, 7168), "cuda")
    torch.cuda.synchronize()
    whole = torch.cuda.get_device_properties().multi_processor_count
    for place, sms in [
        (torch.cuda.stream(green.stream), green.sms),
        (green.made_current(), green.sms),
        (contextlib.nullcontext(), whole),
    ]:
        with place, fp8blk.config("triton"):
            assert_product(fp8blk.gemm(*a[:2], *w[:2]), a.values, w.values)
        assert choose.call_args.args[2].sms == sms


def test_every_kernel_runs_on_a_green_stream(green):
    calls = all_kernels.calls("cuda", torch.cuda.current_device())
    with torch.cuda.stream(green.stream):
        assert list(_conformance.mismatches("native", torch.device("cuda"))) == []
    for kernel in calls:
        call = kernel.arguments()
        with fp8blk.config(batch_invariant=True):  # or the split of K would follow the SMs
            expected = as_tuple(kernel.run(**call))
            torch.cuda.synchronize()
            with torch.cuda.stream(green.stream):
                results = as_tuple(kernel.run(**call))
        green.stream.synchronize()
        for got, want in zip(results, expected, strict=True):
            assert_same_bits(got, want, kernel.name)


def test_a_green_stream_can_be_captured(green):
    a, w = random_pair((16, 7168), (576, 7168), "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=green.stream):
        out = fp8blk.gemm(*a[:2], *w[:2])
    with torch.cuda.stream(green.stream):
        graph.replay()
        assert_product(out, a.values, w.values)


FIRST_PRODUCT_ON_16_SMS = f"""
import torch, fp8blk
from fp8blk._library import describe_plan
from support.green_contexts import GreenContext

x = torch.ones(256, 256, dtype=torch.bfloat16, device="cuda")
torch.cuda.synchronize()
with GreenContext(16).made_current():
    fp8blk.linear(x, *fp8blk.quantize_weight(x))
print([describe_plan(*shape, (128, 128), True, 0) for shape in {SHAPES}])
print(fp8blk.linear(x, *fp8blk.quantize_weight(x)).unique().item())
"""


@pytest.mark.slow
def test_a_first_product_in_a_green_context_leaves_no_trace():
    assert output_of(FIRST_PRODUCT_ON_16_SMS).splitlines() == [str(plans()), "256.0"]


@pytest.mark.parametrize("backend", ["auto", "cutlass", "triton", "reference"])
@pytest.mark.parametrize("face", [fp8blk.linear, raw("linear")], ids=["function", "op"])
def test_a_result_too_large_is_torchs_own_error(backend, face):
    x = torch.zeros(1 << 20, 128, dtype=torch.bfloat16, device="cuda")
    weight = fp8blk.quantize_weight(x)
    held = torch.cuda.memory_allocated()
    with fp8blk.config(backend):
        with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory\. Tried to allocate"):
            face(x, *weight)
        assert not face(x[:4], weight[0][:128], weight[1][:1]).any()
    assert torch.cuda.memory_allocated() <= held + (64 << 20)  # cuBLAS keeps a workspace
