"""Which backend a call gets, and what one that cannot do it says."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fp8blk
from fp8blk._backends import choice
from fp8blk._backends.interface import Backend, Options
from fp8blk._ops.expectations import Refusal
from support.example_calls import PRODUCTS, as_tuple, example_call, map_tensors, raw
from support.operands import random_pair
from support.oracle import assert_product, assert_same_bits

GPU = torch.device("cuda", 0)
PEERS = ("deep_gemm", "flashinfer")


@pytest.fixture
def replace_backend(monkeypatch):
    replaced, real = {}, choice.backend_named
    monkeypatch.setattr(choice, "backend_named", lambda name: replaced.get(name) or real(name))
    choice.why_unavailable.cache_clear()
    yield replaced.__setitem__
    choice.why_unavailable.cache_clear()


@pytest.fixture
def spy(replace_backend):
    """Stands in for "triton" with the reference's kernels. Gives the calls that it gets."""
    calls = []

    def recording(op, kernel):
        return lambda **arguments: (calls.append((op, arguments.get("options"))), kernel(**arguments))[1]

    kernels = choice.backend_named("reference").kernels
    ops = (*PRODUCTS, "quantize", "silu_mul_quantize", "rms_norm_quantize")
    replace_backend("triton", Backend({op: recording(op, kernels[op]) for op in ops}, lambda device: ""))
    return calls


@pytest.mark.parametrize("op", [*PRODUCTS, "quantize", "silu_mul_quantize", "rms_norm_quantize"])
def test_a_named_backend_gets_functions_and_raw_ops(device, spy, op):
    call = example_call(op, device)
    with fp8blk.config("reference"):
        expected = as_tuple(raw(op)(**call))
    with fp8blk.config("triton", num_sms=9):
        for function in (getattr(fp8blk, op), raw(op)):
            for got, wanted in zip(as_tuple(function(**call)), expected, strict=True):
                assert_same_bits(got, wanted)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(raw(op), **call).result()
    raw(op)(**call)
    assert spy == [(op, Options("triton", False, 9) if op in PRODUCTS else None)] * 2


@pytest.mark.usefixtures("fresh_compiler")
def test_the_choice_holds_in_a_compiled_graph(device, spy):
    call = example_call("linear", device)

    def two_products():
        with fp8blk.config("Triton"):
            first = fp8blk.linear(**call)
        return first, fp8blk.linear(**call)

    compiled = torch.compile(two_products, fullgraph=True, backend="aot_eager")
    compiled()
    assert len(spy) == 1
    with fp8blk.config("triton"):
        compiled()
    assert len(spy) == 3


@pytest.mark.usefixtures("spy")
def test_a_bad_call_has_the_same_words_on_every_backend(device):
    call, messages = example_call("gemm", device), set()
    for backend in ("auto", "triton", "deep_gemm", "reference"):
        with fp8blk.config(backend), pytest.raises(RuntimeError, match="^fp8blk.gemm: w_scales has") as error:
            fp8blk.gemm(**call, block_size=(64, 128))
        messages.add(str(error.value))
    assert len(messages) == 1


@pytest.mark.parametrize(
    ("backend", "words"),
    [
        (
            Backend({"gemm": None}, lambda device: "it is shy; wait"),
            r"is not available on \S+: it is shy; wait",
        ),
        (
            Backend({"gemm": None}, lambda device: "", lambda *_: "it is odd; pad"),
            "cannot do this call: it is odd",
        ),
        (Backend({"linear": None}, lambda device: ""), "has no gemm, only linear"),
    ],
)
def test_a_named_backend_never_falls_back(device, replace_backend, backend, words):
    replace_backend("triton", backend)
    message = f"^fp8blk.gemm: backend is 'triton', which {words}"
    with fp8blk.config("triton"), pytest.raises(RuntimeError, match=message):
        fp8blk.gemm(**example_call("gemm", device))


def test_a_backends_own_failure_is_not_hidden(device, replace_backend):
    replace_backend("triton", Backend({"gemm": lambda **_: {}["the cause"]}, lambda device: ""))
    with fp8blk.config("triton"), pytest.raises((KeyError, RuntimeError), match="the cause"):
        fp8blk.gemm(**example_call("gemm", device))


@pytest.mark.parametrize("name", PEERS)
def test_peers_refuse_the_cpu(name):
    with fp8blk.config(name), pytest.raises(RuntimeError, match=f"'{name}', which is not available on cpu"):
        fp8blk.linear(**example_call("linear", "cpu"))


