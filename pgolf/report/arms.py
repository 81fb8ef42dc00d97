"""Arms, each the runs that differ only in their seed, and how they stand against the control."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from pgolf.report.names import group_runs
from pgolf.report.texts import final_nats
from pgolf.report.uncertainty import record_p_value
from pgolf.report.verdicts import Evidence, Verdict, judge, over_documents, over_seeds
from pgolf.runs.reading import Run

# Smaller differences from the control are within the noise of timing, and of compression.
_UNEQUAL_TIME, _UNEQUAL_SIZE = 0.05, 0.01


@dataclass(frozen=True, eq=False)
class Arm:
    name: str
    runs: list[Run]  # with those that have no final score
    verdict: Verdict | None = None  # the control has none
    shares_weights: bool = False  # whether all its runs and the control's start from one checkpoint
    unequal: tuple[str, ...] = ()  # such as "time +12%", if it took as many steps as the control
    win_nats: float | None = None  # per target, over the published rival or else the control
    p_value: float | None = None  # of the challenge's test of that win

    @cached_property
    def by_seed(self) -> dict[str, Run]:
        """A seed that was run twice is no second sample, so the first run of it counts."""
        return {run.seed: run for run in reversed(self.runs) if run.final}

    @property
    def scores(self) -> dict[str, float]:
        return {seed: run.final_bpb for seed, run in self.by_seed.items()}

    @property
    def tried(self) -> int:
        return len({run.seed for run in self.runs})

    @property
    def scored(self) -> int:
        return len(self.by_seed)

    @property
    def mean_bpb(self) -> float:
        return statistics.mean(self.scores.values())

    @property
    def deviation_bpb(self) -> float | None:
        return statistics.stdev(self.scores.values()) if self.scored > 1 else None

    @property
    def marks(self) -> list[str]:
        return list(dict.fromkeys(mark for run in self.runs for mark in run.marks))

    @property
    def trains(self) -> bool:
        """If not, its seeds share their weights, and move only such things as calibration."""
        return not any(run.settings.get("checkpoint") for run in self.runs)

    def mean(self, figure: str) -> float | None:
        """Of a field of `Result`, over the seeds that have it."""
        values = [getattr(run.result, figure) for run in self.by_seed.values()]
        return _mean(value for value in values if value is not None)


def compare_arms(runs: Sequence[Run], sizes: np.ndarray, rival: Sequence[float]) -> list[Arm]:
    """The best first. The control is that of the first run with a final score. `rival` is published bpb, by seed."""
    arms = [Arm(name, group) for name, group in group_runs(runs, "seed").items() if any(run.final for run in group)]
    if not arms:
        return []
    first = next(run for run in runs if run.final)
    control = next(arm for arm in arms if first in arm.runs)
    others = [arm for arm in arms if arm is not control]
    verdicts = judge([_evidence(arm, control, sizes) for arm in others], _pooled_deviation(arms))
    judged = [
        replace(arm, verdict=verdict, shares_weights=_share_weights(arm, control), unequal=_unequal(arm, control))
        for arm, verdict in zip(others, verdicts, strict=True)
    ]
    tested = [_against(arm, rival or [*control.scores.values()]) for arm in judged]
    return sorted([_against(control, rival) if rival else control, *tested], key=lambda arm: arm.mean_bpb)


def _evidence(arm: Arm, control: Arm, sizes: np.ndarray) -> Evidence:
    seeds = over_seeds(arm.scores, control.scores)
    if _share_weights(arm, control):
        documents = over_documents(_mean_nats(arm, sizes) - _mean_nats(control, sizes), sizes)
        # Where seeds moved the calibration, a difference must stand out from both kinds of noise.
        return seeds if seeds.error and seeds.p_value > documents.p_value else documents
    if arm.trains and control.trains:
        return seeds
    return replace(seeds, samples=1, error=None)  # a checkpoint is one sample of training, however often it is scored


def _share_weights(arm: Arm, control: Arm) -> bool:
    first, *others = *control.by_seed.values(), *arm.by_seed.values()
    return all(_same_weights(first, other) for other in others)


def _same_weights(run: Run, other: Run) -> bool:
    """By the checkpoint's path, or else by every document's loss at the first stage."""
    checkpoints = run.settings.get("checkpoint"), other.settings.get("checkpoint")
    if all(checkpoints) and len({Path(str(checkpoint)) for checkpoint in checkpoints}) == 1:
        return True
    if not any(checkpoints):  # both trained, so the question is about training
        return False
    ours, theirs = (each.documents.get(each.result.stages[0].name, [math.nan]) for each in (run, other))
    return np.array_equal(ours, theirs)


def _mean_nats(arm: Arm, sizes: np.ndarray) -> np.ndarray:
    return np.mean([final_nats(run, sizes) for run in arm.by_seed.values()], axis=0)


def _pooled_deviation(arms: Sequence[Arm]) -> float | None:
    variances = (
        arm.deviation_bpb**2 for arm in arms if arm.trains and arm.deviation_bpb for _ in range(arm.scored - 1)
    )
    variance = _mean(variances)
    return math.sqrt(variance) if variance else None


def _unequal(arm: Arm, control: Arm) -> tuple[str, ...]:
    """At equal steps a slower or larger arm is flattered, since the challenge limits seconds and bytes."""
    if not arm.mean("steps") or arm.mean("steps") != control.mean("steps"):
        return ()
    size = "artifact_bytes" if arm.mean("artifact_bytes") and control.mean("artifact_bytes") else "parameters"
    found = []
    for figure, least, noun in (("step_ms", _UNEQUAL_TIME, "time"), (size, _UNEQUAL_SIZE, "size")):
        ours, theirs = arm.mean(figure), control.mean(figure)
        if ours and theirs and abs(ours / theirs - 1) > least:
            found.append(f"{noun} {ours / theirs - 1:+.0%}")
    return tuple(found)


def _against(arm: Arm, rival_bpb: Sequence[float]) -> Arm:
    """The challenge's margin is per target. Both sides are taken over this arm's targets, so tokenizers may differ."""
    result = next(iter(arm.by_seed.values())).result
    if not (result.val_bytes and result.val_targets):
        return arm
    nats_per_bpb = math.log(2) * result.val_bytes / result.val_targets
    ours, theirs = ([nats_per_bpb * bpb for bpb in scores] for scores in (arm.scores.values(), rival_bpb))
    p_value = record_p_value(ours, theirs) if arm.trains else None
    return replace(arm, win_nats=statistics.mean(theirs) - statistics.mean(ours), p_value=p_value)


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return statistics.mean(listed) if listed else None
