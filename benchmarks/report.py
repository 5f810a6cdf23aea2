"""Saved results as Markdown, and the lines of the cliffs suite, whose rows are sweeps over M."""

from itertools import pairwise

from fp8blk._command.bench import tables
from fp8blk._command.bench.results import Results, Row


def sweep(row: Row) -> dict[int, float]:
    """Time by M in a row of the cliffs suite, whose entrants are named for their M."""
    return {int(o.name): o.value for o in row.outcomes if o.status == "ok" and o.value}


def jumps(times: dict[int, float]) -> list[tuple[int, float]]:
    """Each M with the factor by which the time changes from M to M + 1, largest change first."""
    steps = [(m, times[after] / times[m]) for m, after in pairwise(sorted(times)) if after == m + 1]
    return sorted(steps, key=lambda step: max(step[1], 1 / step[1]), reverse=True)


def header(row: Row) -> list[str]:
    if row.suite == "cliffs":
        return ["op", "shape", "largest jumps in time, from M to M + 1", "1025 / 1028"]
    return tables.header(row)


def cells(row: Row) -> list[str]:
    if row.suite == "cliffs":
        times = sweep(row)
        largest = ", ".join(
            f"{m}: {factor:.2f}x ({times[m]:.1f} to {times[m + 1]:.1f})" for m, factor in jumps(times)[:5]
        )
        odd_over_round = times[1025] / times[1028] if 1025 in times and 1028 in times else None
        return [row.op, row.shape, largest, tables.ratio(odd_over_round)]
    return tables.cells(row)


def markdown(results: Results) -> str:
    parts = [", ".join(f"{key}: {value}" for key, value in results.machine.items()), tables.LEGEND]
    for suite, rows in results.suites().items():
        head = max(map(header, rows), key=len)
        parts.append(f"## {suite}")
        if suite == "memory":
            parts.append("Peak megabytes beyond the operands and the result.")
        parts.append(_markdown_table(tables.band_table(rows)))
        parts.append(_markdown_table([head, *(cells(row) for row in rows if header(row) == head)]))
        parts.append("\n".join(f"- {line}" for line in tables.remarks(rows)))
    return "\n\n".join(filter(None, parts)) + "\n"


def _markdown_table(table: list[list[str]]) -> str:
    lines = [table[0], ["---"] * len(table[0]), *table[1:]] if table else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
