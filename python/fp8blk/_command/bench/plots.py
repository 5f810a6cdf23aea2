"""Results as one figure, with a panel for each op of each suite."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .results import Results, Role, Row


def draw(results: Results, path: Path, panel: Callable[[Axes, Sequence[Row]], None] | None = None) -> None:
    panels = _grouped(results.rows, "suite", "op")
    columns = min(len(panels), 2)
    lines = -(-len(panels) // columns)
    figure = Figure(figsize=(6.5 * columns, 4 * lines), layout="constrained")
    figure.suptitle(results.machine.get("gpu", "CPU"))
    for index, ((suite, op), rows) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(lines, columns, index)
        axes.set(title=op if op.startswith(suite) else f"{suite}: {op}", xlabel="M")
        (panel or draw_speedups)(axes, rows)
        axes.grid(alpha=0.3)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(fontsize="small")
    figure.savefig(path, dpi=110)


def _grouped(rows: Sequence[Row], *fields: str) -> dict[tuple[str, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(getattr(row, field) for field in fields)].append(row)
    return groups


def draw_by_shape(axes: Axes, rows: Sequence[Row], values: dict[tuple[str, int], float]) -> None:
    for (shape,), members in _grouped(rows, "shape").items():
        m = [row.m for row in members if (shape, row.m) in values]
        axes.plot(m, [values[shape, size] for size in m], marker="o", label=shape)
    ticks = sorted({row.m for row in rows})
    axes.set_xscale("log")
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()


def draw_speedups(axes: Axes, rows: Sequence[Row], rival: Role = "peer") -> None:
    draw_by_shape(axes, rows, {(r.shape, r.m): ratio for r in rows if (ratio := r.speedup(rival))})
    axes.axhline(1, color="black", linewidth=1)
    axes.set_ylabel("speed over bf16" if rival == "bf16" else "speed over the fastest peer")
