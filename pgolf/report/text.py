"""A report for the terminal, as Markdown and as CSV. In each, a run's name is text and never markup."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

import rich.table
from rich import box
from rich.console import Console

from pgolf.report.arm_tables import verdict_of
from pgolf.report.arms import Arm
from pgolf.report.comparison import Comparison, Row
from pgolf.report.names import printable
from pgolf.report.table import Table
from pgolf.report.tables import preface, tables
from pgolf.report.uncertainty import Difference
from pgolf.runs.markdown import escaped, markdown_table

_UNLIMITED = 10_000  # columns
_NARROWEST_TEXT = 28  # columns to which names and marks may be folded: room for one key=value


def show(comparisons: Sequence[Comparison]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    room = console.width if console.is_terminal else _UNLIMITED
    for line in preface(comparisons):
        console.print(f"\n{line}", soft_wrap=True)
    for comparison in comparisons:
        for table in tables(comparison):
            console.print(f"\n{table.title}", style="bold", soft_wrap=True)
            grid, console.width = _grid(table), max(room, _least_width(table))
            console.print(grid)
            for warning in table.warnings:
                console.print(warning, style="yellow", soft_wrap=True)
            for note in table.notes:
                console.print(note, style="dim", soft_wrap=True)


def _grid(table: Table) -> rich.table.Table:
    grid = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for heading, numeric in zip(table.headings, table.numeric, strict=True):
        grid.add_column(heading, justify="right" if numeric else "left", no_wrap=numeric, overflow="fold")
    for row in table.rows:
        grid.add_row(*row)
    return grid


def _least_width(table: Table) -> int:
    """In less, rich would cut digits off. It is better that the terminal wraps the lines."""
    widths = (max(map(len, column)) for column in zip(table.headings, *table.rows, strict=True))
    limits = (_UNLIMITED if numeric else _NARROWEST_TEXT for numeric in table.numeric)
    return sum(2 + min(width, limit) for width, limit in zip(widths, limits, strict=True))


def as_markdown(comparisons: Sequence[Comparison]) -> str:
    blocks = preface(comparisons)
    for comparison in comparisons:
        for table in tables(comparison):
            text_columns = {index for index, numeric in enumerate(table.numeric) if not numeric}
            rows = [[escaped(cell) if n in text_columns else cell for n, cell in enumerate(row)] for row in table.rows]
            grid = markdown_table([escaped(heading) for heading in table.headings], rows, text_columns)
            blocks += [f"### {escaped(table.title)}", grid, *map(escaped, [*table.warnings, *table.notes])]
    return "\n\n".join(blocks) + "\n"


def as_records(comparisons: Sequence[Comparison]) -> list[dict[str, Any]]:
    """One for each run, unrounded."""
    stages = list(dict.fromkeys(stage for comparison in comparisons for stage in comparison.stages))
    arms = {run: arm for comparison in comparisons for arm in comparison.arms for run in arm.runs}
    rows = (row for comparison in comparisons for row in comparison.rows)
    return [_record(row, stages) | verdict_record(arms.get(row.run)) for row in rows]


def verdict_record(arm: Arm | None) -> dict[str, Any]:
    verdict = arm.verdict if arm else None
    return {
        "verdict": verdict_of(arm) if arm else None,
        "seeds_to_tell": verdict.seeds_needed if verdict else None,
        "unequal": ", ".join(arm.unequal) if arm else None,
    }


def as_csv(comparisons: Sequence[Comparison]) -> str:
    records = as_records(comparisons)
    text = io.StringIO()
    lines = [list(records[0]), *(record.values() for record in records)]
    csv.writer(text, lineterminator="\n").writerows(map(_no_formula, line) for line in lines)
    return text.getvalue()


def _record(row: Row, stages: list[str]) -> dict[str, Any]:
    run, final = row.run, row.run.final
    return {
        "run": row.name,
        "folder": str(run.folder),
        "seed": run.seed,
        "val_fingerprint": run.result.val_fingerprint,
        "partial": run.result.partial,
        **{f"{stage}_bpb": run.scores.get(stage) for stage in stages},
        "val_bpb": final.val_bpb if final else None,
        "val_loss": final.val_loss if final else None,
        **_difference("gap", row.gap),
        "artifact_bytes": run.result.artifact_bytes,
        "baseline": row.is_baseline,
        **_difference("difference", row.difference),
        "marks": ", ".join(run.marks),
        **_difference("by_ttt", row.changes.get("ttt")),
        **_difference("by_blend", row.changes.get("blend")),
        "steps": run.result.steps,
        "step_ms": run.result.step_ms,
    }


def _difference(name: str, difference: Difference | None) -> dict[str, Any]:
    mbpb, margin = (difference.mbpb, difference.margin) if difference else (None, None)
    return {f"{name}_mbpb": mbpb, f"{name}_margin_mbpb": margin}


def _no_formula(cell: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe leads it."""
    return re.sub(r"^(?=\s*[-=+@])", "'", printable(cell)) if isinstance(cell, str) else cell
