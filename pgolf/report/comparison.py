"""The figures of a report. Runs are ranked and subtracted only among those scored on the same text."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from pgolf.errors import require
from pgolf.report.names import group_runs, name_runs
from pgolf.report.uncertainty import Difference, paired_differences, record_p_value
from pgolf.runs.layout import DOCUMENTS
from pgolf.runs.reading import Run

ADAPTING_STAGES = "ttt", "blend"
_STAGE_ORDER = "float", "source", "quantized", *ADAPTING_STAGES


@dataclass(frozen=True)
class Row:
    name: str
    run: Run
    changes: dict[str, Difference]  # each stage less the one before it
    difference: Difference | None  # the final stage less the baseline's
    is_baseline: bool

    @property
    def gap(self) -> Difference | None:
        return self.changes.get("quantized")


@dataclass(frozen=True)
class Seeds:
    """Runs that differ only in their seed."""

    name: str
    tried: int
    scored: int
    mean_bpb: float
    deviation_bpb: float | None
    win_nats: float | None  # over the baseline's seeds, which themselves have None
    p_value: float | None
    marks: list[str]


@dataclass(frozen=True)
class Comparison:
    title: str
    rows: list[Row]  # the best first, and those without a final score last
    seeds: list[Seeds]

    @property
    def stages(self) -> list[str]:
        present = dict.fromkeys(stage for row in self.rows for stage in row.run.scores)
        return [stage for stage in dict.fromkeys((*_STAGE_ORDER, *present)) if stage in present]

    @property
    def partial(self) -> bool:
        return any(row.run.result.partial for row in self.rows)


def compare(runs: Sequence[Run]) -> list[Comparison]:
    """One comparison for each text. The baseline of each is its first run with a final score."""
    names = dict(zip(runs, name_runs(runs), strict=True))
    texts = list(dict.fromkeys(run.result.val_fingerprint for run in runs if run.result.stages))
    by_text: dict[str | None, list[Run]] = {text: [] for text in texts}
    home_of_unscored = texts[0] if len(texts) == 1 else None
    for run in runs:
        by_text.setdefault(run.result.val_fingerprint if run.result.stages else home_of_unscored, []).append(run)
    return [Comparison(_title(alike), _rows(alike, names), _seeds(alike)) for alike in by_text.values()]


def _title(runs: list[Run]) -> str:
    results = [run.result for run in runs if run.result.stages]
    if not results:
        return "Not scored"
    partial = next((f" (partial: {result.partial})" for result in results if result.partial), "")
    return f"Scored on text {results[0].val_fingerprint!s:.8}, {results[0].val_bytes:,} bytes{partial}"


def _rows(runs: list[Run], names: dict[Run, str]) -> list[Row]:
    finals = {run: run.documents[run.final.name] for run in runs if run.final}
    baseline = next(iter(finals), None)
    extra_nats = {("final", run): finals[run] - finals[baseline] for run in finals if baseline and run is not baseline}
    for run in runs:
        for before, stage in pairwise(run.scores):
            if {before, stage} <= run.documents.keys():
                extra_nats[stage, run] = run.documents[stage] - run.documents[before]
    differences = paired_differences(list(extra_nats.values()), _document_sizes(runs)) if extra_nats else []
    found = dict(zip(extra_nats, differences, strict=True))
    ranked = sorted(runs, key=lambda run: finals[run].sum() if run in finals else np.inf)
    changes = {run: {stage: found[stage, run] for stage in run.scores if (stage, run) in found} for run in runs}
    return [Row(names[run], run, changes[run], found.get(("final", run)), run is baseline) for run in ranked]


def _document_sizes(runs: list[Run]) -> np.ndarray:
    first, *others = (run for run in runs if run.documents)
    for other in others:
        require(
            np.array_equal(first.documents["bytes"], other.documents["bytes"]),
            f"{first.folder / DOCUMENTS} and {other.folder / DOCUMENTS} list the same text's documents differently; "
            "were the rows of one sorted?",
        )
    return first.documents["bytes"]


def _seeds(runs: list[Run]) -> list[Seeds]:
    """Nothing, unless some runs differ only in their seed."""
    groups = group_runs(runs, "seed")
    baseline_run = next((run for run in runs if run.final), None)
    baseline = next((_by_seed(group, "val_loss") for group in groups.values() if baseline_run in group), [])
    summaries = []
    for name, group in groups.items():
        if scores := _by_seed(group, "val_bpb"):
            losses, rival = _by_seed(group, "val_loss"), baseline_run not in group
            summary = Seeds(
                name,
                tried=len({run.seed for run in group}),
                scored=len(scores),
                mean_bpb=statistics.mean(scores),
                deviation_bpb=statistics.stdev(scores) if len(scores) > 1 else None,
                win_nats=statistics.mean(baseline) - statistics.mean(losses) if rival else None,
                p_value=record_p_value(losses, baseline) if rival else None,
                marks=list(dict.fromkeys(mark for run in group for mark in run.marks)),
            )
            summaries.append(summary)
    several = any(summary.tried > 1 for summary in summaries)
    return sorted(summaries, key=lambda summary: summary.mean_bpb) if several else []


def _by_seed(runs: list[Run], figure: str) -> list[float]:
    """A seed that was run twice is no second sample, so the first run of it counts."""
    return list({run.seed: getattr(run.final, figure) for run in reversed(runs) if run.final}.values())
