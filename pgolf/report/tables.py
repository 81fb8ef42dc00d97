"""A comparison as records, one for each run, arm and idea, and the tables that show them.

The CSV and W&B get the records as they are. A table is a list of columns, each of which rounds a record's figure.
"""

import math
import statistics
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pgolf.report.arms import Arm
from pgolf.report.compare import STAGES, Comparison, Row
from pgolf.report.names import printable
from pgolf.report.stats import CONFIDENCE, MOST_SEEDS, RECORD_NATS, RECORD_P, Difference
from pgolf.report.trend import Idea, as_fraction
from pgolf.runs.read import Run
from pgolf.system.files import without_folders

Record = dict[str, Any]  # plain, unrounded values, with None for what does not apply

_CHALLENGE_BYTES = 151.08e6  # of its validation text, under any tokenizer
_LONGEST_ERROR = 600  # characters; a failure on another rank comes with its whole traceback
_CONTROL, _FRONTIER = "control", "on the frontier"
_WORK = "training", "calibration", "packing", "decoding", *STAGES


def run_records(comparison: Comparison) -> list[Record]:
    """Each with its arm's verdict."""
    arms = {run: arm for arm in comparison.arms for run in arm.runs}
    return [_run_record(row) | _standing(arms.get(row.run), comparison) for row in comparison.rows]


def arm_records(comparison: Comparison) -> list[Record]:
    return [_arm_record(arm, comparison) | _standing(arm, comparison) for arm in comparison.arms]


def trend_records(comparison: Comparison) -> list[Record]:
    return [_trend_record(idea, _scales(comparison)) for idea in comparison.ideas]


def _run_record(row: Row) -> Record:
    run, final = row.run, row.run.final
    return {
        "run": row.name,
        "folder": str(run.folder),
        "seed": run.seed,
        "val_fingerprint": run.result.val_fingerprint,
        "partial": run.result.partial,
        **{f"{stage}_bpb": run.scores.get(stage) for stage in STAGES},
        "val_bpb": final.val_bpb if final else None,
        "val_loss": final.val_loss if final else None,
        **_interval("gap", row.changes.get("quantized")),
        "artifact_bytes": run.result.artifact_bytes,
        "baseline": row.is_baseline,
        **_interval("difference", row.difference),
        "marks": ", ".join(run.marks),
        **_interval("by_ttt", row.changes.get("ttt")),
        **_interval("by_blend", row.changes.get("blend")),
        "steps": run.result.steps,
        "step_ms": run.result.step_ms,
        "diverged_at": next((stage for stage, bpb in run.scores.items() if bpb is None), None),
        **_seconds(run.seconds),
        "scale": run.result.scale,
        "epochs": run.result.epochs,
    }


def _arm_record(arm: Arm, comparison: Comparison) -> Record:
    difference = comparison.verdicts[arm].difference if arm in comparison.verdicts else None
    control = comparison.controls.get(arm.scale)
    control_scores = [*control.scores.values()] if control and arm is not control else []
    win_nats, p_value = (None, None) if arm.is_short else arm.record_test(comparison.rival or control_scores)
    return {
        "name": arm.name,
        "tried": arm.tried,
        "scored": arm.scored,
        "mean_bpb": arm.mean_bpb,
        "deviation_bpb": arm.deviation_bpb,
        **_interval("difference", difference),
        "over": difference.over if difference and difference.error is not None else None,
        **{figure: arm.mean(figure) for figure in ("scale", "steps", "step_ms", "artifact_bytes", "epochs")},
        **_seconds(arm.seconds),
        "win_nats": win_nats,
        "p_value": p_value,
        "marks": _marks(arm.runs),
        "text": comparison.title,
    }


def _trend_record(idea: Idea, scales: list[float]) -> Record:
    trend, sweep = idea.trend, idea.next_sweep
    record: Record = {"name": idea.name, "verdict": idea.word, "because": idea.doubt}
    for scale in scales:
        record |= _interval(f"at_{as_fraction(scale)}", trend.differences.get(scale))
    return record | {
        "speed_mbpb": trend.speed_mbpb,
        "line_mbpb": trend.line_mbpb,
        "next": str(sweep) if sweep else None,
        "next_seconds": idea.seconds_for(sweep) if sweep else None,
        "epochs": idea.epochs,
        "unequal": ", ".join(idea.arms[trend.largest].unequal(idea.controls[trend.largest])),
        "marks": _marks(idea.runs),
    }


def _scales(comparison: Comparison) -> list[float]:
    return sorted({scale for idea in comparison.ideas for scale in idea.arms})


