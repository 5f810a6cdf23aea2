import argparse
import platform
from collections.abc import Iterator, Sequence
from importlib.metadata import distributions

import torch

from .. import _library
from .._config import config
from . import arguments

SUMMARY = "describe the build, the GPUs and the kernel for a shape"
DESCRIPTION = """\
Print what a bug report needs: versions, the build, the GPUs, and which kernel gemm
and linear get for each shape. Without a GPU, the kernels are those for an H100.

example:
  fp8blk info 16x4096x7168 4096x576x7168"""

_USUAL_SHAPES = [(1, 4096, 7168), (128, 4096, 7168), (4096, 4096, 7168)]
_PACKAGES = ("triton", "transformers", "safetensors")
_AN_H100 = -1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shape = arguments.sizes("MxNxK, such as 16x4096x7168", 3)
    parser.add_argument("shapes", nargs="*", type=shape, metavar="MxNxK", help="x [M, K] times w [N, K]")
    parser.add_argument("--shape", type=shape, action="append", default=[], metavar="MxNxK", help="the same")
    parser.add_argument(
        "--block-size",
        type=arguments.block_size,
        default="128x128",
        metavar="BNxBK",
        help="default: %(default)s",
    )
    parser.add_argument(
        "--backend", choices=("auto", "native", "cutlass"), default="auto", help="as in config"
    )
    parser.add_argument("--batch-invariant", action="store_true", help="as in config")
    parser.add_argument("--num-sms", type=int, metavar="COUNT", help="as in config")


def _environment() -> Iterator[tuple[str, str]]:
    build = _library.build_info()
    yield "fp8blk", build["version"]
    if build["cuda"]:
        archs = ", ".join(f"sm_{arch}" for arch in build["cuda_archs"])
        yield "build", f"CUDA {build['cuda_version']} for {archs}, CUTLASS {build['cutlass_version']}"
        yield from (("note", note) for note in build["notes"])
    else:
        yield "build", "the CPU ops alone: it was built without nvcc"
    yield "python", f"{platform.python_version()} on {platform.platform()}"
    yield (
        "torch",
        f"{torch.__version__}, " + (f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"),
    )
    yield from ((package, found.version) for package in _PACKAGES for found in distributions(name=package))
    if not torch.cuda.is_available():
        yield "GPU", "PyTorch sees none"
        return
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        sizes = f"{gpu.multi_processor_count} SMs, {gpu.total_memory / 2**30:.0f} GiB"
        yield f"GPU {index}", f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {sizes}"


def _kernels(shapes: Sequence[Sequence[int]], block_size: tuple[int, int]) -> Iterator[str]:
    device = torch.cuda.current_device() if torch.cuda.is_available() else _AN_H100
    where = "an H100" if device == _AN_H100 else f"GPU {device}"
    yield f"Kernels{f' on {where}' if _library.IS_BUILT else ''} for block_size {block_size}:"
    for m, n, k in shapes:
        yield f"  M={m} N={n} K={k}"
        if not _library.IS_BUILT:
            yield "    none: this build has no CUDA kernels, and runs the PyTorch reference on the CPU"
            continue
        for op in ("gemm", "linear"):
            yield f"    {op:8}{_library.describe_plan(m, n, k, block_size, op == 'linear', device)}"


def run(options: argparse.Namespace) -> int:
    with config(options.backend, options.batch_invariant, options.num_sms):
        for name, description in _environment():
            print(f"{name:14}{description}")
        print("", *_kernels(options.shapes + options.shape or _USUAL_SHAPES, options.block_size), sep="\n")
    return 0
