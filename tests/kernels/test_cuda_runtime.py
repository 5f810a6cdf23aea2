"""Graphs, streams, the order of launches, and the allocator."""

import functools
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import fp8blk
from support import all_kernels
from support.example_calls import KERNEL_OPS, OPS, WEIGHT_TOOLS, as_tuple, example_call, raw
from support.operands import ones, random_operand, random_pair, unit_weight
from support.oracle import assert_product, assert_same_bits, bits

pytestmark = pytest.mark.gpu

WITH_TEMPORARIES = ("linear", "gemm_silu_mul_quantize", "moe", "routed_moe", "pack_ue8m0")


def capture(function):
    # Not torch.cuda.graph, which collects garbage and empties the allocator's cache each time.
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            results = function()
        finally:
            graph.capture_end()
    return graph, results


def assert_replay_equals_eager(op, m):
    """Captures a call, refills its inputs and replays it."""
    call, fresh = example_call(op, "cuda", m), example_call(op, "cuda", m)
    call.pop("input_scale", None)  # without it, linear may quantize inside its GEMM
    graph, results = capture(lambda: as_tuple(raw(op)(**call)))
    for name, value in call.items():
        if torch.is_tensor(value):
            value.copy_(fresh[name])
    graph.replay()
    for got, expected in zip(results, as_tuple(raw(op)(**call)), strict=True):
        assert_same_bits(got, expected, f"{op} at M {m}")


@pytest.mark.parametrize("m", [5, 100, 700])
@pytest.mark.parametrize("op", KERNEL_OPS)
def test_capture(op, m):
    assert_replay_equals_eager(op, m)


@pytest.mark.parametrize("op", [op for op in OPS if op not in KERNEL_OPS])
def test_capture_of_plain_pytorch_ops(op):
    assert_replay_equals_eager(op, 5)


@pytest.fixture
def kernel_calls():
    return all_kernels.calls("cuda", torch.cuda.current_device())


def differences(results, expected):
    """How many values differ, left on the GPU. The results may be stacks of repeats."""
    return sum((bits(got) != bits(want)).sum() for got, want in zip(results, expected, strict=True))


def test_every_kernel_replays_on_new_data(kernel_calls):
    for kernel in kernel_calls:
        call, fresh = kernel.arguments(), kernel.arguments()
        graph, results = capture(functools.partial(kernel.run, **call))
        graph.replay()  # whatever a launch leaves behind must not mislead the next
        for name, value in call.items():
            if torch.is_tensor(value):
                value.copy_(fresh[name])
        graph.replay()
        assert not differences(as_tuple(results), as_tuple(kernel.run(**fresh))), kernel.name


def test_soak(kernel_calls):
    """10,000 launches of all the kernels from two threads, while a third stream competes for the SMs."""
    # pack_ue8m0 waits for the GPU.
    calls = [(kernel, kernel.arguments()) for kernel in kernel_calls if kernel.op != "pack_ue8m0"]
    expected = [as_tuple(kernel.run(**call)) for kernel, call in calls]
    repeats = math.ceil(10_000 / 2 / len(calls))
    rival, square = torch.cuda.Stream(), torch.randn(2048, 2048, device="cuda").bfloat16()
    torch.cuda.synchronize()

    def launch_all(order):
        counts = {}
        with torch.cuda.stream(torch.cuda.Stream()):
            for index in order:
                kernel, call = calls[index]
                torch.cuda._sleep(1_000_000)  # lets launches queue up, so that they overlap
                runs = []
                for _ in range(repeats):
                    runs.append(as_tuple(kernel.run(**call)))
                    with torch.cuda.stream(rival):
                        square @ square
                stacks = [torch.stack([bits(t) for t in results]) for results in zip(*runs, strict=True)]
                counts[kernel.name] = differences(stacks, expected[index])
            return [name for name, count in counts.items() if count]

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(launch_all, [range(len(calls)), range(len(calls))[::-1]])) == [[], []]


def test_scales_outlast_the_slowest_read():
    """Fine groups keep shared memory busiest, and so hold a warp's reads of scales up the longest."""
    a, w = random_pair((2, 4928, 4288), (2, 10050, 4288), "cuda", (1, 32))
    rows = torch.full((2,), 4928, dtype=torch.int32, device="cuda")
    run = functools.partial(fp8blk.masked_gemm, *a[:2], *w[:2], rows, block_size=(1, 32), expected_m=4928)
    expected = run()
    assert not sum(differences([run()], [expected]) for _ in range(50))


