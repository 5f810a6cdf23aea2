"""DeepGEMM's timers. Both give seconds for one call."""

from collections.abc import Callable
from typing import Any

import torch

_MORE_THAN_L2 = 256 << 20


def bench(
    fn: Callable[[], Any], num_warmups: int = 5, num_tests: int = 10, high_precision: bool = False
) -> float:
    """By CUDA events around calls that follow each other. `high_precision` lets them queue up first."""
    for _ in range(num_warmups):
        fn()
    if high_precision:
        torch.cuda._sleep(20_000_000)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(num_tests):
        fn()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / num_tests / 1e3


def bench_kineto(
    fn: Callable[[], Any],
    kernel_names: str | tuple[str, ...],
    num_tests: int = 30,
    suppress_kineto_output: bool = False,
    trace_path: str | None = None,
    flush_l2: bool = True,
    with_multiple_kernels: bool = False,
    barrier: Callable[[], Any] | None = None,
) -> float | tuple[float, ...]:
    """By torch's profiler: for each name, the time of the kernels whose names contain it.

    fp8blk's kernels do not have DeepGEMM's names. So a single name that matches none stands for them all.
    """
    fn()
    halves = torch.empty(2, _MORE_THAN_L2 * flush_l2, dtype=torch.uint8, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(num_tests):
            halves[0].copy_(halves[1])  # not a kernel, so it is easy to leave out
            if barrier is not None:
                barrier()
            fn()
        torch.cuda.synchronize()
    if trace_path is not None:
        profile.export_chrome_trace(trace_path)
    kernels = [each for each in profile.key_averages() if not each.key.startswith("Memcpy")]

    def seconds(name: str) -> float:
        return (
            float(sum(each.self_device_time_total for each in kernels if name in each.key)) / num_tests / 1e6
        )

    if isinstance(kernel_names, str):
        return seconds(kernel_names) or seconds("")
    return tuple(map(seconds, kernel_names))
