"""A comparison as tables of plain text, which the terminal, Markdown and HTML all show."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from pgolf.report.comparison import ADAPTING_STAGES, Comparison, Row, Seeds
from pgolf.report.names import printable
from pgolf.report.uncertainty import CONFIDENCE, RECORD_NATS, RECORD_P

_LONGEST_NOTE = 600  # characters; a failure on another rank comes with its whole traceback
_MEANINGS = {
    "unfinished": "still running, or killed",
    "over cap": "the artifact is over the challenge's size",
    "fallback": "some tensors were not quantized as the recipe asks; see tensors.csv",
    "customary": "what was learned while scoring was shared between lanes, which is not the strict order",
}


@dataclass(frozen=True)
class Table:
    title: str
    headings: list[str]
    rows: list[list[str]]
    notes: list[str]

    @property
    def numeric(self) -> list[bool]:
        return [heading not in ("run", "arm", "marks") for heading in self.headings]


def preface(comparisons: Sequence[Comparison]) -> list[str]:
    texts = sum(bool(comparison.stages) for comparison in comparisons)
    apart = f"These runs were scored on {texts} different texts or tokenizations. Each has its own table and ranking."
    return [apart] if texts > 1 else []


def tables(comparison: Comparison) -> list[Table]:
    return [_runs(comparison), _seeds(comparison)] if comparison.seeds else [_runs(comparison)]


def _runs(comparison: Comparison) -> Table:
    def cells(row: Row) -> dict[str, str]:
        scores = {stage: "diverged" if bpb is None else f"{bpb:.5f}" for stage, bpb in row.run.scores.items()}
        return {
            "run": row.name,
            **{printable(stage): scores.get(stage, "") for stage in comparison.stages},
            "gap, mBPB": str(row.gap or ""),
            **{f"by {stage}, mBPB": str(row.changes.get(stage, "")) for stage in ADAPTING_STAGES},
            "bytes": _number(row.run.result.artifact_bytes, ","),
            "difference, mBPB": "baseline" if row.is_baseline and subtracted else str(row.difference or ""),
            "marks": ", ".join(row.run.marks),
        }

    rows = comparison.rows
    subtracted, gaps = any(row.difference for row in rows), any(row.gap for row in rows)
    adapted = any(stage in row.changes for row in rows for stage in ADAPTING_STAGES)
    marks = {mark for row in rows for mark in row.run.marks}
    sentences = {
        f"Stages are in bpb{', partial' if comparison.partial else ''}.": bool(comparison.stages),
        "The gap is what quantizing cost.": gaps,
        "By a stage is its change from the stage before.": adapted,
        "The difference is of the last stage, from the baseline's.": subtracted,
        f"± is a {CONFIDENCE:.0%} paired bootstrap interval over documents.": gaps or adapted or subtracted,
    }
    legend = " ".join(sentence for sentence, applies in sentences.items() if applies)
    meanings = [f"{mark}: {meaning}." for mark, meaning in _MEANINGS.items() if mark in marks]
    failures = [f"{row.name} failed: {row.run.invocation.error}" for row in rows if row.run.invocation.error]
    return _table(comparison.title, [cells(row) for row in rows], [legend, *meanings, *failures])


def _seeds(comparison: Comparison) -> Table:
    def cells(seeds: Seeds) -> dict[str, str]:
        return {
            "arm": seeds.name,
            "seeds": str(seeds.scored) if seeds.scored == seeds.tried else f"{seeds.scored} of {seeds.tried}",
            "mean bpb": f"{seeds.mean_bpb:.5f}",
            "deviation": _number(seeds.deviation_bpb, ".5f"),
            "win, nats": _number(seeds.win_nats, "+.5f"),
            "p": _number(seeds.p_value, ".2g"),
            "significant": _significance(seeds) if rivals else "",
            "marks": ", ".join(seeds.marks),
        }

    rivals = len(comparison.seeds) > 1
    rule = f"significant: beats the baseline by {RECORD_NATS} nats per target at p < {RECORD_P}, in a one-sided t-test."
    title = "Over seeds" + (" (partial)" if comparison.partial else "")
    return _table(title, [cells(seeds) for seeds in comparison.seeds], [rule if rivals else ""])


def _significance(seeds: Seeds) -> str:
    if seeds.p_value is None:
        return "baseline" if seeds.win_nats is None else "untested"
    return "yes" if seeds.p_value < RECORD_P else "no"


def _table(title: str, rows: list[dict[str, str]], notes: list[str]) -> Table:
    """Without its empty columns and notes."""
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    lines = [printable(textwrap.shorten(note, _LONGEST_NOTE)) for note in notes if note]
    return Table(printable(title), headings, [[row[heading] for heading in headings] for row in rows], lines)


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)
