"""`_layer_chain`, and the kernel that does its four products."""

import math

import pytest
import torch

import fp8blk
from support.example_calls import raw
from support.green_contexts import GreenContext
from support.launches import launched_by
from support.layer_chain import FEW_SMS, SMALL, arguments, exact
from support.operands import restrided
from support.oracle import assert_same_bits, relative_error

layer_chain = raw("_layer_chain")

QWEN3_8B = (4096, 4096, 12288, 6144)


@pytest.fixture(autouse=True)
def few_sms():
    with fp8blk.config(num_sms=FEW_SMS):
        yield


def apart(call):
    """The separate ops."""
    dtype, eps = call["x"].dtype, call["norm_eps"]
    y = fp8blk.linear(call["x"], call["output"], call["output_scales"])
    *a, total = fp8blk.rms_norm_quantize(y, call["mlp_norm"], call["residual"], norm_eps=eps)
    a = fp8blk.silu_mul_quantize(fp8blk.gemm(*a, call["w13"], call["w13_scales"], out_dtype=dtype))
    y = fp8blk.gemm(*a, call["w2"], call["w2_scales"], out_dtype=dtype)
    *a, total = fp8blk.rms_norm_quantize(y, call["qkv_norm"], total, norm_eps=eps)
    return fp8blk.gemm(*a, call["qkv"], call["qkv_scales"], call["qkv_bias"], out_dtype=dtype), total


def is_chained(call):
    return any("run_chain" in name for name in launched_by([lambda: layer_chain(**call)]))


def assert_as_accurate_as_apart(call):
    """Row by row. One value that rounds otherwise changes many codes after it, so bits cannot be compared."""
    for result, other, expected in zip(layer_chain(**call), apart(call), exact(call), strict=True):
        assert (result.shape, result.dtype, result.stride()) == (other.shape, other.dtype, other.stride())
        for row, other_row, expected_row in zip(result, other, expected, strict=True):
            assert relative_error(row, expected_row) <= 1.25 * relative_error(other_row, expected_row) < 0.12
            assert relative_error(row, other_row.double()) < 0.05


@pytest.mark.parametrize("tokens", [1, 2, 5, 9, 16])
@pytest.mark.parametrize(("dtype", "changes"), [(torch.bfloat16, {}), (torch.float16, {"qkv_bias": None})])
def test_few_tokens(device, tokens, dtype, changes):
    call = arguments(device, tokens, dtype=dtype) | changes
    assert device == "cpu" or is_chained(call)
    assert_as_accurate_as_apart(call)
    # In so small a layer, most tokens have no value that rounds otherwise.
    same = (layer_chain(**call)[0] == apart(call)[0]).float().mean()
    assert tokens < 16 or same > 0.5


@pytest.mark.parametrize(
    ("tokens", "sizes", "dtype"),
    [
        (0, SMALL, torch.bfloat16),
        (200, SMALL, torch.bfloat16),
        (17, SMALL, torch.float16),
        (3, SMALL, torch.float32),
        (3, (768, 512, 896, 384), torch.bfloat16),
        (3, (200, 272, 336, 100), torch.bfloat16),
        (3, (256, 256, 256, 128), torch.bfloat16),
    ],
)
def test_any_other_call_has_the_bits_of_the_separate_ops(device, tokens, sizes, dtype):
    call = arguments(device, tokens, sizes, dtype)
    for result, expected in zip(layer_chain(**call), apart(call), strict=True):
        assert_same_bits(result, expected)


def test_so_does_a_call_that_must_be_batch_invariant(device):
    call = arguments(device, 5)
    with fp8blk.config(batch_invariant=True):
        assert_same_bits(layer_chain(**call)[0], apart(call)[0])
        assert device == "cpu" or not is_chained(call)


@pytest.mark.parametrize("striding", ["padded", "misaligned", "transposed"])
def test_each_operand_may_have_any_strides(device, striding):
    call = arguments(device, 7)
    for name, tensor in call.items():
        if isinstance(tensor, torch.Tensor):
            assert_as_accurate_as_apart(call | {name: restrided(tensor, striding)})