def _marks(runs: list[Run]) -> str:
    return ", ".join(dict.fromkeys(mark for run in runs for mark in run.marks))


def _standing(arm: Arm | None, comparison: Comparison) -> Record:
    """Against its opponent. A run has none if its whole arm has no score."""
    if arm is None or arm not in comparison.opponents:
        role = _FRONTIER if arm in comparison.files else _CONTROL if arm in comparison.controls.values() else None
        return {"verdict": role, "seeds_to_tell": None, "unequal": "", "against": None}
    verdict, opponent = comparison.verdicts[arm], comparison.opponents[arm]
    word: str = verdict.word
    seeds = verdict.seeds_needed
    if idea := next((idea for idea in comparison.ideas if arm in idea.arms.values()), None):
        word, seeds = idea.word, None
    elif word != "not yet known" and arm.shares_weights(opponent):
        word += " on this checkpoint"
    return {
        "verdict": word,
        "seeds_to_tell": seeds,
        "unequal": "" if arm in comparison.files else ", ".join(arm.unequal(opponent)),
        "against": opponent.name if comparison.files else None,
    }


def _seconds(seconds: dict[str, float]) -> Record:
    return {f"{work}_seconds": seconds.get(work) for work in _WORK}


def _interval(name: str, difference: Difference | None) -> Record:
    mbpb, margin = (difference.mbpb, difference.margin) if difference else (None, None)
    return {f"{name}_mbpb": mbpb, f"{name}_margin_mbpb": margin}


class Column(NamedTuple):
    heading: str
    cell: Callable[[Record], str]
    legend: str = ""  # shown under any table that has the column
    is_text: bool = False  # it may then hold a user's words, and is aligned to the left


@dataclass(frozen=True)
class Table:
    """Plain text, which the terminal, Markdown and the page all show."""

    title: str
    columns: list[Column]
    rows: list[list[str]]
    notes: list[str]
    warnings: list[str]

    @classmethod
    def of(
        cls, title: str, columns: list[Column], records: list[Record], notes: list[str], warnings: list[str]
    ) -> "Table":
        """A column is left out if it is empty, or only points at the control."""
        idle = {""}, {_CONTROL}, {"", _CONTROL}
        shown = [columns[0], *(column for column in columns[1:] if set(map(column.cell, records)) not in idle)]
        rows = [[column.cell(record) for column in shown] for record in records]
        legend = " ".join(dict.fromkeys(column.legend for column in shown if column.legend))
        return cls(printable(title), shown, rows, [printable(note) for note in (legend, *notes) if note], warnings)

    @property
    def headings(self) -> list[str]:
        return [column.heading for column in self.columns]


def preface(comparisons: Sequence[Comparison]) -> list[str]:
    texts = sum(bool(comparison.stages) for comparison in comparisons)
    apart = f"These runs were scored on {texts} different texts. Each has its own table and ranking."
    return [apart] if texts > 1 else []


def tables(comparison: Comparison) -> list[Table]:
    """That of the runs, and then those of the arms."""
    found, arms = [_runs_table(comparison)], arm_records(comparison)
    if comparison.ideas:
        found.append(_trend_table(comparison))
    if len(arms) > 1 or comparison.has_seeds:
        found.append(_arms_table(comparison, arms))
    tested = [arm for arm in arms if arm["win_nats"] is not None]
    if tested and (comparison.rival or comparison.has_seeds):
        found.append(_record_test_table(comparison, tested))
    if any(arm.seconds for arm in comparison.arms):
        found.append(Table.of(f"Seconds{comparison.partial}", _SECONDS_COLUMNS, arms, [], []))
    return found


def _runs_table(comparison: Comparison) -> Table:
    marks = {mark for row in comparison.rows for mark in row.run.marks}
    notes = [f"{mark}: {meaning}." for mark, meaning in _MARKS.items() if mark in marks]
    for row in comparison.rows:
        if error := row.run.invocation.error:
            notes.append(f"{row.name} failed: {textwrap.shorten(without_folders(error), _LONGEST_ERROR)}")
    return Table.of(comparison.title, _RUN_COLUMNS, run_records(comparison), notes, [])


def _trend_table(comparison: Comparison) -> Table:
    labels = map(as_fraction, _scales(comparison))
    by_scale = [Column(f"at {label}", _mbpb(f"at_{label}"), _AT_A_SCALE) for label in labels]
    columns = [*_TREND_COLUMNS[:3], *by_scale, *_TREND_COLUMNS[3:]]
    notes, ideas = [f"The control is {comparison.ideas[0].control_name}."], trend_records(comparison)
    return Table.of(f"Trend{comparison.partial}", columns, ideas, notes, _repetition(ideas))


