"""The tables that have a row for each arm: the verdicts, and the challenge's test."""

import math
import statistics

from pgolf.report.arms import Arm
from pgolf.report.comparison import Comparison
from pgolf.report.table import Table, number
from pgolf.report.uncertainty import CONFIDENCE, RECORD_NATS, RECORD_P
from pgolf.report.verdicts import MOST_SEEDS, Verdict

_CHALLENGE_BYTES = 151.08e6  # of its validation text, under any tokenizer


def arm_tables(comparison: Comparison) -> list[Table]:
    several_arms = len(comparison.arms) > 1
    tables = [_verdicts(comparison)] if several_arms or comparison.seeds else []
    if (comparison.rival and comparison.arms) or (several_arms and comparison.seeds):
        tables.append(_record_test(comparison))
    return tables


def verdict_of(arm: Arm) -> str:
    if arm.verdict is None:
        return "control"
    return arm.verdict.word + (" on this checkpoint" if _on_one_checkpoint(arm) else "")


def _on_one_checkpoint(arm: Arm) -> bool:
    return arm.verdict is not None and arm.shares_weights and arm.verdict.word != "not yet known"


def _verdicts(comparison: Comparison) -> Table:
    def cells(arm: Arm) -> dict[str, str]:
        return {
            "arm": arm.name,
            "verdict": verdict_of(arm) if judged else "",
            "seeds": str(arm.scored) if arm.scored == arm.tried else f"{arm.scored} of {arm.tried}",
            "seeds to tell": _seeds_needed(arm.verdict),
            "mean bpb": f"{arm.mean_bpb:.5f}",
            "deviation": number(arm.deviation_bpb, ".5f"),
            "difference, mBPB": str(arm.verdict.evidence.interval) if arm.verdict else "",
            "steps": number(arm.mean("steps"), ",.0f"),
            "step, ms": number(arm.mean("step_ms"), ",.1f"),
            "bytes": number(arm.mean("artifact_bytes"), ",.0f"),
            "marks": ", ".join([*arm.unequal, *arm.marks]),
        }

    arms = comparison.arms
    judged = [arm for arm in arms if arm.verdict]
    verdicts = [arm.verdict for arm in arms if arm.verdict]
    spreads = {verdict.evidence.over for verdict in verdicts if verdict.evidence.error is not None}
    over = " or ".join(sorted(spreads, reverse=True))
    sentences = {
        "A negative difference from the control is better.": judged,
        f"± is a {CONFIDENCE:.0%} interval over {over}, for one arm alone.": spreads,
        f"Verdicts are stricter, and allow for trying {len(judged)} arms.": spreads and len(judged) > 1,
        "Seeds to tell is about how many the arm and the control each need, if the difference and the spread stay "
        "as they are.": any(verdict.seeds_needed for verdict in verdicts),
    }
    notes = {
        " ".join(sentence for sentence, applies in sentences.items() if applies): True,
        "Arms that share the control's checkpoint are compared over documents, and over calibration seeds if there "
        "are several. That says nothing of another training run.": any(arm.shares_weights for arm in judged),
        "One training run cannot tell a setting from the luck of its seed: train each arm with seed=1,2,3.": any(
            arm.verdict and arm.verdict.evidence.error is None and not arm.shares_weights for arm in judged
        ),
    }
    unequal = sum(bool(arm.unequal) for arm in arms)
    warning = (
        f"Warning: {unequal} {'arm' if unequal == 1 else 'arms'} took as many steps as the control, but not the same "
        "time or size (see the marks). The challenge limits seconds and bytes, not steps, so the slower or larger side "
        "is flattered."
    )
    title = ("Verdicts" if judged else "Over seeds") + (" (partial)" if comparison.partial else "")
    shown = [note for note, applies in notes.items() if applies]
    return Table.of(title, [cells(arm) for arm in arms], shown, [warning] if unequal else [])


def _seeds_needed(verdict: Verdict | None) -> str:
    if verdict is None or verdict.seeds_needed is None:
        return ""
    return str(verdict.seeds_needed) if verdict.seeds_needed <= MOST_SEEDS else f"over {MOST_SEEDS}"


def _record_test(comparison: Comparison) -> Table:
    rival = comparison.rival
    opponent = "the control"
    if rival:
        seeds = f"the mean of {len(rival)} seeds" if len(rival) > 1 else "taken as exact"
        opponent = f"the published {statistics.mean(rival):.5f} bpb ({seeds})"
    rows = [
        {
            "arm": arm.name,
            "win, nats": number(arm.win_nats, "+.5f"),
            "p": number(arm.p_value, ".2g"),
            "significant": _significance(arm),
            "marks": ", ".join(arm.marks),
        }
        for arm in comparison.arms
        if rival or arm.verdict
    ]
    notes = [
        f"significant: beats {opponent} by {RECORD_NATS} nats per target at p < {RECORD_P}, in a one-sided t-test."
    ]
    if any(arm.p_value is None for arm in comparison.arms if rival or arm.verdict):
        notes.append("untested: the test needs an arm that was trained with several seeds.")
    scored_bytes = comparison.arms[0].mean("val_bytes") or 0
    warnings = []
    if rival and not math.isclose(scored_bytes, _CHALLENGE_BYTES, rel_tol=0.001):
        warnings.append(
            f"Warning: these runs scored {scored_bytes:,.0f} bytes, which is not the challenge's validation text. "
            "The test means nothing unless the rival was scored on the same."
        )
    return Table.of("The challenge's test" + (" (partial)" if comparison.partial else ""), rows, notes, warnings)


def _significance(arm: Arm) -> str:
    if arm.p_value is None:
        return "untested"
    return "yes" if arm.p_value < RECORD_P else "no"
