"""Results as one figure, with a panel for each op of each suite."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .results import Results, Role, Row, sweep


def draw(results: Results, path: Path) -> None:
    panels = _grouped(results.rows, "suite", "op")
    columns = min(len(panels), 2)
    lines = -(-len(panels) // columns)
    figure = Figure(figsize=(6.5 * columns, 4 * lines), layout="constrained")
    figure.suptitle(results.machine.get("gpu", "CPU"))
    for index, ((suite, op), rows) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(lines, columns, index)
        axes.set(title=op if op.startswith(suite) else f"{suite}: {op}", xlabel="M")
        {"cliffs": _draw_sweeps, "memory": _draw_memory}.get(suite, _draw_speedups)(axes, rows)
        axes.grid(alpha=0.3)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(fontsize="small")
    figure.savefig(path, dpi=110)


def _grouped(rows: Sequence[Row], *fields: str) -> dict[tuple[str, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(getattr(row, field) for field in fields)].append(row)
    return groups


def _draw_by_shape(axes: Axes, rows: Sequence[Row], values: dict[tuple[str, int], float]) -> None:
    for (shape,), members in _grouped(rows, "shape").items():
        m = [row.m for row in members if (shape, row.m) in values]
        axes.plot(m, [values[shape, size] for size in m], marker="o", label=shape)
    ticks = sorted({row.m for row in rows})
    axes.set_xscale("log")
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()


def _draw_speedups(axes: Axes, rows: Sequence[Row]) -> None:
    rival: Role = "bf16" if rows[0].suite == "host" else "peer"
    _draw_by_shape(axes, rows, {(r.shape, r.m): ratio for r in rows if (ratio := r.speedup(rival))})
    axes.axhline(1, color="black", linewidth=1)
    axes.set_ylabel("speed over bf16" if rival == "bf16" else "speed over the fastest peer")


def _draw_memory(axes: Axes, rows: Sequence[Row]) -> None:
    _draw_by_shape(
        axes, rows, {(r.shape, r.m): ours.value or 0.0 for r in rows if (ours := r.fastest("ours"))}
    )
    axes.set_ylabel("peak MB beyond operands and result")


def _draw_sweeps(axes: Axes, rows: Sequence[Row]) -> None:
    for row in rows:
        times = sweep(row)
        axes.plot(list(times), list(times.values()), ".", markersize=3, label=row.shape)
    axes.set_ylabel("microseconds")
    axes.set_ylim(bottom=0)
