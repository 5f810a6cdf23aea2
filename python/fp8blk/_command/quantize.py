import argparse
import sys
from pathlib import Path

import torch

from .. import _scales
from .._models.convert import require_extra
from . import arguments

SUMMARY = "write a Hugging Face checkpoint again, in FP8"
DESCRIPTION = """\
Quantize a bf16, fp16 or fp32 checkpoint into an ordinary Hugging Face FP8 folder,
tokenizer included. The output head, embeddings and routers stay as they are.
Without --block-size, the recipe and the layers are chosen so that transformers and
vLLM read the folder. If either would refuse it, that is said before the work starts.

It holds one output shard and one tensor in memory, and needs no GPU. Nothing is
overwritten, and DEST gets its config.json only when all the rest is there.

examples:
  fp8blk quantize HuggingFaceTB/SmolLM2-135M-Instruct smollm2-fp8
  fp8blk quantize ./model ./model-mxfp8 --block-size 1x32 --scale-format ue8m0 --skip layers.0"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a folder, or a model on the Hugging Face Hub")
    parser.add_argument("destination", metavar="DEST", type=Path, help="a new or empty folder")
    parser.add_argument(
        "--block-size",
        type=arguments.block_size,
        metavar="BNxBK",
        help="the weights that share a scale, or channel or tensor (default: 128x128 where it fits)",
    )
    parser.add_argument(
        "--scale-format",
        type=str.lower,
        choices=_scales.FORMATS,
        help="pow2 and ue8m0 both make the scales powers of two (default: fp32)",
    )
    parser.add_argument(
        "--skip",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="more layers to leave, as in down_proj, layers.0 or 'layers.*.mlp'",
    )
    parser.add_argument(
        "--max-shard-size",
        type=arguments.byte_count,
        default="500MB",
        metavar="SIZE",
        help="default: %(default)s",
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="both write the same bytes")
    parser.add_argument("--revision", help="a branch, tag or commit of a model on the Hub")


def run(options: argparse.Namespace) -> int:
    require_extra("it")
    from .._models.checkpoints.files import find_folder
    from .._models.checkpoints.streaming import Job, check_destination
    from .._models.report import describe

    if options.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is cuda, but PyTorch sees no CUDA GPU")
    destination = options.destination.expanduser()
    check_destination(destination)  # before a download
    job = Job(
        find_folder(options.source, revision=options.revision),
        skip=options.skip,
        block_size=options.block_size,
        scale_format=options.scale_format,
    )
    print(describe(job.source.skeleton, job.choice), flush=True)
    flags = [f"--block-size={'x'.join(map(str, options.block_size))}"] if options.block_size else []
    flags += [f"--scale-format={options.scale_format}"] if options.scale_format else []
    cause = f"with {' '.join(flags)}, " if flags else ""
    for warning in (*(cause + doubt for doubt in job.plan.doubts), *job.side_files.left_out):
        print(f"fp8blk quantize: warning: {warning}", file=sys.stderr)

    report = job.run(destination, options.max_shard_size, torch.device(options.device))
    tensors = f"{len(job.plan.entries)} of {len(job.plan.layout.shapes)} tensors"
    print(f"Quantized {tensors} into {destination}, with quant_method {job.plan.config['quant_method']}")
    files = f"{report.shards} file{'s' * (report.shards > 1)}"
    print(
        f"Size: {report.bytes_read / 1e6:,.1f} MB -> {report.bytes_written / 1e6:,.1f} MB "
        f"({report.bytes_written / report.bytes_read:.0%}), in {files}"
    )
    return 0