def slowly_written(like):
    """A tensor like `like`, holding NaN until a GEMM on one SM, which lets the next kernel start, has run."""
    k, columns = 8192, 256
    rows = math.ceil(like.untyped_storage().nbytes() / 4 / columns)
    a, a_scales = ones(rows, k, device="cuda"), torch.full((rows, k // 128), 1 / k, device="cuda")
    w = unit_weight(columns, k, device="cuda")
    torch.full((rows, columns), -1, dtype=torch.int32, device="cuda")  # the allocator hands this out next
    torch.cuda._sleep(1_000_000)
    with fp8blk.config(num_sms=1):
        out = fp8blk.gemm(a, a_scales, *w, out_dtype=torch.float32)
    return out.view(like.dtype).as_strided(like.shape, like.stride(), like.storage_offset())


def test_every_kernel_waits_for_each_operand(kernel_calls):
    for kernel in kernel_calls:
        call, counts = kernel.arguments(), {}
        kernel.run(**call)  # loading a kernel takes longer than the writer
        for name, value in call.items():
            if torch.is_tensor(value) and value.numel():
                late = call | {name: slowly_written(value)}
                counts[name] = differences(as_tuple(kernel.run(**late)), as_tuple(kernel.run(**late)))
        assert not [name for name, count in counts.items() if count], kernel.name


FIRST_CALLS = """
import sys
import test_cuda_runtime as tests

started = []
sys.addaudithook(lambda event, args: started.append(args) if event == "subprocess.Popen" else None)
for op in tests.KERNEL_OPS:
    for m in (5, 700):
        tests.assert_replay_equals_eager(op, m)
assert not started, started
assert "torch._inductor" not in sys.modules
"""


@pytest.mark.slow
def test_first_calls_of_a_process_are_captured_and_compile_nothing():
    paths = [*map(str, Path(__file__).parents[:2]), str(Path(fp8blk.__file__).parents[1])]
    program = f"import sys; sys.path += {paths}\n{FIRST_CALLS}"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_replay_after_a_larger_eager_call():
    w, x = (
        random_operand(576, 7168, device="cuda", block_size=(128, 128)),
        torch.randn(4096, 7168, device="cuda").bfloat16(),
    )

    def layer(rows):
        return fp8blk.linear(rows, *w[:2]), fp8blk.gemm(*fp8blk.quantize(rows), *w[:2])

    graph, results = capture(lambda: layer(x[:8]))
    layer(x)
    x.normal_()
    graph.replay()
    for got, expected in zip(results, layer(x[:8]), strict=True):
        assert_same_bits(got, expected)


@pytest.mark.parametrize("m", [12, 300])
def test_one_graph_serves_any_routing(m):
    grouped, masked, moe = (example_call(op, "cuda", m) for op in ("grouped_gemm", "masked_gemm", "moe"))

    def run():
        return fp8blk.grouped_gemm(**grouped), fp8blk.masked_gemm(**masked), fp8blk.moe(**moe)

    graph, results = capture(run)
    for counts in ([m, 0, 0], [1, m - 3, 2], [0, 0, 0], [0, 3, m // 2]):
        masked["masked_m"].copy_(torch.tensor(counts))
        grouped["offsets"].copy_(torch.tensor(counts).cumsum(0))
        moe["topk_ids"].random_(-1, 4)
        graph.replay()
        live_rows = torch.arange(m, device="cuda") < masked["masked_m"][:, None]
        for got, expected, live in zip(results, run(), (slice(sum(counts)), live_rows, ...), strict=True):
            assert_same_bits(got[live], expected[live], str(counts))


def test_pack_rounds_up_during_capture():
    scales = torch.tensor([[1, 1.5, 0.5, 3]], device="cuda")
    graph, packed = capture(lambda: fp8blk.pack_ue8m0(scales))
    graph.replay()
    assert packed.item() & 0xFFFFFFFF == 0x817E807F


@pytest.mark.parametrize("op", OPS)
def test_side_stream(op):
    call = example_call(op, "cuda", 70)
    expected = as_tuple(raw(op)(**call))
    name, first = next(iter(call.items()))
    late = torch.zeros_like(bits(first)).view(first.dtype)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(5_000_000)  # work on any other stream would run before its input is there
        late.copy_(first)
        results = as_tuple(raw(op)(**call | {name: late}))
    torch.cuda.synchronize()
    for got, want in zip(results, expected, strict=True):
        assert_same_bits(got, want)


@pytest.mark.parametrize("op", OPS)
def test_gpu_that_is_not_current(op):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    call = example_call(op, "cuda:1")
    with torch.cuda.device(1):
        expected = as_tuple(raw(op)(**call))
    for got, want in zip(as_tuple(raw(op)(**call)), expected, strict=True):
        assert got.device.index == 1 and torch.cuda.current_device() == 0
        assert_same_bits(got, want)


@pytest.mark.parametrize("graphed", [False, True])
@pytest.mark.parametrize("m", [1, 16, 100, 700])
def test_operands_written_by_the_kernel_just_before(m, graphed):
    """A kernel that starts early must not read what its predecessor is still writing."""
    x = torch.randn(m, 2048, device="cuda").bfloat16()
    weights = (torch.randn(4, 2048, 2048, device="cuda") / 45).bfloat16()
    codes, scales = fp8blk.quantize_weight(weights)
    reused = torch.empty_like(codes[0])

    def chain(pause):
        h = x
        for i in range(4):
            w = fp8blk.quantize_weight(weights[i])
            pause()
            h = fp8blk.linear(h, *w)
            pause()
            a = fp8blk.quantize(h)
            reused.copy_(codes[i])
            pause()
            h = fp8blk.gemm(*a, reused, scales[i])
            pause()
            a = fp8blk.rms_norm_quantize(h, x[0], h)[:2]
            pause()
            h = fp8blk.gemm(*a, *w)
            pause()
            h = fp8blk.linear(h, *w)
            pause()
        return h

    expected = chain(torch.cuda.synchronize)
    if graphed:
        graph, out = capture(lambda: chain(lambda: None))
    for _ in range(5):
        if graphed:
            graph.replay()
        else:
            torch.cuda._sleep(3_000_000)  # lets the launches queue up
            out = chain(lambda: None)
        assert_same_bits(out, expected)


def bytes_beyond_results(function):
    torch.cuda.reset_peak_memory_stats()
    results = function()
    stats = torch.cuda.memory_stats()
    del results
    return stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]


def table_bytes(groups):
    """Only sm100's products need any: a table of the groups, and TMA descriptors for each SM."""
    gpu = torch.cuda.get_device_properties()
    return 0 if gpu.major != 10 else 256 * groups + 512 * gpu.multi_processor_count


@pytest.mark.parametrize("m", [1, 16, 100, 1030])
@pytest.mark.parametrize("op", [op for op in OPS if op not in (*WITH_TEMPORARIES, *WEIGHT_TOOLS)])
def test_aligned_operands_need_no_memory_beyond_the_results(op, m):
    call = example_call(op, "cuda", m)
    assert bytes_beyond_results(lambda: raw(op)(**call)) <= (table_bytes(3) if op.endswith("mm") else 0)


@pytest.mark.parametrize("m", [1, 100, 4096])
def test_a_swiglu_product_holds_at_most_the_product(m):
    a, w = random_pair((m, 1024), (4096, 1024), "cuda")
    fused = m == 4096 and torch.cuda.get_device_capability() == (9, 0)
    held = bytes_beyond_results(lambda: fp8blk.gemm_silu_mul_quantize(*a[:2], *w[:2]))
    assert held <= (0 if fused else m * 4096 * 2 + table_bytes(1))


@pytest.mark.parametrize("m", [1, 64, 512])
def test_split_k_needs_no_workspace(m):
    a, w = random_pair((m, 7168), (576, 7168), "cuda")
    assert bytes_beyond_results(lambda: fp8blk.gemm(*a[:2], *w[:2])) <= table_bytes(1)
    assert_product(fp8blk.gemm(*a[:2], *w[:2]), a.values, w.values)


def test_moe_memory_does_not_grow_with_the_experts():
    call = example_call("moe", "cuda", 512)
    many = {
        name: call[name][:1].expand(1024, -1, -1).contiguous()
        for name in ("w13", "w13_scales", "w2", "w2_scales")
    }
    few_bytes = bytes_beyond_results(lambda: fp8blk.moe(**call))
    allowed = few_bytes + 1024 * 64 + 2 * table_bytes(1024)
    assert bytes_beyond_results(lambda: fp8blk.moe(**call | many)) <= allowed


@pytest.mark.parametrize("op", [op for op in OPS if op not in WEIGHT_TOOLS])
def test_no_rows_no_launch(op):
    if op.endswith("_weight"):
        call = {"w": torch.empty(0, 256, device="cuda")}
        call = (
            call
            if op == "quantize_weight"
            else dict(zip(("q", "scales"), fp8blk.quantize_weight(**call), strict=True))
        )
    else:
        call = example_call(op, "cuda", 0)
    with pytest.warns(UserWarning, match="Graph is empty"):
        capture(lambda: raw(op)(**call))
