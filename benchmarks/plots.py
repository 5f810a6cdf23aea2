"""The panels of the suites that show no speed over peers."""

from collections.abc import Sequence

from matplotlib.axes import Axes

from fp8blk._command.bench.plots import draw_by_shape, draw_speedups
from fp8blk._command.bench.results import Row

from .report import sweep


def draw_panel(axes: Axes, rows: Sequence[Row]) -> None:
    if draw := {"cliffs": _draw_sweeps, "memory": _draw_memory}.get(rows[0].suite):
        draw(axes, rows)
    else:
        draw_speedups(axes, rows, "bf16" if rows[0].suite == "host" else "peer")


def _draw_memory(axes: Axes, rows: Sequence[Row]) -> None:
    draw_by_shape(
        axes, rows, {(r.shape, r.m): ours.value or 0.0 for r in rows if (ours := r.fastest("ours"))}
    )
    axes.set_ylabel("peak MB beyond operands and result")


def _draw_sweeps(axes: Axes, rows: Sequence[Row]) -> None:
    for row in rows:
        times = sweep(row)
        axes.plot(list(times), list(times.values()), ".", markersize=3, label=row.shape)
    axes.set_ylabel("microseconds")
    axes.set_ylim(bottom=0)