@pytest.mark.parametrize("name", ["cutlass", "weight_only", *PEERS])
@pytest.mark.parametrize("op", ["quantize", "quantize_weight", "dequantize", "pack_ue8m0"])
def test_ops_that_a_backend_lacks_are_chosen_as_under_auto(device, name, op):
    call = example_call(op, device)
    expected = as_tuple(raw(op)(**call))
    with fp8blk.config(name):
        for got, wanted in zip(as_tuple(raw(op)(**call)), expected, strict=True):
            assert_same_bits(got, wanted)


def test_auto_takes_the_first_that_can(replace_backend):
    def able_from(least_m):
        return Backend({"gemm": None}, lambda device: "", lambda op, call: "few" * (call["m"] < least_m))

    replace_backend("deep_gemm", Backend({"gemm": None}, lambda device: "absent"))
    replace_backend("flashinfer", Backend({"linear": None}, lambda device: ""))
    replace_backend("triton", able_from(3))
    replace_backend("weight_only", able_from(2))
    assert [choice.choose("auto", "gemm", {"m": m}, GPU) for m in (3, 2)] == ["triton", "weight_only"]
    assert choice.choose("auto", "gemm", {"m": 3}, torch.device("cpu")) == "reference"
    with pytest.warns(UserWarning, match="only the slow backend 'reference'"):
        assert choice.choose("auto", "gemm", {"m": 1}, GPU) == "reference"
    with pytest.raises(Refusal, match="few"):
        choice.choose("triton", "gemm", {"m": 2}, GPU)


@pytest.mark.gpu
def test_auto_goes_on_where_the_library_stops():
    a, w = random_pair((5, 96), (64, 96), "cuda", (16, 48))
    with pytest.warns(UserWarning, match="'reference'"):
        assert_product(fp8blk.gemm(*a[:2], *w[:2], block_size=(16, 48)), a.values, w.values)
    with fp8blk.config("native"), pytest.raises(RuntimeError, match="^fp8blk.gemm: .*multiple of 32"):
        fp8blk.gemm(*a[:2], *w[:2], block_size=(16, 48))


@pytest.mark.parametrize("op", ["grouped_gemm", "masked_gemm", "moe"])
@pytest.mark.parametrize("m", [0, 5])
def test_the_reference_gives_the_same_bits_without_reading_the_routing(op, m, monkeypatch):
    call = example_call(op, "cpu", m)
    expected = raw(op)(**call)
    monkeypatch.setattr("fp8blk._backends.reference.capturable._may_read", lambda tensor: False)
    assert_same_bits(raw(op)(**call), expected)


def test_results_of_a_python_backend_hold_no_graph(device):
    call = map_tensors(lambda t: t.requires_grad_(t.dtype == torch.bfloat16), example_call("gemm", device))
    with fp8blk.config("reference"), pytest.raises(RuntimeError, match="there is no gradient"):
        fp8blk.gemm(**call).sum().backward()


PROGRAM = """
import sys, torch, fp8blk
from concurrent.futures import ThreadPoolExecutor

x, weight = torch.ones(4, 100, device=sys.argv[1]), torch.ones(100, 100, device=sys.argv[1])
operands = x, *fp8blk.quantize_weight(weight)

def outcome(function=fp8blk.linear):
    try:
        return round(function(*operands)[0, 0].item())
    except RuntimeError as error:
        return str(error).split(",")[0]

print(outcome(), outcome(torch.ops.fp8blk.linear), sep="\\n")
print(ThreadPoolExecutor(1).submit(outcome, torch.ops.fp8blk.linear).result())
with fp8blk.config(batch_invariant=True):
    print(outcome())
with fp8blk.config("auto"):
    print(outcome(), outcome(torch.ops.fp8blk.linear))
print(outcome(torch.ops.fp8blk.linear))
"""


def run_with_variable(value, *arguments):
    environment = os.environ | {"FP8BLK_BACKEND": value}
    command = [sys.executable, "-c", PROGRAM, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_the_variable_governs_raw_ops_and_every_thread(device):
    result = run_with_variable(" FlashInfer", device)  # which can do this call nowhere
    refusal = "fp8blk.linear: backend is 'flashinfer'"
    assert result.stdout.splitlines() == [refusal] * 4 + ["100 100", refusal], result.stderr


@pytest.mark.slow
def test_a_bad_variable_is_named():
    assert "FP8BLK_BACKEND is 'cublas', expected one of 'auto', " in run_with_variable("cublas").stderr