def _arms_table(comparison: Comparison, arms: list[Record]) -> Table:
    title = "Verdicts" if comparison.verdicts or comparison.files else "Over seeds"
    notes = [_BY_SIZE_NOTE] if comparison.files else []
    if comparison.ideas:  # the trend has the verdict on every arm with a scale
        title, arms = "At each scale", [arm | {"verdict": None} if arm["scale"] else arm for arm in arms]
    if any(arm.scale not in comparison.controls for arm in comparison.arms):
        notes.append("An arm is compared only with the control at its own scale, and not all of those have a score.")
    warnings = [_UNEQUAL_WARNING] if any(arm["unequal"] for arm in arms) else []
    if not comparison.ideas:
        warnings += _repetition(arms)
    return Table.of(title + comparison.partial, _VERDICT_COLUMNS, arms, notes, warnings)


def _record_test_table(comparison: Comparison, arms: list[Record]) -> Table:
    rival, opponent, warnings = comparison.rival, "the control", []
    if rival:
        seeds = f"the mean of {len(rival)} seeds" if len(rival) > 1 else "taken as exact"
        opponent = f"the published {statistics.mean(rival):.5f} bpb ({seeds})"
        scored_bytes = comparison.arms[0].mean("val_bytes") or 0
        if not math.isclose(scored_bytes, _CHALLENGE_BYTES, rel_tol=0.001):
            warnings.append(
                f"Warning: these runs scored {scored_bytes:,.0f} bytes, which is not the challenge's validation text. "
                "The test means nothing unless the rival was scored on the same."
            )
    title = f"The challenge's test{comparison.partial}"
    return Table.of(title, _RECORD_TEST_COLUMNS, arms, [f"The win is over {opponent}."], warnings)


def _repetition(records: list[Record]) -> list[str]:
    epochs = max(map(_epochs_at_scale, records))
    return [_REPEATED_WARNING.format(epochs)] if epochs > 1 else []


def _epochs_at_scale(record: Record) -> float:
    """Only a run with a scale stands in for one on fresh text. An idea's record has several scales, and names none."""
    return (record["epochs"] or 0) if record.get("scale", 1) else 0


def _text(key: str) -> Callable[[Record], str]:
    return lambda record: record[key] or ""


def _number(key: str, form: str) -> Callable[[Record], str]:
    return lambda record: "" if record[key] is None else format(record[key], form)


def _score(stage: str) -> Callable[[Record], str]:
    return lambda record: "diverged" if record["diverged_at"] == stage else _number(f"{stage}_bpb", ".5f")(record)


def _mbpb(name: str) -> Callable[[Record], str]:
    parts = _number(f"{name}_mbpb", "+.2f"), _number(f"{name}_margin_mbpb", ".2f")
    return lambda record: " ± ".join(filter(None, (part(record) for part in parts)))


def _seeds(arm: Record) -> str:
    return str(arm["scored"]) if arm["scored"] == arm["tried"] else f"{arm['scored']} of {arm['tried']}"


def _seeds_to_tell(arm: Record) -> str:
    seeds = arm["seeds_to_tell"]
    return f"over {MOST_SEEDS}" if seeds and seeds > MOST_SEEDS else str(seeds or "")


def _cost(idea: Record) -> str:
    if (seconds := idea["next_seconds"]) is None:
        return ""
    return f"{seconds / 3600:.1f} h" if seconds > 2 * 3600 else f"{math.ceil(seconds / 60)} min"


def _all_marks(record: Record) -> str:
    repeated = "repeated text" if _epochs_at_scale(record) > 1 else ""
    return ", ".join(filter(None, (record["unequal"], repeated, record["marks"])))


def _significance(arm: Record) -> str:
    if arm["p_value"] is None:
        return "untested"
    return "yes" if arm["p_value"] < RECORD_P else "no"


