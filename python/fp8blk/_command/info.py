import argparse
import platform
import warnings
from collections.abc import Iterator, Sequence
from importlib.metadata import distributions

import torch

from .. import _config, _library, _scales
from .._backends import choice
from .._backends.gpu import architecture
from .._backends.interface import products
from .._ops.expectations import Refusal
from . import arguments

SUMMARY = "describe the build, the GPUs, the backends and the kernel for a shape"
DESCRIPTION = """\
Print what a bug report needs: versions, the build, the GPUs, each backend with the
reason if it is not available, and which kernel gemm and linear get for each shape.
Without a GPU, the kernels are those for an H100.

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
        "--backend",
        default=_config.BACKENDS[_config.DEFAULT],
        metavar="NAME",
        help=f"as in config: {', '.join(_config.BACKENDS)}; default: %(default)s",
    )
    parser.add_argument("--batch-invariant", action="store_true", help="as in config")
    parser.add_argument("--num-sms", type=int, metavar="COUNT", help="as in config")


def environment() -> Iterator[tuple[str, str]]:
    build = _library.build_info()
    yield "fp8blk", build["version"]
    if build["cuda"]:
        archs = ", ".join(f"sm_{arch}" for arch in build["cuda_archs"])
        yield "build", f"CUDA {build['cuda_version']} for {archs}, CUTLASS {build['cutlass_version']}"
        yield from (("note", note) for note in build["notes"])
    else:
        yield "build", "no native kernels: it was built without nvcc, or this torch is for ROCm"
    yield "python", f"{platform.python_version()} on {platform.platform()}"
    yield (
        "torch",
        f"{torch.__version__}, " + (f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"),
    )
    yield from ((package, found.version) for package in _PACKAGES for found in distributions(name=package))
    if not torch.cuda.is_available():
        yield "GPU", "PyTorch sees none"
        return
    if not torch.version.hip:
        yield "driver", "for CUDA {}.{}".format(*_library.driver_version())
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        sizes = f"{gpu.multi_processor_count} SMs, {gpu.total_memory / 2**30:.0f} GiB"
        yield f"GPU {index}", f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {sizes}"


def devices() -> list[torch.device]:
    """One GPU of each kind, or else the CPU."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [torch.device("cuda", index) for index in range(count)]
    kinds = {architecture(gpu): gpu for gpu in reversed(gpus)}
    return sorted(kinds.values(), key=str) or [torch.device("cpu")]


def _backends(device: torch.device) -> Iterator[str]:
    yield f"Backends on {device}, with backend={_config.options_of(_config.AMBIENT).backend!r}:"
    for name in _config.BACKENDS[1:]:
        offered = ", ".join(op for op in products() if op in choice.backend_named(name).kernels)
        reason = choice.why_unavailable(name, device)
        yield f"  {name:13}{f'not available: {reason}' if reason else f'available: {offered}'}"


def _python_backend(op: str, shape: Sequence[int], block_size: tuple[int, int], device: torch.device) -> str:
    m, n, k = shape

    def like(*sizes: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty((), dtype=dtype, device=device).expand(sizes)

    options = _config.options_of(_config.AMBIENT)
    call: dict[str, object] = {
        "w": like(n, k, dtype=torch.float8_e4m3fn),
        "w_scales": like(*_scales.weight_shape((n, k), block_size, packed=False)),
        "bias": None,
        "block_size": block_size,
        "options": options,
    }
    if op == "linear":
        call |= {"x": like(m, k, dtype=torch.bfloat16), "scale_format": "fp32", "input_scale": None}
    else:
        call["a"], call["out_dtype"] = like(m, k, dtype=torch.float8_e4m3fn), torch.bfloat16
        call["a_scales"] = like(*_scales.activation_shape((m, k), block_size[1], packed=False))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the line itself says "reference"
            return f"the backend {choice.choose(options.backend, op, call, device)}"
    except Refusal as reason:
        return f"none: {reason}"


def _kernel(op: str, shape: Sequence[int], block_size: tuple[int, int], device: torch.device) -> str:
    backend = _config.options_of(_config.AMBIENT).backend
    on_gpu = device.type == "cuda"
    if backend not in ("auto", *choice.LIBRARY_BACKENDS) or (
        on_gpu and choice.why_unavailable("native", device)
    ):
        return _python_backend(op, shape, block_size, device)
    if not _library.IS_BUILT:
        return "none: this build has no CUDA kernels, and runs the PyTorch reference on the CPU"
    m, n, k = shape
    plan = _library.describe_plan(m, n, k, block_size, op == "linear", device.index if on_gpu else _AN_H100)
    if on_gpu and backend == "auto" and plan.startswith("none: ") and m * n * k > 0:
        return f"{_python_backend(op, shape, block_size, device)}, as {plan.removeprefix('none: ')}"
    return plan


def _kernels(shapes: Sequence[Sequence[int]], block_size: tuple[int, int]) -> Iterator[str]:
    if torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
        where = f" on GPU {device.index}"
    else:
        device, where = torch.device("cpu"), " on an H100" if _library.IS_BUILT else ""
    yield f"Kernels{where} for block_size {block_size}:"
    for m, n, k in shapes:
        yield f"  M={m} N={n} K={k}"
        yield from (f"    {op:8}{_kernel(op, (m, n, k), block_size, device)}" for op in ("gemm", "linear"))


def run(options: argparse.Namespace) -> int:
    with _config.config(options.backend, options.batch_invariant, options.num_sms):
        for name, description in environment():
            print(f"{name:14}{description}")
        for device in devices():
            print("", *_backends(device), sep="\n")
        print("", *_kernels(options.shapes + options.shape or _USUAL_SHAPES, options.block_size), sep="\n")
    return 0
