"""Time and memory when one size is ten times the usual: python -m benchmarks.growth [cpu | cuda]"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fp8blk

from . import peak_memory

Call = Callable[[], Any]


def _values(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _stack(experts: int, n: int, k: int) -> list[Tensor]:
    return [t.expand(experts, -1, -1).contiguous() for t in fp8blk.quantize_weight(_values(n, k))]


def _quantize(M: int, K: int) -> Call:
    return partial(fp8blk.quantize, _values(M, K))


def _rms_norm_quantize(M: int, K: int) -> Call:
    return partial(fp8blk.rms_norm_quantize, _values(M, K), _values(K))


def _gemm(M: int, N: int, K: int) -> Call:
    return partial(fp8blk.gemm, *fp8blk.quantize(_values(M, K)), *fp8blk.quantize_weight(_values(N, K)))


def _linear(M: int, N: int, K: int) -> Call:
    return partial(fp8blk.linear, _values(M, K), *fp8blk.quantize_weight(_values(N, K)))


def _grouped_gemm(E: int, rows: int, N: int, K: int) -> Call:
    offsets = torch.arange(1, E + 1, dtype=torch.int32) * rows
    return partial(fp8blk.grouped_gemm, *fp8blk.quantize(_values(E * rows, K)), *_stack(E, N, K), offsets)


def _moe(T: int, E: int, H: int, inner: int) -> Call:
    weights, ids = torch.rand(T, E).topk(8)
    return partial(fp8blk.moe, _values(T, H), *_stack(E, 2 * inner, H), *_stack(E, H, inner), ids, weights)


# Each op's usual sizes on a GPU, and those that grow. On the CPU all are an eighth of these.
JOBS: list[tuple[Callable[..., Call], dict[str, int], str]] = [
    (_quantize, {"M": 4096, "K": 7168}, "M K"),
    (_rms_norm_quantize, {"M": 4096, "K": 7168}, "M K"),
    (_gemm, {"M": 4096, "N": 4096, "K": 7168}, "M N K"),
    (_linear, {"M": 4096, "N": 4096, "K": 7168}, "M N K"),
    (_grouped_gemm, {"E": 32, "rows": 256, "N": 4096, "K": 2048}, "E rows"),
    (_moe, {"T": 4096, "E": 128, "H": 2048, "inner": 768}, "T E"),
]


def _seconds(call: Call, device: str) -> float:
    """The median of three runs. On a GPU a run is many calls, so that its launches do not count."""
    calls, finish = (10, torch.cuda.synchronize) if device == "cuda" else (1, lambda: None)
    clock = time.perf_counter if device == "cuda" else time.process_time  # which other processes do not move
    samples = []
    for _ in range(3):
        finish()
        start = clock()
        for _ in range(calls):
            call()
        finish()
        samples.append((clock() - start) / calls)
    return statistics.median(samples)


def _measure(job: Callable[..., Call], sizes: dict[str, int], device: str) -> tuple[float, float]:
    with torch.device(device):
        call = job(**sizes)
    call()
    megabytes = (peak_memory.on_gpu if device == "cuda" else peak_memory.on_cpu)(call)[1]
    return _seconds(call, device), max(megabytes, 0)


def main(device: str = "cuda" if torch.cuda.is_available() else "cpu") -> None:
    if device not in ("cpu", "cuda"):
        sys.exit(__doc__)
    print(torch.cuda.get_device_name() if device == "cuda" else f"CPU, {torch.get_num_threads()} threads")
    print("\n| op | usual sizes | ten times | time | MB beyond operands and results |\n" + "| --- " * 5 + "|")
    for job, sizes, growing in JOBS:
        usual = {name: size if device == "cuda" else size // 8 for name, size in sizes.items()}
        shown = ", ".join(f"{name} {size}" for name, size in usual.items())
        seconds, megabytes = _measure(job, usual, device)
        for name in growing.split():
            more_seconds, more_megabytes = _measure(job, usual | {name: 10 * usual[name]}, device)
            ratio, memory = more_seconds / seconds, f"{megabytes:.0f} → {more_megabytes:.0f}"
            print(f"| `{job.__name__[1:]}` | {shown} | {name} | {ratio:.1f}× | {memory} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:2])