_SCORES = f"Stages are in bpb. ± is a {CONFIDENCE:.0%} interval over documents, which leaves out the luck of the seed."
_BY_STAGE = "By a stage is its change from the stage before."
_RUN_COLUMNS = [
    Column("run", _text("run"), is_text=True),
    *(Column(stage, _score(stage), _SCORES) for stage in STAGES),
    Column("gap, mBPB", _mbpb("gap"), "The gap is what quantizing cost."),
    Column("by ttt, mBPB", _mbpb("by_ttt"), _BY_STAGE),
    Column("by blend, mBPB", _mbpb("by_blend"), _BY_STAGE),
    Column("bytes", _number("artifact_bytes", ",")),
    Column(
        "difference, mBPB",
        lambda run: _CONTROL if run["baseline"] else _mbpb("difference")(run),
        "The difference is of the last stage, from the control's first run, and is no verdict on training.",
    ),
    Column("marks", _text("marks"), is_text=True),
]
_VERDICT_COLUMNS = [
    Column("arm", _text("name"), is_text=True),
    Column(
        "verdict",
        _text("verdict"),
        "Trained arms are judged over seeds, and one seed gives no verdict: train each with seed=1,2,3. Arms of one "
        "checkpoint are judged over documents and any calibration seeds, which says nothing of another training run.",
        is_text=True,
    ),
    Column("against", _text("against"), is_text=True),
    Column("seeds", _seeds),
    Column("seeds to tell", _seeds_to_tell, "Seeds to tell is about how many the arm and the control each need."),
    Column("mean bpb", _number("mean_bpb", ".5f")),
    Column("deviation", _number("deviation_bpb", ".5f")),
    Column(
        "difference, mBPB",
        _mbpb("difference"),
        f"A negative difference is better. ± is a {CONFIDENCE:.0%} interval for one arm alone; "
        "verdicts are stricter, and allow for the number of arms.",
    ),
    Column("± over", _text("over"), is_text=True),
    Column("steps", _number("steps", ",.0f")),
    Column("step, ms", _number("step_ms", ",.1f")),
    Column("bytes", _number("artifact_bytes", ",.0f")),
    Column("marks", _all_marks, is_text=True),
]
_AT_A_SCALE = f"Differences from the control are in mBPB, with a {CONFIDENCE:.0%} interval over seeds."
_TREND_COLUMNS = [
    Column("arm", _text("name"), is_text=True),
    Column(
        "verdict",
        _text("verdict"),
        "A verdict needs a difference that stands out at the largest scale. Half of it must be left on the line, and "
        "half without speed.",
        is_text=True,
    ),
    Column("because", _text("because"), is_text=True),
    Column(
        "from speed",
        _number("speed_mbpb", "+.1f"),
        "From speed is what the arm's extra or lost tokens explain of the difference at the largest scale.",
    ),
    Column("line at 1", _number("line_mbpb", "+.1f"), "The line extends the two largest scales, and is no forecast."),
    Column("run next", _text("next"), "Run next is for the same command, with the same out=.", is_text=True),
    Column("cost", _cost, "Its cost is that of the new runs of this arm and the control, in turn, on the same device."),
    Column("marks", _all_marks, is_text=True),
]
_RECORD_TEST_COLUMNS = [
    Column("arm", _text("name"), is_text=True),
    Column("win, nats", _number("win_nats", "+.5f")),
    Column("p", _number("p_value", ".2g")),
    Column(
        "significant",
        _significance,
        f"Significant is a win by {RECORD_NATS} nats per target at p < {RECORD_P}, in a one-sided t-test. An arm is "
        "untested unless it was trained with several seeds.",
    ),
    Column("marks", _text("marks"), is_text=True),
]
_SECONDS = (
    "Means over seeds. A stage's column is the time to score it, which for ttt includes the learning. Work that arms "
    "shared counts for each of them, and compiling for none."
)
_SECONDS_COLUMNS = [
    Column("arm", _text("name"), is_text=True),
    *(Column(work, _number(f"{work}_seconds", ",.1f"), _SECONDS) for work in _WORK),
]
_MARKS = {
    "unfinished": "still running, or killed",
    "overlap": "the model learned from the validation text, so its score is too good",
    "over cap": "the artifact is over the challenge's size",
    "fallback": "some tensors were not quantized as the recipe asks; see tensors.csv",
    "customary": "the model learned from later text before it scored earlier text, as accepted records do",
}
_BY_SIZE_NOTE = (
    "A quantizer is judged against the others at its size: it is worse if a file that is no larger beats it, and "
    "better if it beats the next file on their frontier. Otherwise it is on the frontier, and pays bytes for its score."
)
_REPEATED_WARNING = (
    "Warning: text was repeated. Runs read their training text up to {:.2f} times, and what helps on repeated text may "
    "not help on fresh text. Give more as data.train."
)
_UNEQUAL_WARNING = (
    "Warning: an arm that is marked with a time or a size has not paid for it in steps or in bits. The challenge "
    "limits seconds and bytes, so the slower or larger side is flattered."
)
