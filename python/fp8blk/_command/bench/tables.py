"""Results as fixed-width text."""

import re
from collections import defaultdict
from collections.abc import Sequence

from .results import RIVALS, Outcome, Results, Row, bands, mean_speedup, speedups

LEGEND = (
    "Times are microseconds a call. `/peer` is our speed over the fastest peer's, and so for `/bf16` and "
    "`/floor`: above 1, fp8blk is faster. Peers: D is DeepGEMM (+pdl: with programmatic dependent launch), "
    "S is SGLang's kernels, L is cuBLASLt, F and F-spec are FlashInfer's two backends. Floors: `read` only "
    "reads the weights (a quantizer's input), `tensor` is a per-tensor GEMM with fast accumulation."
)

_STATUS_CELLS = {"wrong": "WRONG", "absent": "absent", "refused": "refuses", "failed": "FAILED"}


def header(row: Row) -> list[str]:
    ratios = [f"/{role}" for role in RIVALS if any(o.role == role for o in row.outcomes)]
    return ["op", "shape", "M", *(outcome.name for outcome in row.outcomes), *ratios]


def cells(row: Row) -> list[str]:
    ratios = [ratio(row.speedup(role)) for role in RIVALS if any(o.role == role for o in row.outcomes)]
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
        means = [ratio(mean_speedup(members, role)) for role in RIVALS]
        table.append([op, band, *means, ratio(min(ratios, default=None)), count])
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


def _value(outcome: Outcome) -> str:
    if outcome.status != "ok":
        return _STATUS_CELLS[outcome.status]
    return "-" if outcome.value is None else f"{outcome.value:.{2 if outcome.value < 10 else 1}f}"


def ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"
