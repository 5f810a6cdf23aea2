"""The `fp8blk` command. Each subcommand is a module with `add_arguments` and `run`, and says what it does."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from .._version import __version__
from . import bench, check, compare, info, quantize

_INTERRUPTED, _PIPE_CLOSED = 130, 141


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("fp8blk", description="Block-scaled FP8 for PyTorch.")
    parser.add_argument("--version", action="version", version=f"fp8blk {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for command in (quantize, compare, info, check, bench):
        own = commands.add_parser(
            command.__name__.rpartition(".")[2],
            help=command.SUMMARY,
            description=command.DESCRIPTION,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_arguments(own)
        own.set_defaults(run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    # These clean up as Ctrl-C does. Under nohup, a hangup stays ignored.
    stops = [stop for stop in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(stop) != signal.SIG_IGN]
    outer_handlers = {stop: signal.signal(stop, signal.default_int_handler) for stop in stops}
    try:
        status = int(arguments.run(arguments))
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits
        return _PIPE_CLOSED
    except KeyboardInterrupt:
        print(f"fp8blk {arguments.command}: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except Exception as error:
        if os.environ.get("FP8BLK_TRACEBACK"):
            raise
        is_expected = isinstance(error, (ValueError, OSError, ImportError))
        message = (
            error if is_expected else f"{type(error).__name__}: {error} (FP8BLK_TRACEBACK=1 shows where)"
        )
        print(f"fp8blk {arguments.command}: error: {message}", file=sys.stderr)
        return 1
    finally:
        for stop, handler in outer_handlers.items():
            signal.signal(stop, handler)
