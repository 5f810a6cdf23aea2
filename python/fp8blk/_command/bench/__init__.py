import argparse
from functools import partial
from pathlib import Path

import torch

from ... import _library
from ..._models.convert import require_extra
from .. import arguments

SUMMARY = "time shapes or a model's layers against bf16 and installed peers"
DESCRIPTION = """\
Time linear and gemm on this GPU against bf16 and the peers that are installed:
cuBLASLt, DeepGEMM (sgl-deep-gemm), FlashInfer (flashinfer-python) and SGLang's
kernels (set SGL_KERNEL_SO). Each is checked, then timed in a CUDA graph.

examples:
  fp8blk bench 4096x7168 --m 1,64,4096
  fp8blk bench --model Qwen/Qwen3-8B --json qwen3.json --plot qwen3.png

The exit status is 1 if fp8blk gave a wrong result or an error."""

_OPS = ("linear", "gemm")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shape = arguments.sizes("NxK or MxNxK, such as 4096x7168", 2, 3)
    parser.add_argument("shapes", nargs="*", type=shape, metavar="[Mx]NxK", help="x [M, K] times w [N, K]")
    parser.add_argument(
        "--shape", type=shape, action="append", default=[], metavar="[Mx]NxK", help="the same"
    )
    parser.add_argument(
        "--model", help="take the shapes of a model's layers: a config.json, its folder, or a name on the Hub"
    )
    parser.add_argument(
        "--m",
        type=arguments.sizes("row counts such as 1,16,512"),
        default="1,32,512,4096",
        help="rows for shapes without an M (default: %(default)s)",
    )
    parser.add_argument("--op", choices=_OPS, help="only this one; linear includes quantizing x")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw them, as .png, .svg or .pdf")


def _model_shapes(model: str) -> list[tuple[int, ...]]:
    require_extra("--model")
    from ..._models.checkpoints.architecture import weight_shapes
    from ..._models.checkpoints.files import CONFIG, find_folder

    return weight_shapes(Path(model) if Path(model).is_file() else find_folder(model, weights=False) / CONFIG)


def _require_kernels() -> None:
    if not torch.cuda.is_available():
        raise ValueError("it times CUDA kernels, and PyTorch sees no CUDA GPU")
    if not _library.IS_BUILT:
        raise ValueError("it times CUDA kernels, and this fp8blk was built without nvcc")


def run(options: argparse.Namespace) -> int:
    shapes = options.shapes + options.shape + (_model_shapes(options.model) if options.model else [])
    if not shapes:
        raise ValueError("nothing to time; give a shape such as 4096x7168, or --model")
    for path in filter(None, (options.json, options.plot)):
        if not path.parent.is_dir():
            raise NotADirectoryError(f"cannot write {path}, as {path.parent} is not a folder")
    if options.plot:
        require_extra("--plot", "matplotlib", "plots")
    _require_kernels()

    from . import dense, runner, tables
    from .results import Results

    sizes = [(m, *shape[-2:]) for shape in dict.fromkeys(shapes) for m in shape[:-2] or options.m]
    ops = [options.op] if options.op else _OPS
    results = Results(runner.describe_machine())
    print(*(f"{key} {value}" for key, value in results.machine.items()), sep=", ")
    print(tables.LEGEND, flush=True)
    cases = {
        op: [dense.case(op, m, n, k, partial(dense.CONTESTS[op], m, n, k)) for m, n, k in sizes] for op in ops
    }
    finished = runner.run(ops, cases.__getitem__, results, options.json)
    print(tables.summary(results))
    if options.plot:
        from .plots import draw

        draw(results, options.plot)
    return 0 if finished and results.ours_are_right() else 1
