"""The figures of a report. Runs are ranked and subtracted only among those scored on the same text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from pgolf.errors import require
from pgolf.report.arms import Arm, compare_arms
from pgolf.report.names import group_runs, is_called, name_runs
from pgolf.report.texts import document_sizes, final_nats, group_by_text
from pgolf.report.uncertainty import Difference, paired_differences
from pgolf.runs.reading import Run

ADAPTING_STAGES = "ttt", "blend"
_STAGE_ORDER = "float", "source", "quantized", *ADAPTING_STAGES


@dataclass(frozen=True)
class Row:
    name: str
    run: Run
    changes: dict[str, Difference]  # each stage less the one before it
    difference: Difference | None  # the final stage less the baseline's
    is_baseline: bool  # whether it is the control's first run

    @property
    def gap(self) -> Difference | None:
        return self.changes.get("quantized")


@dataclass(frozen=True)
class Comparison:
    title: str
    rows: list[Row]  # the best first, and those without a final score last
    arms: list[Arm]  # the best first
    rival: Sequence[float] = ()  # a published score in bpb, or that of each of its seeds

    @property
    def seeds(self) -> list[Arm]:
        """The arms, if any has several seeds."""
        return self.arms if any(arm.tried > 1 for arm in self.arms) else []

    @property
    def stages(self) -> list[str]:
        present = dict.fromkeys(stage for row in self.rows for stage in row.run.scores)
        return [stage for stage in dict.fromkeys((*_STAGE_ORDER, *present)) if stage in present]

    @property
    def partial(self) -> bool:
        return any(row.run.result.partial for row in self.rows)


def compare(runs: Sequence[Run], control: str | None = None, rival: Sequence[float] = ()) -> list[Comparison]:
    """One comparison for each text. Its control is the arm that `control` names, or else the first with a score."""
    names = dict(zip(runs, name_runs(runs), strict=True))
    chosen = _named(control, names) if control else []
    comparisons = []
    for alike in group_by_text(runs):
        controls = [run for run in alike if run in chosen]
        arms = group_runs(controls, "seed")
        require(len(arms) <= 1, f"the control, {control}, fits {len(arms)} arms; add one of: {'; '.join(arms)}")
        ordered = sorted(alike, key=lambda run: run not in controls)
        sizes = document_sizes(ordered)
        rows = _rows(ordered, names, sizes)
        comparisons.append(Comparison(_title(alike), rows, compare_arms(ordered, sizes, rival), rival))
    return comparisons


def _named(control: str, names: dict[Run, str]) -> list[Run]:
    folder = Path(control).resolve()
    runs = [run for run, name in names.items() if run.folder.resolve() == folder or is_called(run, name, control)]
    example = next(iter(names.values()))
    require(runs, f"the control, {control}, is none of these runs; give its folder, or its name such as '{example}'")
    require(any(run.final for run in runs), f"the control, {control}, has no final score")
    return [run for run in runs if run.final]


def _title(runs: list[Run]) -> str:
    results = [run.result for run in runs if run.result.stages]
    if not results:
        return "Not scored"
    partial = next((f" (partial: {result.partial})" for result in results if result.partial), "")
    tokenizations = len({result.val_fingerprint for result in results})
    ways = f", tokenized in {tokenizations} ways" if tokenizations > 1 else ""
    return f"Scored on text {results[0].val_fingerprint!s:.8}, {results[0].val_bytes:,} bytes{ways}{partial}"


def _rows(runs: list[Run], names: dict[Run, str], sizes: np.ndarray) -> list[Row]:
    finals = {run: final_nats(run, sizes) for run in runs if run.final}
    baseline = next(iter(finals), None)
    extra_nats = {("final", run): finals[run] - finals[baseline] for run in finals if baseline and run is not baseline}
    for run in runs:
        for before, stage in pairwise(run.scores):
            if {before, stage} <= run.documents.keys():
                extra_nats[stage, run] = run.documents[stage] - run.documents[before]
    differences = paired_differences(list(extra_nats.values()), sizes) if extra_nats else []
    found = dict(zip(extra_nats, differences, strict=True))
    ranked = sorted(runs, key=lambda run: run.final_bpb if run.final else math.inf)
    changes = {run: {stage: found[stage, run] for stage in run.scores if (stage, run) in found} for run in runs}
    return [Row(names[run], run, changes[run], found.get(("final", run)), run is baseline) for run in ranked]
