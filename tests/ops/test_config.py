from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fp8blk
from support.example_calls import PRODUCTS, example_call, raw
from support.operands import random_pair
from support.options import AMBIENT, BATCH_INVARIANT, CUTLASS, NATIVE, ONE_SM, OptionsSeen
from support.oracle import assert_same_bits


def options_passed(op="linear"):
    call = example_call(op, "cpu")
    with OptionsSeen() as seen:
        getattr(fp8blk, op)(**call)
    (word,) = seen.words
    return word


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize("op", PRODUCTS)
def test_every_product_gets_the_settings(op):
    with fp8blk.config("native", True, 100):
        assert options_passed(op) == NATIVE | BATCH_INVARIANT | 100 * ONE_SM
    assert options_passed(op) == AMBIENT


def test_blocks_nest():
    with fp8blk.config(backend="cutlass", num_sms=7):
        with fp8blk.config(batch_invariant=True):
            assert options_passed() == CUTLASS | BATCH_INVARIANT | 7 * ONE_SM
            with fp8blk.config(backend="auto", batch_invariant=False, num_sms=None):
                assert options_passed() == 0
        assert options_passed() == CUTLASS | 7 * ONE_SM


def test_an_exception_restores_the_outer_settings():
    with pytest.raises(KeyError), fp8blk.config(batch_invariant=True):
        raise KeyError
    assert options_passed() == AMBIENT


def test_threads_do_not_share_settings():
    with fp8blk.config(batch_invariant=True):
        assert in_another_thread(options_passed) == AMBIENT


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("backend", "cublas"),
        ("backend", None),
        ("batch_invariant", "no"),
        ("num_sms", 0),
        ("num_sms", -1),
        ("num_sms", 65536),
        ("num_sms", 2.0),
        ("num_sms", True),
    ],
)
def test_bad_settings(name, value):
    with pytest.raises(ValueError, match=rf"fp8blk\.config: {name} is {value!r}, expected .+; "):
        fp8blk.config(**{name: value})


@pytest.mark.parametrize(
    ("spelling", "word"),
    [
        ("Native", 1),
        (" triton\n", 3),
        ("weight-only", 4),
        ("DeepGEMM", 5),
        ("FlashInfer", 6),
        ("REFERENCE", 7),
    ],
)
def test_spellings_of_a_backend(spelling, word):
    with fp8blk.config(spelling):
        assert fp8blk._config.state.options == word  # exported programs hold these numbers


@pytest.mark.parametrize("op", PRODUCTS)
def test_settings_change_nothing_on_cpu(op):
    call = example_call(op, "cpu")
    expected = getattr(fp8blk, op)(**call)
    with fp8blk.config("cutlass", True, 1):
        assert_same_bits(getattr(fp8blk, op)(**call), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["grouped_gemm", "masked_gemm", "moe"])
def test_cutlass_refuses_experts_and_raw_ops_follow_the_block(op):
    call = example_call(op, "cuda")
    expected = raw(op)(**call)
    with fp8blk.config(backend="cutlass"):
        for function in (getattr(fp8blk, op), raw(op)):
            with pytest.raises(RuntimeError, match=rf"fp8blk\.{op}: .*cutlass"):
                function(**call)
        assert_same_bits(raw(op)(**call, options=0), expected)
        assert_same_bits(in_another_thread(lambda: raw(op)(**call)), expected)
    assert_same_bits(raw(op)(**call), expected)


@pytest.mark.gpu
def test_cutlass_refuses_other_block_sizes():
    a, w = random_pair((4, 128), (128, 128), "cuda", (1, 32))
    with fp8blk.config(backend="cutlass"), pytest.raises(RuntimeError, match=r"fp8blk\.gemm: .*cutlass"):
        fp8blk.gemm(*a[:2], *w[:2], block_size=(1, 32))


def compile_recording_options(function, **keywords):
    """The compiled function returns the options word of each product in the graphs that it ran."""
    words = []

    def backend(graph, _):
        products = [node for node in graph.graph.nodes if node.target is raw("linear")]

        def run(*inputs):
            words.extend(node.kwargs.get("options", AMBIENT) for node in products)
            return graph(*inputs)

        return run

    compiled, call = torch.compile(function, backend=backend, **keywords), example_call("linear", "cpu")

    def call_and_report():
        words.clear()
        compiled(call)
        return list(words)

    return call_and_report


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_graph_follows_the_callers_settings():
    def scenario():
        run = compile_recording_options(lambda call: fp8blk.linear(**call), fullgraph=True)
        assert run() == [AMBIENT]
        with fp8blk.config(batch_invariant=True):
            assert run() == [BATCH_INVARIANT]
            assert in_another_thread(run) == [AMBIENT]
        assert run() == [AMBIENT]

    in_another_thread(scenario)  # one that has never entered a block


@pytest.mark.usefixtures("fresh_compiler")
def test_block_inside_a_compiled_function():
    def function(call):
        with fp8blk.config(batch_invariant=True):
            first = fp8blk.linear(**call)
            with fp8blk.config(batch_invariant=False):
                second = fp8blk.linear(**call)
        return first, second, fp8blk.linear(**call)

    run = compile_recording_options(function, fullgraph=True)
    assert run() == [BATCH_INVARIANT, 0, AMBIENT]
    with fp8blk.config(backend="native"):
        assert run() == [NATIVE | BATCH_INVARIANT, NATIVE, NATIVE]
    assert options_passed() == AMBIENT


@pytest.mark.usefixtures("fresh_compiler")
def test_graph_break_inside_a_block():
    def function(call):
        with fp8blk.config(batch_invariant=True):
            first = fp8blk.linear(**call)
            torch._dynamo.graph_break()
            second = fp8blk.linear(**call)
        return first, second, fp8blk.linear(**call)

    assert compile_recording_options(function)() == [BATCH_INVARIANT, BATCH_INVARIANT, AMBIENT]
    assert options_passed() == AMBIENT
