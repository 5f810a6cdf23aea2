"""Results as text: fixed-width for the terminal, Markdown for the docs."""

import re
from collections import defaultdict
from collections.abc import Sequence

from .results import RIVALS, Outcome, Results, Row, bands, jumps, mean_speedup, speedups, sweep

LEGEND = (
    "Times are microseconds a call. `/peer` is our speed over the fastest peer's, and so for `/bf16` and "
    "`/floor`: above 1, fp8blk is faster. Peers: D is DeepGEMM (+pdl: with programmatic dependent launch), "
    "S is SGLang's kernels, L is cuBLASLt, F and F-spec are FlashInfer's two backends. Floors: `read` only "
    "reads the weights (a quantizer's input), `tensor` is a per-tensor GEMM with fast accumulation."
)

_STATUS_CELLS = {"wrong": "WRONG", "absent": "absent", "refused": "refuses", "failed": "FAILED"}


def header(row: Row) -> list[str]:
    if row.suite == "cliffs":
        return ["op", "shape", "largest jumps in time, from M to M + 1", "1025 / 1028"]
    ratios = [f"/{role}" for role in RIVALS if any(o.role == role for o in row.outcomes)]
    return ["op", "shape", "M", *(outcome.name for outcome in row.outcomes), *ratios]


def cells(row: Row) -> list[str]:
    if row.suite == "cliffs":
        times = sweep(row)
        largest = ", ".join(
            f"{m}: {factor:.2f}x ({times[m]:.1f} to {times[m + 1]:.1f})" for m, factor in jumps(times)[:5]
        )
        odd_over_round = times[1025] / times[1028] if 1025 in times and 1028 in times else None
        return [row.op, row.shape, largest, _ratio(odd_over_round)]
    ratios = [_ratio(row.speedup(role)) for role in RIVALS if any(o.role == role for o in row.outcomes)]
    return [row.op, row.shape, str(row.m), *map(_value, row.outcomes), *ratios]


def text_line(line: Sequence[str], key_widths: Sequence[int]) -> str:
    """Widths are known beforehand, so that each row can be printed as soon as it is measured."""
    keys = [cell.ljust(width) for cell, width in zip(line, key_widths, strict=False)]
    return " ".join([*keys, *(cell.rjust(7) for cell in line[len(keys) :])])


def band_table(rows: Sequence[Row]) -> list[list[str]]:
    """Geometric means. `rows` counts those in the mean over peers: ours and some peer were right."""
    table = [["op", "band", *(f"/{role}" for role in RIVALS), "worst /peer", "rows"]]
    for (op, band), members in bands(r for r in rows if r.suite not in ("cliffs", "memory")).items():
        ratios = speedups(members)
        raced = any(outcome.role == "peer" for row in members for outcome in row.outcomes)
        count = f"{len(ratios)} of {len(members)}" if raced else "-"
        means = [_ratio(mean_speedup(members, role)) for role in RIVALS]
        table.append([op, band, *means, _ratio(min(ratios, default=None)), count])
    return table if len(table) > 1 else []


def remarks(rows: Sequence[Row]) -> list[str]:
    """The rows' notes, then why each entrant has no time, once for each cause."""
    causes = defaultdict(list)
    for row in rows:
        for outcome in row.outcomes:
            if outcome.status != "ok":
                name = "fp8blk" if row.suite == "cliffs" else outcome.name
                where = f"{row.op} {row.shape} M={outcome.name}" if row.suite == "cliffs" else row.title
                causes[name, outcome.status, re.sub(r"\d+", "", outcome.message)].append((where, outcome))
    lines = [f"{row.title}: {row.note}" for row in rows if row.note]
    for (name, status, _), places in causes.items():
        where, outcome = places[0]
        others = f" and {len(places) - 1} more" if len(places) > 1 else ""
        lines.append(f"{name} {_STATUS_CELLS[status]} at {where}{others}: {outcome.message[:200]}")
    return lines


def summary(results: Results) -> str:
    means = band_table(results.rows)
    widths = [max(len(line[column]) for line in means) for column in range(len(means[0]))] if means else []
    return "\n".join([*remarks(results.rows), *(text_line(line, widths) for line in means)])


def markdown(results: Results) -> str:
    parts = [", ".join(f"{key}: {value}" for key, value in results.machine.items()), LEGEND]
    for suite, rows in results.suites().items():
        head = max(map(header, rows), key=len)
        parts.append(f"## {suite}")
        if suite == "memory":
            parts.append("Peak megabytes beyond the operands and the result.")
        parts.append(_markdown_table(band_table(rows)))
        parts.append(_markdown_table([head, *(cells(row) for row in rows if header(row) == head)]))
        parts.append("\n".join(f"- {line}" for line in remarks(rows)))
    return "\n\n".join(filter(None, parts)) + "\n"


def _markdown_table(table: list[list[str]]) -> str:
    lines = [table[0], ["---"] * len(table[0]), *table[1:]] if table else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _value(outcome: Outcome) -> str:
    if outcome.status != "ok":
        return _STATUS_CELLS[outcome.status]
    return "-" if outcome.value is None else f"{outcome.value:.{2 if outcome.value < 10 else 1}f}"


def _ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}"
