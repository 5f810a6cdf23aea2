"""Races fp8blk against the peers that are installed.

  python -m benchmarks SUITE...                measure; print tables, save JSON, draw a plot
  python -m benchmarks warm SUITE...           fill the peers' compilation caches on all cores
  python -m benchmarks report FILE [SUITE...]  Markdown and a plot from saved JSON; needs no GPU

The exit status is 1 if fp8blk gave a wrong result or an error, and 3 if a kernel's fault ended the run.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from fp8blk._command.bench import tables
from fp8blk._command.bench.results import Results

from . import report
from .suites import SUITES, Selection, cases_of


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="+", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="default: %(default)s")
    parser.add_argument("--name", help="of the files written; default: the suites' names")
    parser.add_argument(
        "--shapes",
        type=lambda text: tuple(_sizes(shape, "x") for shape in text.split(",")),
        default=(),
        help="as in 576x7168,4096x7168. Each suite takes those of its own kind: NxK, K (quantize), "
        "ExNxK (experts), ExTOPKxHxI (moe)",
    )
    parser.add_argument(
        "--m", type=_sizes, default=(), help="as in 1,16: rows, tokens (moe) or mean rows an expert (experts)"
    )
    parser.add_argument("--other-models", action="store_true", help="a second set of shapes, with odd M")
    parser.add_argument(
        "--configs", action="store_true", help="also time fp8blk.config's settings (gemm, linear)"
    )
    parser.add_argument("--resume", action="store_true", help="keep the saved rows and measure the rest")
    parser.add_argument("--no-plot", action="store_true")
    return parser


def _sizes(text: str, separator: str = ",") -> tuple[int, ...]:
    if not all(size.isdecimal() and int(size) > 0 for size in text.split(separator)):
        raise argparse.ArgumentTypeError(f"expected positive numbers joined by {separator!r}, got {text!r}")
    return tuple(map(int, text.split(separator)))


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_intermixed_args(argv)
    command = args.words.pop(0) if args.words[0] in ("warm", "report") else "measure"
    if not args.words:
        parser.error(f"{command} needs {'a JSON file' if command == 'report' else 'a suite'}")
    saved = Path(args.words.pop(0)) if command == "report" else None
    suites = args.words
    if unknown := [suite for suite in suites if suite not in SUITES]:
        parser.error(f"no suite is named {unknown[0]!r}; choose from {', '.join(SUITES)}")
    selection = Selection(args.shapes, args.m, args.other_models, args.configs)
    name = args.name or "-".join(suites + ["other"] * args.other_models)

    if saved:
        results = Results.load(saved)
        results.rows = [row for row in results.rows if row.suite in suites or not suites]
        if not results.rows:
            parser.error(f"{saved} has no rows of these suites")
        name = name or saved.stem
        args.out.mkdir(parents=True, exist_ok=True)
        (args.out / f"{name}.md").write_text(report.markdown(results))
        print(report.markdown(results), end="")
        status = 0
    else:
        import torch

        if not torch.cuda.is_available() and suites != ["memory"]:
            parser.error("no CUDA GPU was found; only the memory suite and report run without one")
        if command == "warm":
            from .warm import warm

            warm(suites, selection)
            return 0
        results, status = _measure(suites, selection, args.out / f"{name}.json", args.resume)

    if not args.no_plot:
        from fp8blk._command.bench.plots import draw

        from .plots import draw_panel

        draw(results, args.out / f"{name}.png", draw_panel)
    return status


def _measure(suites: Sequence[str], selection: Selection, path: Path, resume: bool) -> tuple[Results, int]:
    from fp8blk._command.bench.runner import describe_machine, run

    path.parent.mkdir(parents=True, exist_ok=True)
    results = Results.load(path) if resume and path.exists() else Results(describe_machine())
    print(*(f"{key} {value}" for key, value in results.machine.items()), sep=", ", flush=True)
    finished = run(
        suites, lambda suite: cases_of(suite, selection), results, path, report.header, report.cells
    )
    print(tables.summary(results), f"saved {path}", sep="\n", flush=True)
    if not finished:
        print("A kernel faulted, so this process can no longer use the GPU. Go on with --resume.", flush=True)
    return results, 3 if not finished else 0 if results.ours_are_right() else 1


if __name__ == "__main__":
    sys.exit(main())