@pytest.mark.parametrize("name", ["x", "residual"])
@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_a_fault_stays_in_its_row(device, name, fault):
    call = arguments(device, 9)
    clean, _ = layer_chain(**call)
    call[name][4, 130] = fault
    out, _ = layer_chain(**call)
    assert not out[4].isfinite().any()
    others = torch.arange(9) != 4
    assert_same_bits(out[others], clean[others])


@pytest.mark.parametrize("size", [1e-7, 1e15])
def test_the_norm_takes_rows_of_any_size(device, size):
    call = arguments(device, 4) | {"norm_eps": 1e-12}
    call["x"][1] *= size
    call["residual"][1] *= size
    assert_as_accurate_as_apart(call)


def test_a_row_of_zeros_gives_the_bias(device):
    call = arguments(device, 4)
    call["x"][1] = call["residual"][1] = 0
    assert_same_bits(layer_chain(**call)[0][1], call["qkv_bias"])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (lambda call: {"x": call["x"][:, :128]}, "output"),
        (lambda call: {"w2": call["w2"][:128], "w2_scales": call["w2_scales"][:1]}, "w2"),
        (lambda call: {"qkv_scales": call["qkv_scales"][:1]}, "qkv_scales"),
        (lambda call: {"residual": call["residual"].half()}, "residual"),
        (lambda call: {"qkv_norm": call["qkv_norm"][1:]}, "qkv_norm"),
        (lambda call: {"qkv_bias": call["qkv_bias"][1:]}, "bias"),
        (lambda call: {"norm_eps": -1.0}, "norm_eps"),
    ],
)
def test_a_bad_call_is_named(device, changes, words):
    call = arguments(device, 2)
    with pytest.raises(RuntimeError, match=f"fp8blk._layer_chain: .*{words}"):
        layer_chain(**call | changes(call))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "sizes"),
    [(1, QWEN3_8B), (16, QWEN3_8B), (7, (1280, 8448, 1792, 896)), (3, (32768, 256, 57344, 128))],
)
@pytest.mark.parametrize("num_sms", [None, 37])
def test_a_large_layer_gives_the_same_bits_each_time(tokens, sizes, num_sms):
    call = arguments("cuda", tokens, sizes)
    other = call | {"x": -call["x"]}  # which leaves other values in the workspace
    with fp8blk.config(num_sms=num_sms):
        assert is_chained(call)
        assert_as_accurate_as_apart(call)
        runs = [layer_chain(**given) for _ in range(100) for given in (call, other)]
    for results, first in zip(runs[2:], runs, strict=False):
        assert all(map(torch.equal, results, first))


@pytest.mark.gpu
def test_a_chain_keeps_to_a_green_contexts_sms():
    call, green = arguments("cuda", 8, (2048, 2048, 6144, 4096)), GreenContext(16)
    with fp8blk.config(num_sms=green.sms):
        expected, _ = layer_chain(**call)
    torch.cuda.synchronize()
    with fp8blk.config(num_sms=None), torch.cuda.stream(green.stream):
        out, _ = layer_chain(**call)
    green.stream.synchronize()
    assert_same_bits(out, expected)


@pytest.mark.gpu
def test_chains_on_two_streams_do_not_wait_for_each_other():
    calls = [arguments("cuda", 8, (2048, 2048, 8192, 3072)) for _ in range(2)]
    streams = [torch.cuda.Stream(priority=priority) for priority in (0, -1)]
    graphs, results = [torch.cuda.CUDAGraph() for _ in calls], []
    with fp8blk.config(num_sms=None):
        assert is_chained(calls[0])
        expected = [layer_chain(**call)[0] for call in calls]
        for graph, call in zip(graphs, calls, strict=True):
            with torch.cuda.graph(graph):
                results.append([layer_chain(**call)[0] for _ in range(20)])
    for _ in range(20):
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    for outs, first in zip(results, expected, strict=True):
        assert all(torch.equal(out, first) for out in outs)
